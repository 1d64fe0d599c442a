"""The file that `predict` writes: CSV, JSON or JSON Lines, as its suffix says."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from ds3l_fast.core.outputs import OutputFile, check_suffix, read_file_header
from ds3l_fast.standalone.files import open_csv
from ds3l_fast.standalone.predictions import Prediction, write_predictions

JSON_SUFFIXES = ".json", ".jsonl"


class PredictionOutput:
    """Validates `out` on construction, as `OutputFile` does."""

    def __init__(self, out: str | Path, overwrite: bool) -> None:
        check_suffix(out, (".csv", *JSON_SUFFIXES))
        self._suffix = Path(out).suffix.lower()
        self._file = OutputFile(out, "predictions", _is_prediction_file, overwrite, is_editable=True)

    def write_rows(self, rows: Iterable[Prediction]) -> int:
        """Stream `rows` to the file, and return their number."""
        row_count = 0

        def count_rows() -> Iterator[Prediction]:
            nonlocal row_count
            for row in rows:
                row_count += 1
                yield row

        with self._file.write_atomically() as temporary_path, open_csv(temporary_path) as file:
            if self._suffix in JSON_SUFFIXES:
                _write_json(file, count_rows(), is_array=self._suffix == ".json")
            else:
                write_predictions(file, count_rows())
        return row_count


def _write_json(file: TextIO, rows: Iterable[Prediction], is_array: bool) -> None:
    """Write one object per line, with the CSV's columns as keys."""
    start, separator, end = ("[\n", ",\n", "\n]\n") if is_array else ("", "\n", "\n")
    file.write(start)
    for index, row in enumerate(rows):
        file.write((separator if index else "") + json.dumps(row._asdict() | {"outcome": row.outcome}))
    file.write(end)


def _is_prediction_file(path: Path) -> bool:
    first_line = read_file_header(path).removeprefix(b"[\n").partition(b"\n")[0].rstrip()
    if first_line.startswith(b'{"id": '):
        return all(f'"{name}": '.encode() in first_line for name in Prediction._fields)
    return first_line.removesuffix(b",outcome") == ",".join(Prediction._fields).encode()
