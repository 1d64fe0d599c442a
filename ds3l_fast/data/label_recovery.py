"""Finds the label tables of a source directory, and checks them against their histories before they are used."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal, get_args

from ds3l_fast.core.formatting import format_count
from ds3l_fast.core.logging import logger
from ds3l_fast.core.settings import BUILTIN_DATASETS, TENSOR_SOURCE, Settings
from ds3l_fast.data.source_layout import (
    ROBOFLOW_TABLE_NAME,
    SPLIT_DIRECTORY_NAMES,
    find_split_locations,
    read_directory_labels,
)
from ds3l_fast.labels.history_file import HISTORY_SUFFIX, get_history_path
from ds3l_fast.labels.label_studio import is_json_table
from ds3l_fast.labels.table_editor import DEFAULT_HEADER, LabelTableEditor
from ds3l_fast.labels.tracked_table import TrackedTable, get_backup_path
from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.files import write_bytes

LostLabelAction = Literal["restore", "discard", "warn"]
MAX_LISTED_LABELS = 20
LOST_LABELS_HINT = (
    "Run train with --lost-labels restore to write them back, or with --lost-labels discard if the change was "
    "deliberate."
)


def find_default_table(settings: Settings) -> Path:
    """Return the label table of `settings`, or else a deleted one that has a history, or else labeled.csv."""
    if _is_deleted_table(Path(settings.labeled)):
        return Path(settings.labeled)
    root = Path(settings.source)
    if table := find_split_locations(settings)["labeled"].table:
        return table
    stems = (history.name.removesuffix(HISTORY_SUFFIX) for history in sorted(root.glob(f"*{HISTORY_SUFFIX}")))
    tables = (root / f"{stem}.csv" for stem in stems if stem.lower() in SPLIT_DIRECTORY_NAMES["labeled"])
    return next((table for table in tables if not table.exists()), root / "labeled.csv")


def recreate_deleted_table(settings: Settings) -> None:
    """If the table `settings.labeled` was deleted, create an empty one, into which its labels can be restored."""
    if _is_deleted_table(table := Path(settings.labeled)):
        write_bytes(table, DEFAULT_HEADER)


def check_lost_labels(settings: Settings, action: LostLabelAction | None) -> None:
    """Record the training tables of `settings` in their histories, and apply `action` to the labels that they lost.

    Raises:
        InputError: `action` is invalid, or it is None and the loss is likely an accident.
    """
    if action not in (None, *get_args(LostLabelAction)):
        raise InputError(f"lost_labels must be one of {', '.join(get_args(LostLabelAction))}, got {action!r}.")
    if settings.source in (*BUILTIN_DATASETS, TENSOR_SOURCE) or not Path(settings.source).is_dir():
        return
    for table in _open_tables(settings):
        if not (count := len(table.lost_labels)):
            continue
        if action == "restore":
            table.restore_lost_labels()
            logger.info(f"Restored {format_count(count, 'label')} in {table.editor.path}.")
        elif action == "discard":
            table.discard_lost_labels()
            logger.info(f"Discarded {format_count(count, 'lost label')} of {table.editor.path}.")
        elif action is None and table.history.is_likely_accident(table.lost_labels):
            raise InputError(_format_lost_labels(table))
        else:
            logger.warning(_format_lost_labels(table))


def _open_tables(settings: Settings) -> Iterator[TrackedTable]:
    """Yield the CSV tables of the training labels. An invalid one is skipped: reading the source reports its error."""
    default_table = find_default_table(settings)
    is_deleted = _is_deleted_table(Path(settings.labeled))
    locations = find_split_locations(replace(settings, labeled="") if is_deleted else settings)
    location = locations["labeled"]
    sheets = map(Path, settings.sheets) if is_deleted else location.sheets
    paths = [sheet for sheet in sheets if not is_json_table(sheet) and sheet.name != ROBOFLOW_TABLE_NAME]
    if location.table or is_deleted or not settings.labeled:
        paths.append(default_table)
    if not (paths := [path for path in dict.fromkeys(paths) if path.is_file() or _is_deleted_table(path)]):
        return
    subsets, resolver = read_directory_labels(settings, locations)
    directory_labels = {resolver.get_canonical_path(file): name for file, name in subsets["labeled"].labels.items()}
    editors = []
    for path in paths:
        try:
            editors.append(LabelTableEditor(path, resolver, location.directory))
        except InputError as error:
            logger.debug(f"{path} is not recorded in its history: {error}")
    for editor in editors:
        other_labels = {image: name for other in editors if other is not editor for image, name in other.labels.items()}
        yield TrackedTable(editor, resolver, directory_labels | other_labels)


def _is_deleted_table(path: Path) -> bool:
    return not path.exists() and (get_history_path(path).is_file() or get_backup_path(path).is_file())


def _format_lost_labels(table: TrackedTable) -> str:
    listing = "".join(f"  {line}\n" for line in table.list_lost_labels(MAX_LISTED_LABELS))
    history_path = get_history_path(table.editor.path)
    return f"{table.summarize_lost_labels()}:\n{listing}They are kept in {history_path}. {LOST_LABELS_HINT}"
