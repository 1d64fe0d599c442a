"""File and directory names that are valid and distinct on Linux, macOS and Windows."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import count
from pathlib import Path, PurePosixPath

UNSAFE_CHARACTERS = re.compile(r'[<>:"/\\|?*\x00-\x1f]|^[. ]|[. ]$')
WINDOWS_DEVICE_NAME = re.compile(r"(con|prn|aux|nul|com\d|lpt\d) *(\.|$)", re.IGNORECASE)
MAX_NAME_BYTES = 200


def sanitize_filename(name: str) -> str:
    """Return a form of `name` that all three systems accept, and that none of them hides."""
    stem, suffix = os.path.splitext(name)  # noqa: PTH122 (a class name is not a path)
    if len(os.fsencode(name)) > MAX_NAME_BYTES:
        suffix = suffix[:10]
        name = os.fsencode(stem)[: MAX_NAME_BYTES - len(os.fsencode(suffix))].decode(errors="ignore") + suffix
    name = UNSAFE_CHARACTERS.sub("_", name) or "_"
    return f"_{name}" if WINDOWS_DEVICE_NAME.match(name) else name


def fold_filename(name: str) -> str:
    """Return a key for `name` that is equal for names that some file system treats as the same."""
    return unicodedata.normalize("NFC", name).casefold()


class FilenameAllocator:
    """Allocates unused filenames in the subdirectories of `root`."""

    def __init__(self, root: Path) -> None:
        self._resolve_subdirectory = cache(lambda subdirectory: (root / subdirectory).resolve())
        self._used_names: dict[Path, set[str]] = {}  # by real directory, which several links can share
        self._counters: dict[tuple[PurePosixPath, str], Iterator[int]] = defaultdict(lambda: count(2))

    def allocate_path(self, subdirectory: PurePosixPath, requested_name: str) -> str:
        """Return `subdirectory`/`requested_name`, sanitized, and with -2, -3, ... in the stem if that name is used."""
        if (directory := self._resolve_subdirectory(subdirectory)) not in self._used_names:
            self._used_names[directory] = {fold_filename(path.name) for path in directory.glob("*")}
        candidate = base = PurePosixPath(sanitize_filename(requested_name))
        while fold_filename(candidate.name) in self._used_names[directory]:
            candidate = base.with_stem(f"{base.stem}-{next(self._counters[subdirectory, fold_filename(base.name)])}")
        self._used_names[directory].add(fold_filename(candidate.name))
        return str(subdirectory / candidate)
