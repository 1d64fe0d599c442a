"""Reads a run's CSV files, which a user may have sorted, filtered or corrected in a spreadsheet."""

import csv
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from ds3l_fast.labels.label_values import resolve_label
from ds3l_fast.labels.table_parser import FLAG_VALUES
from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.files import unescape_cell
from ds3l_fast.standalone.listing import UNSEEN_LABEL, normalize_class_name

FLOAT_COLUMNS = frozenset(("confidence", "weight", "seen_score", "score"))
REQUIRED_SCORE_COLUMNS = ("id", "prediction", "confidence", "weight", "seen_score", "unseen")


def escape_id(image_id: str) -> str:
    """Return `image_id` as it is written in CSV files, where bytes that are not UTF-8 are escaped."""
    return image_id.encode(errors="backslashreplace").decode()


def read_rows(path: Path) -> list[dict[str, Any]]:
    """Return the non-blank rows of `path`, with numeric columns converted. Semicolons and decimal commas are read."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        delimiter = max(",;\t", key=file.readline().count)
        file.seek(0)
        rows = (row for row in csv.DictReader(file, delimiter=delimiter) if any(row.values()))
        return [{column: _parse_cell(column, cell) for column, cell in row.items()} for row in rows]


def _parse_cell(column: str, cell: str) -> Any:
    if column in FLOAT_COLUMNS:
        return float(cell.replace(",", "."))
    return int(FLAG_VALUES[cell.strip().lower()]) if column == "unseen" else unescape_cell(cell)


def normalize_scores(path: Path, rows: list[dict[str, Any]], classes: Collection[str]) -> None:
    """Make the `prediction`, `unseen` and `outcome` of corrected `rows` of `path` agree with each other and `classes`.

    Raises:
        InputError: A column is missing, or an accepted row has no prediction.
    """
    if missing := [name for name in REQUIRED_SCORE_COLUMNS if not rows or name not in rows[0]]:
        raise InputError(
            f"{path} has no {f'column {missing[0]!r}' if rows else 'rows'}. Undo that edit, or train again."
        )
    names = {name: name for name in classes}
    for row in rows:
        if (text := row["prediction"]) not in names:
            names[text] = resolve_label(normalize_class_name(text), classes)
        row["prediction"], row["unseen"] = names[text], int(row["unseen"] or names[text] == UNSEEN_LABEL)
        if not (row["prediction"] or row["unseen"]):
            raise InputError(f"{path}: {row['id']} has no prediction. Enter a class, or set unseen to 1.")
        row["outcome"] = UNSEEN_LABEL if row["unseen"] else row["prediction"]


def restore_pool_order(path: Path, rows: list[dict[str, Any]], pool_ids: Sequence[str]) -> None:
    """Sort the `rows` of `path` by the position of their id in `pool_ids`. Rows may be missing.

    Raises:
        InputError: An id is not in `pool_ids`, or occurs twice.
    """
    positions = {escape_id(image_id): position for position, image_id in enumerate(pool_ids)}
    previous_ids: set[str] = set()
    for image_id in (row["id"] for row in rows):
        if image_id not in positions or image_id in previous_ids:
            problem = "occurs twice" if image_id in positions else "is not in the run's pool"
            raise InputError(f"{path}: the id {image_id!r} {problem}. Remove that row, or train again.")
        previous_ids.add(image_id)
    rows.sort(key=lambda row: positions[row["id"]])
