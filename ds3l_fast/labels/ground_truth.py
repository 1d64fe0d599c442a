"""Reads a table of the pool images' true labels, and matches its rows to a finished run's ids."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from ds3l_fast.labels.path_matching import PathIndex, check_labels_agree, get_unique_match
from ds3l_fast.labels.table_parser import LabelRow, read_label_table
from ds3l_fast.standalone.errors import InputError


class GroundTruth(NamedTuple):
    labels: dict[str, str]  # by image id
    blank_rows: list[LabelRow]  # with no label
    unmatched_rows: list[LabelRow]  # labeled, but matching no pool image
    last_line: int  # the highest line number among `labels`


def read_ground_truth(table: Path, ids: list[str], source: str, classes: Collection[str] = ()) -> GroundTruth:
    """Match the rows of `table` to `ids`, which are relative to the directory `source`. The images need not exist.

    `classes` are those of the run, which decide how numbers and placeholders are read.
    """
    pool_ids, index = set(ids), PathIndex(ids)
    rows_by_id: dict[str, LabelRow] = {}
    blank_rows, unmatched_rows = [], []
    for row in read_label_table(table, lambda cell: bool(index.find_matches(cell)), set(classes)):
        if not row.label:
            blank_rows.append(row)
            continue
        paths = os.path.normpath(row.path), os.path.relpath(table.absolute().parent / row.path, source)
        candidate_ids = (path.replace(os.sep, "/") for path in paths)
        image_id = next((candidate for candidate in candidate_ids if candidate in pool_ids), None)
        if not image_id and not any(os.path.isfile(Path(source, path)) for path in paths):  # noqa: PTH113
            image_id = get_unique_match(table, row, index.find_matches(row.path))
        if image_id:
            check_labels_agree(table, rows_by_id.setdefault(image_id, row), row)
        else:
            unmatched_rows.append(row)
    labels = {image_id: row.label for image_id, row in rows_by_id.items()}
    return GroundTruth(labels, blank_rows, unmatched_rows, max((row.line for row in rows_by_id.values()), default=0))


def find_unknown_classes(table: Path, labels: Iterable[str], classes: Collection[str]) -> list[str]:
    """Return the sorted `labels` of `table` that are not in `classes`.

    Raises:
        InputError: A label differs from a class only in case, which is most likely a typo.
    """
    classes_by_key = {name.casefold(): name for name in classes if len(name) > 1}
    unknown_classes = sorted(set(labels) - set(classes))
    for label in unknown_classes:
        if name := classes_by_key.get(label.casefold()):
            raise InputError(f"{table} has the label {label!r} where the run has {name!r}. Spell them alike.")
    return unknown_classes
