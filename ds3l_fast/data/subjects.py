"""Subjects (events, patients, objects) from image ids."""

import re
from collections.abc import Iterable

import torch
from torch import Tensor

from ds3l_fast.core.formatting import format_count
from ds3l_fast.core.logging import logger
from ds3l_fast.data.split import Split
from ds3l_fast.standalone.errors import InputError


def match_subject(pattern: str, image_id: str) -> str | None:
    """Return the first group of `pattern`, searched in `image_id`, or None if it is unmatched or empty."""
    match = re.search(pattern, image_id)
    return (match and match[1]) or None


def parse_subject_ids(pattern: str, ids: Iterable[str]) -> Tensor | None:
    """Number the subjects that `pattern` names in `ids`.

    Returns:
        [N] int64 with a subject index from 0, or -1 for an id that does not match. None if `pattern` is empty.
    """
    if not pattern:
        return None
    indices: dict[str, int] = {}
    names = (match_subject(pattern, image_id) for image_id in ids)
    return torch.tensor([-1 if name is None else indices.setdefault(name, len(indices)) for name in names])


def check_subjects(pattern: str, split: Split) -> None:
    """Warn about labeled images that `pattern` does not match, and about subjects that leak into `val` or `test`.

    Raises:
        InputError: `pattern` matches no labeled image and no pool image.
    """
    if not pattern:
        return
    subjects = {
        name: [match_subject(pattern, str(image_id)) for image_id in subset.ids]
        for name, subset in split.subsets.items()
    }
    if not any(subjects["labeled"]) and not any(subjects["pool"]):
        raise InputError(
            f"subject_pattern={pattern!r} matches no image id. An id is a path relative to the source, "
            f"such as {str((split.labeled or split.pool).ids[0])!r}."
        )
    if unmatched_count := subjects["labeled"].count(None):
        example = str(split.labeled.ids[subjects["labeled"].index(None)])
        logger.warning(
            f"subject_pattern={pattern!r} does not match {format_count(unmatched_count, 'labeled image')}, "
            f"such as {example!r}. Each counts as a subject of its own."
        )
    labeled_subjects = set(subjects["labeled"]) - {None}
    for subset in ("val", "test"):
        if leaked := [name for name in subjects.get(subset, ()) if name in labeled_subjects]:
            logger.warning(
                f"{len(leaked):,} of the {len(subjects[subset]):,} {subset} images show a subject that is also "
                f"labeled, such as {leaked[0]!r}. The {subset} accuracy overstates the accuracy on new subjects."
            )
