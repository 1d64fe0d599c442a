"""manifest.csv: the files that sorts have created in an output directory.

Each row has a checksum, so an edit is detected from the file alone: after a move, a kill, or on another machine.
"""

import csv
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.files import unescape_cell, write_atomically, write_rows

MANIFEST_FILENAME = "manifest.csv"
PLANNED_MANIFEST_FILENAME = ".manifest.planned"  # the manifest of an unfinished sort
PREEXISTING = "found"  # `ManifestEntry.made` of a file that no sort created, and that none removes


class ManifestEntry(NamedTuple):
    """A row of the manifest, without its checksum. The field names are its CSV headers."""

    id: str
    file: str  # relative to the output directory
    prediction: str
    unseen: str
    group: str
    original: str
    made: str  # "copy", "link" or PREEXISTING
    confidence: str
    digest: str  # of the original's content, in hexadecimal


COLUMNS = (*ManifestEntry._fields, "checksum")
LEGACY_COLUMNS = COLUMNS[: COLUMNS.index("confidence")]  # as 0.1.0 wrote them


def write_manifest(path: Path, entries: Sequence[ManifestEntry]) -> None:
    rows = ((*entry, _compute_checksum(entry, index, len(entries))) for index, entry in enumerate(entries))
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        write_rows(file, COLUMNS, rows)


def read_manifest_entries(directory: Path) -> list[ManifestEntry]:
    """Return the entries of the manifest in `directory`, followed by those of an unfinished sort."""
    entries = []
    for path in directory / MANIFEST_FILENAME, directory / PLANNED_MANIFEST_FILENAME:
        if is_manifest(path):
            header, *rows = _read_rows(path)
            records = (dict(zip(header, row, strict=False)) for row in rows)
            entries += [ManifestEntry(*(record.get(name, "") for name in ManifestEntry._fields)) for record in records]
    return entries


def is_manifest(path: Path) -> bool:
    """Return whether `path` has the columns of a manifest. It may have been edited."""
    return set(LEGACY_COLUMNS) <= set(_read_header(path))


def is_legacy_manifest(path: Path) -> bool:
    return _read_header(path) == LEGACY_COLUMNS


def check_manifest_replaceable(directory: Path) -> None:
    """Raise InputError if the manifest in `directory` was edited, or is another program's file."""
    path, hint = directory / MANIFEST_FILENAME, "Choose another --out, or add --overwrite."
    if not path.is_file() or not path.stat().st_size or is_legacy_manifest(path):
        return
    if not is_manifest(path):
        raise InputError(f"{path} exists and was not written by a sort. {hint}")
    header, *rows = _read_rows(path)
    is_intact = (row[-1:] == [_compute_checksum(row[:-1], index, len(rows))] for index, row in enumerate(rows))
    if tuple(header) != COLUMNS or not all(is_intact):
        raise InputError(f"{path} has been modified since a sort wrote it. {hint}")


def _compute_checksum(cells: Sequence[str], row_index: int, row_count: int) -> str:
    text = "\0".join([*cells, str(row_index), str(row_count)])
    return f"{zlib.crc32(text.encode(errors='surrogateescape')):08x}"


def _read_header(path: Path) -> tuple[str, ...]:
    return tuple(next(_read_rows(path), ()))


def _read_rows(path: Path) -> Iterator[list[str]]:
    """Yield the rows that can be read. A file that is missing or is not CSV has none."""
    try:
        if path.is_file():
            with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
                yield from (list(map(unescape_cell, row)) for row in csv.reader(file) if row)
    except (OSError, csv.Error):
        return
