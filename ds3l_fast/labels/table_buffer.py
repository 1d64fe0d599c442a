"""The text of a label table, with edits that keep each row's format and line number."""

import codecs
import copy
import csv
import io
from collections.abc import Iterable
from typing import NamedTuple, Self

from ds3l_fast.labels.space_separated import SPACE, split_on_space
from ds3l_fast.labels.table_parser import ColumnIndices
from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.files import escape_cell
from ds3l_fast.standalone.listing import UNSEEN_LABEL


class SectionFormat(NamedTuple):
    """The format of the rows under one header. A table of concatenated sheets has several."""

    first_line: float  # infinite if the section has no rows
    delimiter: str
    header: list[str]  # empty if there is none
    columns: ColumnIndices

    def set_label(self, cells: list[str], label: str) -> list[str]:
        """Return a padded copy of `cells` whose label, outcome and flag columns all state `label`."""
        cells = cells + [""] * (self.columns.width - len(cells))
        if one_hot := dict(self.columns.one_hot):
            if label and label not in one_hot:
                raise InputError(f"The one-hot label table has no column for {label!r}. Add one, filled with 0.")
            for name, column in one_hot.items():
                cells[column] = str(int(name == label))
            return cells
        for column in (self.columns.label, *self.columns.outcomes):
            cells[column] = escape_cell(label)
        for column in self.columns.flags:
            cells[column] = str(int(label == UNSEEN_LABEL))
        return cells

    def format_row(self, cells: list[str]) -> str:
        csv.writer(text := io.StringIO(), delimiter=self.delimiter).writerow(cells)
        return text.getvalue().removesuffix("\r\n")


class TableBuffer:
    """The editable text of a table. Edits never change the line number of a row, which is counted from 1."""

    def __init__(self, content: bytes, sections: list[SectionFormat]) -> None:
        self._encoding = "utf-8-sig" if content.startswith(codecs.BOM_UTF8) else "utf-8"
        self._lines = io.StringIO(content.decode(self._encoding), newline="").readlines()
        self._newline = _get_line_ending(self._lines[0]) or "\r\n"
        last_section = sections[-1]._replace(first_line=min(sections[-1].first_line, len(self._lines) + 1))
        self._sections = [*sections[:-1], last_section]

    def copy(self) -> Self:
        buffer = copy.copy(self)
        buffer._lines = self._lines.copy()
        return buffer

    def replace_label(self, line: int, label: str, remove_if_empty: bool) -> bool:
        """Set the label of the row that starts at `line`, and return whether the row still exists.

        With `remove_if_empty`, a row that is left with only its path and flags is removed.
        """
        section, (cells, end) = self._find_section(line), self._read_row(line)
        cells = section.set_label(cells, label)
        ignored_columns = section.columns.path, *section.columns.flags
        is_kept = not remove_if_empty or any(cell for column, cell in enumerate(cells) if column not in ignored_columns)
        text = section.format_row(cells) + _get_line_ending(self._lines[end - 1]) if is_kept else ""
        self._lines[line - 1 : end] = [text] + [""] * (end - line)
        return is_kept

    def append_row(self, path: str, label: str) -> int:
        """Append a row, and return its line number."""
        section = self._sections[-1]
        cells = section.set_label([], label)
        cells[section.columns.path] = escape_cell(path)
        last_index = next(index for index in reversed(range(len(self._lines))) if self._lines[index])
        if not _get_line_ending(self._lines[last_index]):
            self._lines[last_index] += self._newline
        self._lines.append(section.format_row(cells) + self._newline)
        return len(self._lines)

    def to_bytes(self) -> bytes:
        return "".join(self._lines).encode(self._encoding)

    def build_excerpt(self, lines: Iterable[int]) -> bytes | None:
        """Return a table of the headers and the rows that start at `lines`.

        Return None if a section's label column is detected from its rows: an excerpt may then be parsed differently.
        """
        if any(
            section.columns.one_hot or (section.columns.width > 2 and not section.header) for section in self._sections
        ):
            return None
        parts = {id(section): [section.format_row(section.header)] for section in self._sections}
        for line in sorted(lines):
            text = "".join(self._lines[line - 1 : self._read_row(line)[1]])
            parts[id(self._find_section(line))].append(text.removesuffix(_get_line_ending(text)))
        return "".join(f"{text}\n" for texts in parts.values() for text in texts).encode()

    def _find_section(self, line: int) -> SectionFormat:
        return next(section for section in reversed(self._sections) if section.first_line <= line)

    def _read_row(self, line: int) -> tuple[list[str], int]:
        """Return the cells of the row that starts at `line`, and its last line, since a quoted cell may span lines."""
        delimiter = self._find_section(line).delimiter
        remaining_lines = (self._lines[index] for index in range(line - 1, len(self._lines)))
        reader = csv.reader(remaining_lines, delimiter=delimiter, skipinitialspace=True)
        cells = next(reader)
        return split_on_space(self._lines[line - 1]) if delimiter == SPACE else cells, line - 1 + reader.line_num


def _get_line_ending(text: str) -> str:
    return next((ending for ending in ("\r\n", "\n", "\r") if text.endswith(ending)), "")
