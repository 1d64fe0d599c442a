"""Edits the user's label table in place. Lines that need no change are preserved byte for byte."""

import math
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from ds3l_fast.core.outputs import check_suffix
from ds3l_fast.labels.path_matching import (
    PathIndex,
    PathResolver,
    check_labels_agree,
    get_relative_id,
    get_unique_match,
)
from ds3l_fast.labels.table_buffer import SectionFormat, TableBuffer
from ds3l_fast.labels.table_parser import ColumnIndices, LabelRow, find_columns, read_label_table, read_table_sections
from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.files import is_stream, write_atomically
from ds3l_fast.standalone.locks import lock_path

DEFAULT_HEADER = b"path,label\r\n"
DEFAULT_SECTION = SectionFormat(2, ",", ["path", "label"], ColumnIndices(path=0, label=1, flags=[], width=2))
UNWRITABLE_CHARACTERS = re.compile(r"[\x00-\x1f\ud800-\udfff]")  # control characters, and escaped non-UTF-8 bytes
WRITABLE_TABLE_HINT = "Pass a writable file with --labels."


@contextmanager
def lock_label_table(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on the table at `path`, which need not exist.

    Raises:
        InputError: `path` is not writable, or another review holds the lock.
    """
    if is_stream(path):
        raise InputError(f"{path} is not a regular file. {WRITABLE_TABLE_HINT}")
    if not path.exists():
        check_suffix(path, [".csv"])
    elif not os.access(path, os.W_OK):
        raise InputError(f"{path} is read-only. {WRITABLE_TABLE_HINT}")
    real_path = Path(os.path.realpath(path))
    with lock_path(
        real_path.with_name(f".{real_path.name}.lock"),
        busy_message=f"Another review is writing to {path}. Stop it, or pass another file with --labels.",
        error_prefix=f"Cannot write {path}",
        hint=WRITABLE_TABLE_HINT,
    ):
        yield


class LabelTableEditor:
    """Reads and writes one label table, which other programs may edit concurrently.

    Images are keyed by `PathResolver.get_canonical_path`. An empty label means that the image has none.
    """

    def __init__(
        self,
        path: Path,
        resolver: PathResolver,
        labeled_directory: Path | None = None,
        recorded_ids: Collection[str] = (),
    ) -> None:
        """`labeled_directory` contains the class directories that the table accompanies, if any.

        A row for one of `recorded_ids` is valid even if its file is missing.
        """
        self._get_recorded_index = cache(lambda: PathIndex(recorded_ids))
        self.path, self._resolver = path, resolver
        self._find_matches: Callable[[str], list[str]] = cache(resolver.make_matcher(path, labeled_directory))
        self._get_canonical_path = cache(lambda name: resolver.get_canonical_path(Path(os.path.normpath(name))))
        self.labels: dict[Path, str] = {}  # replaced on each change, and never mutated
        self._buffer: TableBuffer | None = None  # built on the first edit; `_lines_by_image` indexes its lines
        self._content: bytes | None = None  # the bytes that `labels` was parsed from; None if there was no file
        self._lines_by_image: dict[Path, list[int]] = {}
        self._appended_images: set[Path] = set()
        self._has_created_file = False
        self.reload()

    def reload(self) -> None:
        """Parse the table again if its content has changed."""
        if (content := self._read_bytes()) != self._content:
            self.labels, self._lines_by_image = ({}, {}) if content is None else self._parse_table(self.path)
            self._content, self._buffer = content, None

    def write_labels(self, changes: Mapping[Path, str]) -> None:
        """Write `changes` atomically: all are on disk on return, and none if this raises. Call `reload` first."""
        changes = {image: label for image, label in changes.items() if self.labels.get(image, "") != label}
        if not changes:
            return
        buffer, lines_by_image = self._edit_buffer(changes)
        content, labels = buffer.to_bytes(), self.labels | changes
        for image in [image for image, label in changes.items() if not label]:
            del labels[image]
        with write_atomically(self.path) as temporary_path:
            is_verified = self._verify_excerpt(temporary_path, buffer, labels, lines_by_image, changes)
            temporary_path.write_bytes(content)
            if not is_verified:
                self._verify_table(temporary_path, labels)
            if self._read_bytes() != self._content:
                raise InputError(f"Another program has just saved {self.path.name}. Enter the label again.")
        self._appended_images |= {image for image in changes if image not in self._lines_by_image}
        self._has_created_file |= self._content is None
        self.labels, self._lines_by_image, self._content, self._buffer = labels, lines_by_image, content, buffer
        if self._has_created_file and content == DEFAULT_HEADER:  # every edit was undone
            Path(os.path.realpath(self.path)).unlink()
            self._content = self._buffer = None

    def read_resolvable_labels(self, table: Path) -> dict[Path, str]:
        """Return the labels of another `table` in the same directory, except those that match no single image."""
        rows = read_label_table(table, self._matches_image, self._resolver.known_classes)
        matches = ((self._find_matches(row.path), row.label) for row in rows if row.label)
        return {self._get_canonical_path(names[0]): label for names, label in matches if len(names) == 1}

    def _verify_excerpt(
        self,
        scratch_path: Path,
        buffer: TableBuffer,
        labels: dict[Path, str],
        lines_by_image: dict[Path, list[int]],
        changes: Mapping[Path, str],
    ) -> bool:
        """Return whether the rows of `changes`, and of one image per class, are read back as `labels`.

        Parsing only this excerpt keeps an edit fast in a large table. False is inconclusive.
        """
        images = {*changes, *{label: image for image, label in labels.items()}.values()}
        excerpt = buffer.build_excerpt(line for image in images for line in lines_by_image.get(image, ()))
        if excerpt is not None:
            scratch_path.write_bytes(excerpt)
            with suppress(InputError):
                return self._parse_table(scratch_path)[0] == {
                    image: labels[image] for image in images if image in labels
                }
        return False

    def _verify_table(self, table: Path, expected_labels: dict[Path, str]) -> None:
        try:
            labels, _ = self._parse_table(table)
        except InputError as error:
            raise InputError(str(error).replace(str(table), self.path.name)) from error
        if labels != expected_labels:
            raise InputError(f"That label would not be read back from {self.path.name} unchanged. Use another name.")

    def _read_bytes(self) -> bytes | None:
        try:
            return self.path.read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from error

    def _matches_image(self, cell: str) -> bool:
        return bool(self._find_row_matches(cell))

    def _find_row_matches(self, cell: str) -> list[str]:
        if matches := self._find_matches(cell):
            return matches
        image_ids = self._get_recorded_index().find_matches(cell.replace("\\", "/"))
        return [str(self._resolver.root / image_id) for image_id in image_ids]

    def _parse_table(self, table: Path) -> tuple[dict[Path, str], dict[Path, list[int]]]:
        """Return each image's label, and the line numbers at which its rows start."""
        labeled_rows: dict[Path, LabelRow] = {}
        lines_by_image: dict[Path, list[int]] = {}
        for row in read_label_table(table, self._matches_image, self._resolver.known_classes):
            matches = self._find_row_matches(row.path)
            if row.label and get_unique_match(table, row, matches) is None:
                raise InputError(f"{table}, line {row.line}: no image matches {row.path!r}. Fix or remove the line.")
            if len(matches) == 1:
                image = self._get_canonical_path(matches[0])
                lines_by_image.setdefault(image, []).append(row.line)
                if row.label:
                    check_labels_agree(table, labeled_rows.setdefault(image, row), row)
        return {image: row.label for image, row in labeled_rows.items()}, lines_by_image

    def _edit_buffer(self, changes: Mapping[Path, str]) -> tuple[TableBuffer, dict[Path, list[int]]]:
        """Return copies of the buffer and of `_lines_by_image` to which `changes` are applied."""
        self._buffer = self._buffer or self._build_buffer()
        buffer, lines_by_image = self._buffer.copy(), self._lines_by_image.copy()
        for image, label in changes.items():
            if image not in lines_by_image:
                lines_by_image[image] = [buffer.append_row(self._format_path(image), label)]
                continue
            is_removable = image in self._appended_images
            if lines := [line for line in lines_by_image.pop(image) if buffer.replace_label(line, label, is_removable)]:
                lines_by_image[image] = lines
        return buffer, lines_by_image

    def _build_buffer(self) -> TableBuffer:
        if self._content is not None:
            sections = [
                SectionFormat(
                    rows[0].line if rows else math.inf,
                    delimiter,
                    header,
                    find_columns(self.path, header, rows, self._matches_image),
                )
                for delimiter, header, rows in read_table_sections(self.path, self._matches_image)
                if header or rows
            ]
            if sections:
                return TableBuffer(self._content, sections)
        return TableBuffer(DEFAULT_HEADER, [DEFAULT_SECTION])

    def _format_path(self, image: Path) -> str:
        """Return the id of `image`, or its absolute path if the parser would match the id to another file."""
        for name in get_relative_id(image, self._resolver.root.resolve()), image.as_posix():
            if not UNWRITABLE_CHARACTERS.search(name) and list(
                map(self._get_canonical_path, self._find_matches(name))
            ) == [image]:
                return name
        raise InputError(
            f"{image.name!r} is missing, or has a name that a CSV cannot hold. Restore or rename the file."
        )
