"""Interprets the text of one label: missing-value placeholders, JSON, and numbers that a spreadsheet reformatted."""

import ast
import json
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from decimal import Decimal
from typing import Any

from ds3l_fast.standalone.errors import InputError

# What R, pandas, spreadsheets, databases and labeling tools write for an image with no label. Compared without case.
PLACEHOLDERS = {
    *("na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "-nan", "null", "<null>", "(null)", "nil", "\\n", "undefined"),
    *("-", "--", "?", ".", "no_label", "no label", "unlabeled", "unlabelled", "_unlabeled", "_unlabelled"),
}
PYTHON_NONE = "None"  # in lower case it is a common class name, and no tool's placeholder
NUMBER_PATTERN = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,3})?")
# The result of a failed formula, in any locale: #REF!, #NAME?, #¡VALOR!, the translations of #N/A, and Err:502.
SPREADSHEET_ERROR_PATTERN = re.compile(
    r"#[¡¿]?[^\W\d][\w/. ]*[!?]|#[^\W\d]/[^\W\d]|#(NV|N\.A\.|YOK|HIÁNYZIK|NENÍ_K_DISPOZICI|GETTING_DATA)|#{3,}"
    r"|(Err|Fehler): ?\d{3}"
)
KEEP_CLASSES_HINT = "If that is a class, pass --keep-classes"


def is_placeholder(label: str) -> bool:
    return label.casefold() in PLACEHOLDERS or label == PYTHON_NONE


def is_spreadsheet_error(label: str) -> bool:
    return bool(SPREADSHEET_ERROR_PATTERN.fullmatch(label))


def resolve_label(label: str, known_classes: Collection[str]) -> str:
    """Return the class that `label` denotes, or an empty string for a placeholder that is not in `known_classes`.

    A number denotes the one class in `known_classes` that has its value, so that `1` and `1.0` match `01`.
    """
    if label in known_classes:
        return label
    if (number := _parse_number(label)) is not None:
        matches = [name for name in known_classes if _parse_number(name) == number]
        return matches[0] if len(matches) == 1 else label
    return "" if is_placeholder(label) else label


def check_number_spellings(labels: Iterable[str], known_classes: Collection[str], location: str) -> None:
    """Raise InputError, naming `location`, if two `labels` are one number, unless both are in `known_classes`."""
    spellings: dict[Decimal, str] = {}
    for label in sorted(set(labels)):
        if (number := _parse_number(label)) is None:
            continue
        other = spellings.setdefault(number, label)
        if other != label and not (other in known_classes and label in known_classes):
            raise InputError(
                f"{other!r} and {label!r} are both labels in {location}, as when a spreadsheet reformats numbers. "
                f"Spell them alike, in a column formatted as text. If they are two classes, pass "
                f"--keep-classes {other},{label}."
            )


def _parse_number(text: str) -> Decimal | None:
    return Decimal(text) if NUMBER_PATTERN.fullmatch(text) else None


def parse_label_cell(cell: str, location: str) -> str:
    """Return the one label in `cell`, which may be a JSON or Python list or object. Other text is returned as it is."""
    if cell[:1] + cell[-1:] in ("[]", "{}"):
        for parse in json.loads, ast.literal_eval:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                value = parse(cell)
                break
        else:
            return cell
        return extract_single_label(value, location)
    return cell


def extract_single_label(value: Any, location: str) -> str:
    """Return the one label in the JSON `value`, or an empty string if it has none.

    Raises:
        InputError: `value` has several labels or a region. The message starts with `location`.
    """
    labels = list(dict.fromkeys(_list_labels(value, location)))
    if len(labels) > 1:
        raise InputError(f"{location}: the image has several labels ({', '.join(labels[:5])}). Keep one.")
    return labels[0] if labels else ""


def _list_labels(value: Any, location: str) -> list[str]:
    if isinstance(value, (list, tuple, set)):
        return [label for item in value for label in _list_labels(item, location)]
    if not isinstance(value, dict):
        return [] if value is None or value == "" else [str(value)]
    if len(value) > 1 or value.keys() & {"bbox", "box", "points"}:
        raise InputError(
            f"{location}: the label is a box or another structure, with the fields {', '.join(map(str, value))}. "
            "Export one class for each whole image."
        )
    if isinstance(paths := value.get("taxonomy"), list):  # Label Studio's paths from the root to a class
        return _list_labels([path[-1:] if isinstance(path, list) else path for path in paths], location)
    return _list_labels(list(value.values()), location)
