"""Digests of file contents, cached by path so that an unchanged file is not read again."""

import os
from collections.abc import Sequence
from itertools import batched
from pathlib import Path

from ds3l_fast.core.cache import Cache
from ds3l_fast.standalone.files import DIGEST_BYTES, compute_digest, compute_file_digests

CACHE_LOOKUP_SIZE = 1024  # files per cache transaction


def get_file_digests(files: Sequence[Path]) -> list[bytes]:
    """Return the result of `compute_file_digests`. Only new and changed `files` are read."""
    cache, digests = Cache("file hashes", quiet=True), []
    for batch in batched(files, CACHE_LOOKUP_SIZE):
        keys, signatures = [os.fsencode(file) for file in batch], [get_stat_signature(file) for file in batch]
        values = [value or b"" for value in cache.get(keys)]
        changed = [
            index for index, value in enumerate(values) if not value or value[DIGEST_BYTES:] != signatures[index]
        ]
        for index, digest in zip(changed, compute_file_digests([batch[index] for index in changed]), strict=True):
            values[index] = digest and digest + signatures[index]
        cache.put({keys[index]: values[index] for index in changed if values[index]})
        digests += [value[:DIGEST_BYTES] for value in values]
    return digests


def get_cached_digests(files: Sequence[Path]) -> list[bytes]:
    """Return the digest that each of `files` had when it was last read, or b"". The files need not exist."""
    cache = Cache("file hashes", quiet=True)
    batches = batched(map(os.fsencode, files), CACHE_LOOKUP_SIZE)
    return [(value or b"")[:DIGEST_BYTES] for keys in batches for value in cache.get(list(keys))]


def get_stat_signature(file: Path) -> bytes:
    """Return a value that changes with the content of `file`, even if its mtime is restored. Empty if it is missing."""
    try:
        stat = file.stat()
    except OSError:
        return b""
    return compute_digest(f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}")
