"""The label parser: reads a CSV of images and labels, as spreadsheets, labeling tools and ds3l itself save it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

from ds3l_fast.labels import label_studio
from ds3l_fast.labels.label_values import (
    KEEP_CLASSES_HINT,
    check_number_spellings,
    extract_single_label,
    is_spreadsheet_error,
    parse_label_cell,
    resolve_label,
)
from ds3l_fast.labels.space_separated import SPACE, check_no_index_column, split_on_space
from ds3l_fast.standalone.errors import InputError, summarize_error
from ds3l_fast.standalone.files import unescape_cell
from ds3l_fast.standalone.listing import UNSEEN_LABEL, check_label_spellings, is_image_name, normalize_class_name

# In order of preference, and compared without case or punctuation.
PATH_HEADERS = ("path", "filepath", "imagepath", "file", "filename", "image", "imagename", "imageid", "id")
LABEL_HEADERS = ("label", "labels", "class", "classname", "category", "choice", "prediction")
LABEL_HEADER_PATTERN = re.compile(f"(?<![a-z])({'|'.join(LABEL_HEADERS)})(?![a-z])", re.IGNORECASE)
FLAG_VALUES = dict.fromkeys(("1", "1.0", "true", "yes"), True) | dict.fromkeys(("0", "0.0", "false", "no", ""), False)
CROSS_MARKS, CHECK_MARKS = set("x×✗✘"), set("✓✔☑✅")
ONE_HOT_VALUES = FLAG_VALUES | dict.fromkeys(CROSS_MARKS | CHECK_MARKS, True) | {"y": True, "n": False, "-": False}
DELIMITERS = ",;\t|"
SAMPLE_ROW_COUNT = 200  # the rows from which the delimiter and the columns are detected
CellPredicate = Callable[[str], bool]


class LabelRow(NamedTuple):
    line: int  # in a JSON export, the position of the task
    path: str  # as written, but with forward slashes
    label: str  # empty if the image is not labeled yet


class TableRow(NamedTuple):
    line: int
    cells: list[str]

    def get_cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class TableSection(NamedTuple):
    """A header and the rows below it."""

    delimiter: str
    header: list[str]  # empty if there is none
    rows: list[TableRow]


class ColumnIndices(NamedTuple):
    path: int
    label: int
    flags: list[int]  # the columns in which 1 means `_unseen`
    width: int  # the number of columns
    outcomes: tuple[int, ...] = ()  # derived from `label` and `flags`, and never read as labels
    one_hot: tuple[tuple[str, int], ...] = ()  # each class and its column, which then replace `label`


def read_label_table(
    table: Path, names_image: CellPredicate = is_image_name, known_classes: Collection[str] = ()
) -> list[LabelRow]:
    """Return every data row of a label table, including those with an empty label.

    Args:
        table: The path of the CSV file, or of a JSON export from Label Studio.
        names_image: Whether a cell refers to an image. Called only where no header or file extension decides it.
        known_classes: Passed to `resolve_label`.

    Raises:
        InputError: The table is unreadable or ambiguous. The message gives the line where there is one.
    """
    return resolve_row_labels(table, read_unresolved_rows(table, names_image), known_classes)


def read_unresolved_rows(table: Path, names_image: CellPredicate) -> list[LabelRow]:
    """Like `read_label_table`, but placeholders and numbers are returned as they are written."""
    if label_studio.is_json_table(table):
        tasks = label_studio.read_annotations(table)
        return [_make_row(table, position, path, label) for position, path, label in tasks]
    label_rows: list[LabelRow] = []
    for _, header, rows in read_table_sections(table, names_image):
        if rows:
            label_rows += _parse_label_rows(table, rows, find_columns(table, header, rows, names_image))
    return label_rows


def resolve_row_labels(table: Path, rows: list[LabelRow], known_classes: Collection[str]) -> list[LabelRow]:
    """Return the `rows` of `table` with `resolve_label` applied. Raise InputError if a label is invalid."""
    resolved = {label: resolve_label(label, known_classes) for label in {row.label for row in rows}}
    error_values = {label for label in resolved.values() if is_spreadsheet_error(label) and label not in known_classes}
    if error_rows := [row for row in rows if row.label in error_values]:
        line, _, label = error_rows[0]
        raise InputError(
            f"{table}, {format_line(table, line)}: {label!r} is a spreadsheet error value (rows with one: "
            f"{len(error_rows):,}). Fix the formula or clear the cell. {KEEP_CLASSES_HINT} {label!r}."
        )
    check_label_spellings(resolved.values(), str(table))
    check_number_spellings(resolved.values(), known_classes, str(table))
    return [row if resolved[row.label] == row.label else row._replace(label=resolved[row.label]) for row in rows]


def format_line(table: Path, line: int) -> str:
    """Return `line` of `table` as messages name it. In a JSON export it is a task's position."""
    return f"{'task' if label_studio.is_json_table(table) else 'line'} {line}"


def read_table_sections(table: Path, names_image: CellPredicate) -> list[TableSection]:
    """Split `table` at its headers: an appended sheet can have its own columns and delimiter."""
    try:
        lines = io.StringIO(table.read_text(encoding="utf-8-sig") + "\n").readlines()
    except UnicodeDecodeError as error:
        raise InputError(f"{table} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except OSError as error:
        raise InputError(f"Cannot read {table}: {summarize_error(error)}") from error
    sections = []
    for start, end in pairwise([0, *_find_section_starts(lines), len(lines)]):
        section_lines = ["\n"] * start + lines[start:end]  # the padding preserves the line numbers
        delimiter = max(DELIMITERS + SPACE, key=partial(_score_delimiter, table, section_lines))
        rows = list(_parse_rows(table, section_lines, delimiter))
        header, rows = _split_header(table, rows, names_image)
        if delimiter == SPACE:
            check_no_index_column(table, {row.line: lines[row.line - 1] for row in rows})
        sections.append(TableSection(delimiter, header, rows))
    return sections


def find_columns(table: Path, header: list[str], rows: list[TableRow], names_image: CellPredicate) -> ColumnIndices:
    """Detect the columns of the section of `table` that has `header` and the non-empty `rows`."""
    path_column = _find_path_column(table, header, rows[:SAMPLE_ROW_COUNT], names_image)
    if one_hot := _find_one_hot_columns(table, header, rows, path_column):
        return ColumnIndices(path_column, one_hot[0][1], [], len(header), one_hot=one_hot)
    label_column = _find_label_column(table, header, rows, path_column)
    holds_predictions = label_column in _find_named_columns(header, ("prediction",))
    flag_columns = _find_named_columns(header, ("unseen",)) if holds_predictions else []
    width = len(header) or max(len(rows[0].cells), label_column + 1)
    outcome_columns = tuple(_find_named_columns(header, ("outcome",))) if flag_columns else ()
    return ColumnIndices(path_column, label_column, flag_columns, width, outcome_columns)


def find_outcome_conflicts(table: Path) -> list[int]:
    """Return the lines of a corrected scores or predictions `table` whose `outcome` is not the label that is read."""
    if label_studio.is_json_table(table):
        return []
    lines: list[int] = []
    for _, header, rows in read_table_sections(table, lambda _: True):
        if rows and _find_named_columns(header, ("outcome",)):
            columns = find_columns(table, header, rows, lambda _: True)
            labels = {row.line: row.label for row in _parse_label_rows(table, rows, columns)}
            outcomes = (
                (row.line, normalize_class_name(row.get_cell(column))) for row in rows for column in columns.outcomes
            )
            lines += [line for line, outcome in outcomes if outcome and labels.get(line, outcome) != outcome]
    return lines


def _parse_label_rows(table: Path, rows: list[TableRow], columns: ColumnIndices) -> Iterator[LabelRow]:
    for row in rows:
        location = f"{table}, line {row.line}"
        if any(row.cells[columns.width :]):
            raise InputError(f"{location}: more cells than columns. Put quotes around a name with a comma.")
        cell = row.get_cell(columns.label)
        if "\n" in row.get_cell(columns.path) + cell:
            raise InputError(f"{location}: a quote opens here and spans the next line. Close or remove it.")
        if columns.one_hot:
            cell = extract_single_label([name for name, column in columns.one_hot if _is_set(row, column)], location)
        else:
            cell = parse_label_cell(cell, location)
        _, path, label = _make_row(table, row.line, row.get_cell(columns.path), cell)
        if label and not path:
            raise InputError(f"{location}: the label {label!r} has no image. Fix or remove the line.")
        for flag in (row.get_cell(column) for column in columns.flags):
            if flag.lower() not in FLAG_VALUES:
                raise InputError(f"{location}: unseen must be 0 or 1, got {flag!r}.")
            label = UNSEEN_LABEL if FLAG_VALUES[flag.lower()] else label
        if path:
            yield LabelRow(row.line, path, label)


def _make_row(table: Path, line: int, path: str, label: str) -> LabelRow:
    if re.search(r"[\x00-\x1f]", label := normalize_class_name(label)):
        location = f"{table}, {format_line(table, line)}"
        raise InputError(f"{location}: the label {label!r} contains a control character. Retype it.")
    return LabelRow(line, path.replace("\\", "/"), label)


def _is_set(row: TableRow, column: int) -> bool:
    return ONE_HOT_VALUES[row.get_cell(column).lower()]


def _split_on_any_delimiter(line: str) -> list[str]:
    return [cell.strip('" \n') for cell in re.split(f"[{DELIMITERS}]", line)]


def _find_section_starts(lines: list[str]) -> Iterator[int]:
    """Yield the index of each header that has data rows, or another header, above it."""
    has_content_above = False
    for index, line in enumerate(lines):
        is_header = bool(LABEL_HEADER_PATTERN.search(line)) and all(_match_header(_split_on_any_delimiter(line)))
        if is_header and has_content_above:
            yield index
        has_content_above = has_content_above or is_header or any(map(is_image_name, _split_on_any_delimiter(line)))


def _parse_rows(table: Path, lines: list[str], delimiter: str) -> Iterator[TableRow]:
    """Yield the non-blank rows."""
    if delimiter == SPACE:
        numbered_lines = enumerate(lines, 1)
        yield from (TableRow(number, split_on_space(line)) for number, line in numbered_lines if line.strip())
        return
    reader, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
    try:
        for cells in reader:
            # The non-strict reader allows a space after a quote, but lets an unclosed quote consume later lines.
            if any("\n" in cell for cell in cells):
                list(csv.reader(lines[start : reader.line_num], reader.dialect, strict=True))
            if any(cells := [unescape_cell(cell.strip()) for cell in cells]):
                yield TableRow(start + 1, cells)
            start = reader.line_num
    except csv.Error as error:
        raise InputError(f"{table}, line {start + 1}: a quote opens here and is not closed. Close it.") from error


def _score_delimiter(table: Path, lines: list[str], delimiter: str) -> tuple[int, int, int]:
    """Count the known headers, the rows with an image name, and the multi-cell rows in a sample of `lines`."""
    rows: list[TableRow] = []
    with suppress(InputError):
        sample = islice(_parse_rows(table, lines, delimiter), SAMPLE_ROW_COUNT)
        rows.extend(row for row in sample if len(row.cells) > 1)
    if delimiter == SPACE:  # a space after another delimiter, or in a later cell, separates nothing
        rows = [row for row in rows if is_image_name(row.cells[0]) or not set(row.cells[0]) & set(DELIMITERS)]
    header_count = max((sum(_match_header(row.cells)) for row in rows), default=0)
    return header_count, sum(any(map(is_image_name, row.cells)) for row in rows), len(rows)


def _find_named_columns(header: list[str], names: tuple[str, ...]) -> list[int]:
    """Return the columns with the first of `names` that occurs in `header`."""
    normalized = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
    name = next((name for name in names if name in normalized), None)
    return [column for column, cell in enumerate(normalized) if cell == name]


def _match_header(cells: list[str]) -> tuple[bool, bool]:
    """Return whether `cells` name a path column, and whether they name a label column."""
    if any(map(is_image_name, cells)) or sum(map(bool, cells)) < 2:
        return False, False
    return bool(_find_named_columns(cells, PATH_HEADERS)), bool(_find_named_columns(cells, LABEL_HEADERS))


def _find_first_row(rows: list[TableRow], predicate: CellPredicate, default: int | None) -> int | None:
    return next((index for index, row in enumerate(rows) if any(map(predicate, row.cells))), default)


def _split_header(table: Path, rows: list[TableRow], names_image: CellPredicate) -> tuple[list[str], list[TableRow]]:
    """Return the header and the data rows. Only titles are skipped: a row that may be data is parsed or rejected."""
    if not rows:
        return [], []
    start = _find_first_row(rows, is_image_name, None)
    leading_rows = rows[:start][:SAMPLE_ROW_COUNT]
    matches = [_match_header(row.cells) for row in leading_rows]
    if candidates := [(sum(match), match, -index) for index, match in enumerate(matches) if any(match)]:
        header = rows[-max(candidates)[2]]
        return header.cells, [row for row in rows if row.line > header.line and row.cells != header.cells]
    start = _find_first_row(leading_rows, names_image, start)
    if start is None:
        raise InputError(f"{table} names no image file. It needs the columns path and label.")
    # Above the first image, a row that shares a cell value with later rows is data. The row before it is the header.
    data_cells = {(column, cell) for row in rows[start:] for column, cell in enumerate(row.cells) if cell}
    start = next((index for index in range(start) if data_cells.intersection(enumerate(rows[index].cells))), start)
    header_cells = rows[start - 1].cells if start and sum(map(bool, rows[start - 1].cells)) > 1 else []
    return header_cells, [row for row in rows[start:] if row.cells != header_cells]


def _find_path_column(table: Path, header: list[str], rows: list[TableRow], names_image: CellPredicate) -> int:
    named_columns = [column for name in PATH_HEADERS for column in _find_named_columns(header, (name,))]

    def rank_columns(predicate: CellPredicate) -> list[int]:
        counts = Counter(column for row in rows for column, cell in enumerate(row.cells) if cell and predicate(cell))
        return [column for column in named_columns if counts[column]] or [column for column, _ in counts.most_common()]

    columns = rank_columns(is_image_name) or named_columns or rank_columns(names_image)
    if not columns:
        raise InputError(f"Cannot tell which column of {table} names the images. Give it the header 'path'.")
    return columns[0]


def _find_one_hot_columns(
    table: Path, header: list[str], rows: list[TableRow], path_column: int
) -> tuple[tuple[str, int], ...]:
    """Return each class and its column if, apart from paths and row numbers, `rows` have only binary columns."""
    if _find_named_columns(header, LABEL_HEADERS):
        return ()
    ignored = {path_column, *(column for name in PATH_HEADERS for column in _find_named_columns(header, (name,)))}
    columns = [column for column, cell in enumerate(header or rows[0].cells) if cell and column not in ignored]
    value_sets = [{row.get_cell(column).lower() for row in rows} for column in columns]
    # The column of an unused class may be blank. If all but one are, a mix of values in that one is class names.
    marks = set().union(*value_sets) - {""}
    has_single_mark = bool(header) and len(marks) == 1 and all(map(ONE_HOT_VALUES.get, marks))
    has_class_columns = sum(map(any, value_sets)) > 1 or (len(columns) > 1 and has_single_mark)
    if not has_class_columns or not all(values <= ONE_HOT_VALUES.keys() for values in value_sets):
        return ()
    if marks & CROSS_MARKS and marks & CHECK_MARKS:
        raise InputError(f"{table} has both ✓ and x, so x may mean yes or no. Mark each image's class with 1 instead.")
    if not header:
        raise InputError(f"{table} is a one-hot table with no header. Add a first row with path and the class names.")
    return tuple((header[column], column) for column in columns)


def _is_label_studio_export(header: list[str]) -> bool:
    return bool({"annotation_id", "lead_time"} & set(header)) or {"image", "choice"} <= set(header)


def _find_annotation_columns(
    header: list[str], rows: list[TableRow], named_columns: list[int], other_columns: list[int]
) -> list[int]:
    """Return the columns of a Label Studio export that may be the annotation. It also has each imported column."""
    if choice_columns := _find_named_columns(header, (label_studio.CHOICE_FIELD,)):
        return choice_columns
    candidates = [column for column in other_columns if header[column] not in label_studio.METADATA_FIELDS]
    if named_columns == other_columns or header[named_columns[0]] == "prediction":
        return candidates
    # Another column that shares values with `label` may be the annotation, under a name of the project's choice.
    labels = {row.get_cell(named_columns[0]) for row in rows} - {""}
    rivals = [
        column for column in candidates if column not in named_columns and not header[column].startswith("_data_")
    ]
    return named_columns + [column for column in rivals if any(row.get_cell(column) in labels for row in rows)]


def _find_label_column(table: Path, header: list[str], rows: list[TableRow], path_column: int) -> int:
    other_columns = [column for column, cell in enumerate(header or rows[0].cells) if cell and column != path_column]
    columns = _find_named_columns(header, LABEL_HEADERS) or other_columns
    if _is_label_studio_export(header):
        columns = _find_annotation_columns(header, rows, columns, other_columns)
    if not columns:  # the first row is not labeled yet, or the label column has no header
        columns = sorted({column for row in rows for column, cell in enumerate(row.cells) if cell} - {path_column})
    if not columns and not header and len(rows[0].cells) > 1:  # no row is labeled yet
        columns = [int(path_column == 0)]
    if len(columns) != 1:
        name = label_studio.CHOICE_FIELD if _is_label_studio_export(header) else "label"
        raise InputError(
            f"Cannot tell which column of {table} holds the classes. Give exactly one the header {name!r}."
        )
    return columns[0]
