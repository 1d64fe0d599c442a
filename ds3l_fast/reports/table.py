"""A result table that renders as plain text, Markdown, CSV, JSON or LaTeX."""

import io
import json
import re
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate

from ds3l_fast.core.outputs import OutputFile, check_suffix, read_file_header
from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.files import write_rows

FORMATS_BY_SUFFIX = {".txt": "table", ".md": "markdown", ".csv": "csv", ".json": "json", ".tex": "latex"}
MARKDOWN_SYNTAX = re.compile(r"[\\|<\[*`]")


class MeanStd(NamedTuple):
    """The mean and the standard deviation of a metric over runs.

    Attributes:
        mean: The mean.
        std: The sample standard deviation, or None for a single run.
    """

    mean: float
    std: float | None

    @classmethod
    def from_values(cls, values: list[float]) -> "MeanStd | None":
        """Summarize `values`, or return None if the list is empty.

        Args:
            values: One value for each run.
        """
        return cls(statistics.mean(values), statistics.stdev(values) if len(values) > 1 else None) if values else None

    def __str__(self) -> str:
        return f"{self.mean:.2f}" + ("" if self.std is None else f" ± {self.std:.2f}")


@dataclass(frozen=True)
class Table:
    """A table of results. `str(table)` is its plain text form.

    Attributes:
        title: The line above the table. CSV and JSON omit it.
        rows: One dict for each row, keyed by column. A cell is a string, a number, a `MeanStd` or None.
    """

    title: str
    rows: list[dict[str, Any]]

    def __str__(self) -> str:
        return self.render()

    def render(self, output_format: str = "table") -> str:
        """Return the table as text.

        Args:
            output_format: "table", "markdown", "csv", "json" or "latex". In CSV and JSON, a `MeanStd` becomes the
                columns NAME and NAME_std.

        Raises:
            InputError: `output_format` is none of these.
        """
        match output_format:
            case "table":
                return f"{self.title}\n{_format_grid(self._get_cells(), 'simple')}\n"
            case "markdown":
                cells = [[MARKDOWN_SYNTAX.sub(r"\\\g<0>", cell) for cell in row] for row in self._get_cells()]
                return f"{self.title}\n\n{_format_grid(cells, 'github')}\n"
            case "latex":
                tabular = _format_grid(self._get_cells(), "latex").replace("±", r"$\pm$")
                return f"% {self.title}\n{tabular}\n"
            case "json":
                return json.dumps(self._flatten_rows(), indent=2) + "\n"
            case "csv":
                rows, buffer = self._flatten_rows(), io.StringIO()
                write_rows(buffer, list(rows[0]), (list(row.values()) for row in rows))
                return buffer.getvalue()
        raise InputError(f"format must be one of {', '.join(FORMATS_BY_SUFFIX.values())}, got {output_format!r}.")

    def save(self, path: str | Path, output_format: str | None = None, overwrite: bool = False) -> None:
        """Write the table to a file.

        Args:
            path: The file. A table of the same kind that is already there is replaced.
            output_format: As for `render`. By default it follows from the suffix: .txt, .md, .csv, .json or .tex.
            overwrite: Also replace any other file.

        Raises:
            InputError: The format is unknown, or `path` holds another file and `overwrite` is false.
        """
        output_format = output_format or FORMATS_BY_SUFFIX.get(Path(path).suffix)
        text = self.render(output_format or "table")
        header_pattern = ".*".join(re.findall(r"[a-z]+", " ".join(list(self.rows[0])[:3])))

        def is_same_kind(file: Path) -> bool:
            header = read_file_header(file).decode(errors="replace")
            return header.startswith(text[:12]) and bool(re.search(header_pattern, header, re.DOTALL))

        output = OutputFile(path, "such a table", is_same_kind, overwrite, is_editable=True)
        if output_format is None:
            raise InputError(
                f"--out must end in one of {', '.join(FORMATS_BY_SUFFIX)} unless --format is set, got {path}."
            )
        check_suffix(path, [suffix for suffix, name in FORMATS_BY_SUFFIX.items() if name == output_format])
        output.write_text(text)

    def _get_cells(self) -> list[list[str]]:
        """Return the header, followed by the rows as strings."""
        body = (["-" if value is None else str(value) for value in row.values()] for row in self.rows)
        return [list(self.rows[0]), *body]

    def _flatten_rows(self) -> list[dict[str, Any]]:
        """Return the rows with identifiers as keys, and each MeanStd as two columns."""
        mean_std_columns = {name for row in self.rows for name, value in row.items() if isinstance(value, MeanStd)}
        flat_rows: list[dict[str, Any]] = [{} for _ in self.rows]
        for flat_row, row in zip(flat_rows, self.rows, strict=True):
            for name, value in row.items():
                key = re.sub(r"\W+", "_", name).strip("_")
                if name in mean_std_columns:
                    flat_row[key], flat_row[f"{key}_std"] = value or (None, None)
                else:
                    flat_row[key] = value
        return flat_rows


def _format_grid(cells: list[list[str]], table_format: str) -> str:
    return tabulate(cells, headers="firstrow", tablefmt=table_format, disable_numparse=True)
