"""Recognizes the files that a sort created, so that its output is not read as input."""

import filecmp
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from ds3l_fast.standalone.files import compute_file_digests
from ds3l_fast.standalone.manifest import PREEXISTING, read_manifest_entries

DIGEST_CACHE_SIZE = 2**17


class SortedFiles:
    """The files in the manifest of `directory`. The user may have moved them between class directories."""

    def __init__(self, directory: Path) -> None:
        entries = read_manifest_entries(directory)
        self.directory = directory
        self.class_directories = {entry.file.partition("/")[0] for entry in entries}
        self._originals: dict[str, list[tuple[Path, str]]] = defaultdict(list)  # paths and digests, by filename
        for entry in entries:
            if entry.made != PREEXISTING:
                self._originals[entry.file.rpartition("/")[2]].append((Path(entry.original), entry.digest))

    def __contains__(self, file: Path) -> bool:
        """Return whether `file` has both the filename and the content of a file that a sort created."""
        return _matches_original(file, self._originals[file.name]) if file.name in self._originals else False


def _matches_original(file: Path, originals: Iterable[tuple[Path, str]]) -> bool:
    for original, digest in originals:
        with suppress(OSError):  # the original may have moved. A copy with its size and mtime is not read.
            if (file.is_symlink() and file.readlink() == original) or filecmp.cmp(file, original):
                return True
        with suppress(OSError):
            status = file.stat()
            if digest and digest == _get_digest(file, (status.st_ino, status.st_size, status.st_ctime_ns)):
                return True
    return False


@lru_cache(DIGEST_CACHE_SIZE)
def _get_digest(file: Path, stat_signature: tuple[int, ...]) -> str:
    """`stat_signature` is part of the cache key."""
    return compute_file_digests([file])[0].hex()
