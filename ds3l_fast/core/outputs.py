"""Overwrite protection for the output files that a user names.

Without `overwrite`, a file is replaced only if it is empty, or if the same command wrote it and it has not been
modified since. The cache records what was written. A command constructs an `OutputFile` before it starts work, and
writes through it afterwards.
"""

import hashlib
import os
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from ds3l_fast.core.cache import Cache
from ds3l_fast.core.logging import logger
from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.filenames import FilenameAllocator
from ds3l_fast.standalone.files import is_stream, write_atomically

FormatCheck = Callable[[Path], bool]  # whether a file has the format that the command writes
HEADER_BYTES = 4096
# The suffixes from which other programs infer a format. Any other, such as .txt, promises none.
FORMAT_SUFFIXES = {
    *(".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".yaml", ".yml", ".xml", ".html", ".htm", ".md", ".tex"),
    *(".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".docx", ".parquet", ".feather", ".arrow", ".sqlite", ".db"),
    *(".npy", ".npz", ".pkl", ".h5", ".pt", ".gz", ".bz2", ".xz", ".zst", ".zip"),
    *(".png", ".jpg", ".jpeg", ".svg", ".pdf", ".eps", ".tif", ".tiff", ".webp"),
}


def check_suffix(path: str | Path, supported_suffixes: Collection[str]) -> None:
    """Raise InputError if the suffix of `path` names a format other than `supported_suffixes`."""
    if (suffix := Path(path).suffix.lower()) in FORMAT_SUFFIXES and suffix not in supported_suffixes:
        raise InputError(
            f"Cannot write {path} as {suffix[1:]}. Use a name that ends in {', '.join(supported_suffixes)}."
        )


def read_file_header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEADER_BYTES)


class OutputFile:
    """An output path that is validated on construction, and again before it is replaced.

    Args:
        path: The file to write.
        description: Names the content in error messages, such as "predictions".
        has_expected_format: Recognizes an existing file as this command's output.
        overwrite: Replace any existing file.
        is_editable: Users correct such files. One of which the cache has no record is backed up before it is replaced.

    Raises:
        InputError: `path` is a directory, or holds a file that must not be replaced.
    """

    def __init__(
        self,
        path: str | Path,
        description: str,
        has_expected_format: FormatCheck,
        overwrite: bool = False,
        *,
        is_editable: bool = False,
    ) -> None:
        self.path, self._description, self._has_expected_format, self._overwrite = (
            Path(path),
            description,
            has_expected_format,
            overwrite,
        )
        self._is_editable = is_editable
        self._digest_cache = Cache("digests of outputs", quiet=True)
        if str(path).endswith(("/", os.sep)) or self.path.is_dir():
            raise InputError(f"{path} names a directory. Specify a file for {description}.")
        if parent_file := next((parent for parent in self.path.parents if parent.is_file()), None):
            raise InputError(f"Cannot write {path}: {parent_file} is a file, not a directory.")
        self._check_replaceable()

    @contextmanager
    def write_atomically(self) -> Iterator[Path]:
        """Yield a temporary path whose content replaces the output file if the block succeeds."""
        with write_atomically(self.path) as temporary_path:
            yield temporary_path
            is_unverified = self._check_replaceable()  # the file may have been created or modified during the block
            digest = _compute_file_digest(temporary_path)
            if is_unverified and self._is_editable and digest != _compute_file_digest(self.path):
                self._back_up()
            # Recorded before the rename, so that a kill cannot leave a file that looks modified.
            self._digest_cache.put(dict.fromkeys([digest, *self._get_location_keys()], digest))

    def write_bytes(self, content: bytes) -> None:
        with self.write_atomically() as temporary_path:
            temporary_path.write_bytes(content)

    def write_text(self, text: str) -> None:
        self.write_bytes(text.encode(errors="backslashreplace"))

    def _check_replaceable(self) -> bool:
        """Raise InputError if the file must not be replaced. Return whether it may hold edits that are unrecorded."""
        if self._overwrite or not self.path.is_file() or is_stream(self.path) or not self.path.stat().st_size:
            return False
        hint = "Choose another name, or add --overwrite."
        try:
            if not self._has_expected_format(self.path):
                raise InputError(f"{self.path} exists and does not hold {self._description} from ds3l. {hint}")
            digest = _compute_file_digest(self.path)
            recorded_digests = set(self._digest_cache.get([digest, *self._get_location_keys()])) - {None}
        except OSError as error:
            raise InputError(f"{self.path} exists and cannot be read ({error.strerror}). {hint}") from error
        if recorded_digests and digest not in recorded_digests:
            raise InputError(f"{self.path} has been modified since ds3l wrote it. {hint}")
        return not recorded_digests

    def _get_location_keys(self) -> list[bytes]:
        """The second key has the directory's inode, which a rename preserves."""
        path = Path(os.path.realpath(self.path))
        return [os.fsencode(path), os.fsencode(f"{path.parent.stat().st_ino} {path.name}")]

    def _back_up(self) -> None:
        name = FilenameAllocator(self.path.parent).allocate_path(
            PurePosixPath(), f"{self.path.stem}.previous{self.path.suffix}"
        )
        shutil.copy2(self.path, self.path.with_name(name))
        logger.warning(f"The cache has no record of {self.path}, which may have been edited. It is kept as {name}.")


def _compute_file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
