"""Splits the lines of an image list, such as `dogs/my dog.jpg golden retriever`, which has no CSV quoting."""

import re
from collections.abc import Mapping
from pathlib import Path

from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.listing import IMAGE_SUFFIXES

SPACE = " "
SUFFIX_PATTERN = "|".join(map(re.escape, sorted(IMAGE_SUFFIXES)))
# The path is quoted, or ends with an image suffix, or else ends at the first space.
LINE_PATTERN = re.compile(rf'(?:"([^"]*)"|([^\t]*?(?:{SUFFIX_PATTERN}))|([^ ]*))(?: +(.*))?', re.IGNORECASE)
NUMBER_LIST_PATTERN = re.compile(r"[-0-9.]+( +[-0-9.]+)+")
INDEXED_LABEL_PATTERN = re.compile(r"(.*\S) +[0-9]+|[0-9]+ +(.*)")


def check_no_index_column(table: Path, lines: Mapping[int, str]) -> None:
    """Raise InputError if all labels in the data `lines`, by line number, may be a class name and its index.

    That is so for `dress 0` and `hat 1`, but not for `stage 1` and `stage 2`, or for quoted labels.
    """
    labels = {number: cells[1] for number, line in lines.items() if len(cells := split_on_space(line)) == 2}
    matches = [match for label in set(labels.values()) if (match := INDEXED_LABEL_PATTERN.fullmatch(label))]
    names = {match[1] or match[2] for match in matches}
    unquoted_lines = [number for number in labels if not lines[number].rstrip().endswith('"')]
    if unquoted_lines and len(names) == len(set(labels.values())):
        label = labels[unquoted_lines[0]]
        raise InputError(
            f"{table}, line {unquoted_lines[0]}: {label!r} may be a class and its index. Remove the numbers, or put "
            "double quotes around each label if they are part of the class names."
        )


def split_on_space(line: str) -> list[str]:
    """Return the path in `line` and, if present, its label. Several numbers after the path are a cell each."""
    match = LINE_PATTERN.fullmatch(line.strip())
    assert match  # the last alternative matches any line
    path, label = match[1] or match[2] or match[3] or "", match[4]
    if label is None:
        return [path]
    return [path, *label.split()] if NUMBER_LIST_PATTERN.fullmatch(label) else [path, label.strip('"')]
