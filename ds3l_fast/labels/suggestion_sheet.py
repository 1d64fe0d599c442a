"""The sheet that `suggest` writes."""

import re
from pathlib import Path
from typing import NamedTuple

from ds3l_fast.core.outputs import read_file_header
from ds3l_fast.labels.table_parser import read_label_table
from ds3l_fast.standalone.errors import InputError

RANDOM_SAMPLE_REASON = "Drawn at random"  # `audit` recognizes a random sample by this text
SHEET_HEADER_PATTERN = re.compile(rb"\bguess\W+reason\b")  # with any delimiter


class Suggestion(NamedTuple):
    """An image that `suggest` selects for labeling. The field names are also CSV headers.

    Attributes:
        path: The image's id.
        label: Empty, for the user to fill in.
        guess: The predicted class, or `_unseen`.
        reason: Why the image was selected.
    """

    path: str
    label: str
    guess: str
    reason: str


def is_empty_sheet(path: Path) -> bool:
    try:
        return _is_sheet(path) and not any(row.label for row in read_label_table(path))
    except InputError:
        return False


def _is_sheet(table: Path) -> bool:
    return bool(SHEET_HEADER_PATTERN.search(read_file_header(table)))
