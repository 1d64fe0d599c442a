"""Merges the labels of one subset from its class directories, its sheets and its label table."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ds3l_fast.core.logging import logger
from ds3l_fast.data.limits import check_class_count
from ds3l_fast.labels.label_values import KEEP_CLASSES_HINT, resolve_label
from ds3l_fast.labels.path_matching import PathResolver
from ds3l_fast.labels.table_parser import find_outcome_conflicts
from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.listing import (
    UNSEEN_LABEL,
    iter_image_files,
    list_subdirectories,
    list_top_level_images,
    normalize_class_name,
)

FileLabels = dict[Path, str]


class SplitLocation(NamedTuple):
    """Where a subset is stored. Its labels come from `directory`, then `sheets`, then `table`; later ones override."""

    directory: Path | None
    table: Path | None  # the CSV that `review` edits
    sheets: tuple[Path, ...] = ()  # further tables, which are only read

    @property
    def tables(self) -> list[Path]:
        return [*self.sheets, self.table] if self.table else [*self.sheets]

    def __str__(self) -> str:
        return " and ".join(str(path) for path in (self.directory, *self.tables) if path)


@dataclass
class SubsetLabels:
    labels: FileLabels = field(default_factory=dict)
    base_labels: FileLabels = field(default_factory=dict)  # `labels` before the editable table is applied
    placeholder_files: list[Path] = field(default_factory=list)  # in a directory such as no_label/, with no label
    skipped: list[tuple[Path, str]] = field(default_factory=list)  # each file, and the reason
    class_directories: dict[Path, str] = field(default_factory=dict)  # those that must not be empty


def read_class_directories(directory: Path | None, kept_classes: list[str], uses_leaves: bool) -> SubsetLabels:
    """Label each image under `directory` by its top-level directory or, if `uses_leaves`, by its parent directory.

    A directory whose name is a placeholder that is not in `kept_classes` gives no label.
    """
    subset, paths = SubsetLabels(), list_subdirectories(directory) if directory else []
    check_class_count(sum(normalize_class_name(path.name) != UNSEEN_LABEL for path in paths))
    for path in paths:
        top_name = _get_class_name(path, kept_classes)
        has_leaves = uses_leaves and top_name not in ("", UNSEEN_LABEL)
        if top_name and not uses_leaves:
            subset.class_directories[path] = top_name
        for file in iter_image_files(path, log=logger.warning):
            if name := _get_class_name(file.parent, kept_classes) if has_leaves else top_name:
                subset.labels[file] = name
            else:
                subset.placeholder_files.append(file)
    if files := subset.placeholder_files:
        name = next(parent.name for parent in files[0].parents if not _get_class_name(parent, kept_classes))
        logger.warning(f"Images in {name}/ count as not labeled: {len(files):,}. {KEEP_CLASSES_HINT} {name!r}.")
    return subset


def _get_class_name(directory: Path, kept_classes: list[str]) -> str:
    return resolve_label(normalize_class_name(directory.name), kept_classes)


def warn_about_merged_directories(subset: SubsetLabels) -> None:
    """Warn if class directories have subdirectories that may be the real classes."""
    leaves = sorted({file.parent for file, name in subset.labels.items() if name != UNSEEN_LABEL})
    nested = [leaf for leaf in leaves if leaf not in subset.class_directories]
    if not subset.class_directories or not nested:
        return
    leaves_by_class: dict[Path, list[str]] = {}
    for leaf in nested:
        top = next(parent for parent in leaf.parents if parent in subset.class_directories)
        leaves_by_class.setdefault(top, []).append(f"{leaf.relative_to(top).as_posix()}/")
    if len(leaves) == len(leaves_by_class) > 1 and len({leaf.name for leaf in nested}) == 1:
        return  # every class has one subdirectory of the same name, such as images/
    merges = sorted(leaves_by_class.items(), key=lambda item: -len(item[1]))[:3]
    examples = "; ".join(f"{', '.join(names[:4])} into {top.name!r}" for top, names in merges)
    logger.warning(
        f"Subdirectories merged into their top-level class: {len(nested):,}, such as {examples}. "
        "To make the innermost directories the classes, pass --leaf-classes."
    )


def apply_label_tables(subset: SubsetLabels, name: str, location: SplitLocation, resolver: PathResolver) -> None:
    """Add the labels of the tables in `location` to `subset`, which is the one called `name`.

    The labels end up sorted, so the order of the tables' rows has no effect.
    """
    directory = location.directory
    top_level_files = list_top_level_images(directory) if directory else []
    if top_level_files and not location.tables:
        file = top_level_files[0]
        raise InputError(f"{file} has no class. Move it to {file.parent / '<class>'}, or name a CSV with --{name}.")
    nonempty_classes = {*subset.labels.values(), UNSEEN_LABEL}
    origins: dict[Path, str] = {}  # the table that gave each label
    for table in location.tables:
        if table == location.table:
            subset.base_labels = dict(subset.labels)
        files = [*subset.labels, *subset.placeholder_files, *top_level_files]
        table_labels = _read_table_labels(table, directory, resolver, files)
        _warn_about_overrides(table, table_labels, subset.labels, origins)
        subset.labels |= table_labels
        origins |= dict.fromkeys(table_labels, table.name)
    subset.labels = dict(sorted(subset.labels.items()))
    if not location.table:
        subset.base_labels = subset.labels
    if unlabeled := [file for file in top_level_files if file not in subset.labels]:
        logger.warning(
            f"Images in {unlabeled[0].parent.name}/ that have no label: {len(unlabeled):,}. skipped.csv lists them."
        )
        reason = f"in no class directory, and not labeled in {location.tables[-1].name}"
        subset.skipped += [(file, reason) for file in unlabeled]
    nonempty_classes |= set(subset.labels.values())
    empty = [path for path, class_name in subset.class_directories.items() if class_name not in nonempty_classes]
    if name == "labeled" and empty:
        raise InputError(f"Class {empty[0].name!r} has no images in {empty[0]}. Add some, or remove the directory.")


def _warn_about_overrides(table: Path, new_labels: FileLabels, labels: FileLabels, origins: dict[Path, str]) -> None:
    if overridden := [file for file, label in new_labels.items() if labels.get(file, label) != label]:
        example = overridden[0]
        origin = f"the label from {origins[example]}" if example in origins else "the directory's label"
        logger.warning(
            f"{table.name} overrides {origin} for {len(overridden):,} of the images: "
            f"{example.name} was {labels[example]!r} and is {new_labels[example]!r}."
        )


def _read_table_labels(
    table: Path, directory: Path | None, resolver: PathResolver, files: Iterable[Path]
) -> FileLabels:
    """A row that reaches one of `files` through a symbolic link is keyed by that file's path in `files`."""
    by_canonical_path = {resolver.get_canonical_path(file): file for file in files}
    labels = resolver.read_labels(table, directory)
    if not labels:
        logger.warning(f"{table.name} gives no image a label.")
    if lines := find_outcome_conflicts(table):
        logger.warning(
            f"Rows of {table.name} whose outcome differs from prediction and unseen: {len(lines):,}, such as "
            f"line {lines[0]}. outcome is ignored. If you corrected that column, rename it to label."
        )
    return {by_canonical_path.get(resolver.get_canonical_path(file), file): label for file, label in labels.items()}
