"""Atomic file writes, JSON, and CSV that is escaped against formula injection."""

import csv
import errno
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from ds3l_fast.standalone.errors import Ds3lError, InputError, summarize_error
from ds3l_fast.standalone.parallel import map_in_threads

DIGEST_BYTES = 16
FORMULA_PATTERN = re.compile(r"'*[=+\-@\t\r]")  # a cell that a spreadsheet would evaluate, or its escaped form
NUMBER_PATTERN = re.compile(r"[+-]?\d+(\.\d+)?")


def is_standard_stream(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except OSError:
        return False


def is_stream(path: Path) -> bool:
    """Return whether `path` is a pipe, a device, or standard output or error. These must not be replaced."""
    return (path.exists() and not path.is_file()) or is_standard_stream(path, 1) or is_standard_stream(path, 2)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path whose content replaces `path` if the block succeeds. Symbolic links are followed."""
    try:
        writer = _write_to_stream(path) if is_stream(path) else _write_and_rename(Path(os.path.realpath(path)))
        with writer as temporary_path:
            yield temporary_path
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise Ds3lError(f"No space left to write {path}. Free some space; existing files are intact.") from error
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextmanager
def _write_and_rename(path: Path) -> Iterator[Path]:
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        with suppress(OSError):  # keep the permissions of an existing file
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
    finally:
        if temporary_path.exists():
            temporary_path.unlink()


@contextmanager
def _write_to_stream(path: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as directory:
        yield (temporary_path := Path(directory) / "content")
        with temporary_path.open("rb") as content, path.open("ab") as stream:
            shutil.copyfileobj(content, stream)


def write_bytes(path: Path, content: bytes) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} as JSON: {summarize_error(error)}") from error
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return value


def write_rows(file: TextIO, header: Sequence[str], rows: Iterable[Sequence[Any]], line_end: str = "\r\n") -> None:
    """Write `header` and `rows` to `file` as CSV, with each string cell escaped by `escape_cell`."""
    writer = csv.writer(file, lineterminator=line_end)
    writer.writerow(header)
    for row in rows:
        writer.writerow(escape_cell(cell) if isinstance(cell, str) else cell for cell in row)


def compute_digest(content: Any) -> bytes:
    """Return a 16-byte hash of `content`, a string or a buffer."""
    data = content.encode(errors="surrogateescape") if isinstance(content, str) else content
    return hashlib.blake2b(data, digest_size=DIGEST_BYTES).digest()


def compute_file_digests(files: Sequence[Path]) -> list[bytes]:
    """Return the truncated SHA-256 of the content of each of `files`, or b"" for one that is not a readable file."""
    return list(map_in_threads(_compute_file_digest, files))


def _compute_file_digest(file: Path) -> bytes:
    with suppress(OSError):
        if file.is_file():
            with file.open("rb") as stream:
                return hashlib.file_digest(stream, "sha256").digest()[:DIGEST_BYTES]
    return b""


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with write_atomically(path) as temporary_path, open_csv(temporary_path) as file:
        write_rows(file, header, rows)


def open_csv(path: Path) -> TextIO:
    return path.open("w", encoding="utf-8", errors="backslashreplace", newline="")


def escape_cell(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if FORMULA_PATTERN.match(text) and not NUMBER_PATTERN.fullmatch(text) else text


def unescape_cell(cell: str) -> str:
    """Invert `escape_cell`."""
    return cell[1:] if cell.startswith("'") and FORMULA_PATTERN.match(cell) else cell
