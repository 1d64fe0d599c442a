"""A size-bounded cache of checksummed values in one SQLite file.

The cache only saves time: the caller recomputes a value that is missing, corrupt or cannot be stored.
"""

import hashlib
import io
import math
import os
import re
import sqlite3
import time
import tokenize
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ds3l_fast.core.logging import logger
from ds3l_fast.standalone.errors import InputError

CACHE_FILE_NAME = "ds3l-cache.sqlite"
DEFAULT_LIMIT_GIGABYTES = 5
BUSY_TIMEOUT_SECONDS = 10  # another process locks the file for one batch of values at a time
ROW_OVERHEAD_BYTES = 64  # the key, the checksum and the index entry
SCHEMA = "CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, hour_used INTEGER, checksum INTEGER, value BLOB)"
# Any other SQLite error means that the file is corrupt.
UNAVAILABLE_ERRORS = re.compile("SQLITE_(BUSY|LOCKED|READONLY|FULL|IOERR|CANTOPEN|PERM|NOMEM|NOLFS|PROTOCOL|TOOBIG)")
# The cache files whose lock has timed out. This process does not wait for them until a write succeeds again.
_locked_paths: set[Path] = set()


def get_cache_directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ds3l"
    return Path(os.environ.get("DS3L_CACHE") or default).expanduser()


def get_cache_limit() -> int:
    """Return the maximum size of the cache in bytes."""
    text = os.environ.get("DS3L_CACHE_GB") or str(DEFAULT_LIMIT_GIGABYTES)
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return int(float(text) * 1e9)
    raise InputError(f"DS3L_CACHE_GB must be a non-negative number of gigabytes, got {text!r}.")


class Cache:
    """A key-value store within the cache file.

    Args:
        namespace: Names everything that the values depend on, such as the digest of the code that computes them.
        quiet: Do not warn if the cache is unavailable or corrupt.
    """

    def __init__(self, namespace: str, quiet: bool = False) -> None:
        self._namespace_digest = hashlib.blake2b(namespace.encode(), digest_size=16).digest()
        self._log_error = logger.debug if quiet else logger.warning
        self._path = get_cache_directory() / CACHE_FILE_NAME
        self.available = True

    def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        """Return the value of each key, or None where it is missing or corrupt."""
        values: list[bytes | None] = [None] * len(keys)
        if not keys:
            return values
        hour, hour_updates = _get_current_hour(), []
        with self._recover_from_errors(), self._open_transaction("BEGIN") as database:
            for index, key in enumerate(map(self._hash_key, keys)):
                query = "SELECT hour_used, checksum, value FROM entries WHERE key = ?"
                hour_used, checksum, value = database.execute(query, (key,)).fetchone() or (None, None, None)
                if isinstance(value, bytes) and checksum == _compute_checksum(key, value):
                    values[index] = value
                    if hour_used != hour:
                        hour_updates.append((hour, key))
        if hour_updates:
            with self._recover_from_errors(), self._open_transaction() as database:
                database.executemany("UPDATE entries SET hour_used = ? WHERE key = ?", hour_updates)
        return values

    def touch(self, keys: Sequence[bytes]) -> bool:
        """Mark `keys` as recently used without reading their values. Return whether all are present."""
        matches, hour = [], _get_current_hour()
        with self._recover_from_errors(), self._open_transaction() as database:
            for key in map(self._hash_key, keys):
                database.execute("UPDATE entries SET hour_used = ?1 WHERE key = ?2 AND hour_used != ?1", (hour, key))
                matches += database.execute("SELECT 1 FROM entries WHERE key = ?", (key,)).fetchall()
        return len(matches) == len(keys)

    def put(self, values: Mapping[bytes, bytes]) -> None:
        if not (values and self.available):
            return
        entries = ((self._hash_key(key), value) for key, value in values.items())
        rows = [(key, _get_current_hour(), _compute_checksum(key, value), value) for key, value in entries]
        with self._recover_from_errors(), self._open_transaction() as database:
            database.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?)", rows)

    def evict_entries(self) -> None:
        """Delete the least recently used entries of any namespace until the file is within its size limit."""
        limit = get_cache_limit()
        with self._recover_from_errors():
            while self._path.exists() and (excess_bytes := self._path.stat().st_size - limit) > 0:
                with self._open_transaction() as database:
                    rows = database.execute("SELECT rowid, length(value) FROM entries ORDER BY hour_used, rowid")
                    evicted_ids = []
                    for row_id, size in rows.fetchall():
                        if excess_bytes > 0:
                            evicted_ids.append((row_id,))
                            excess_bytes -= (size or 0) + ROW_OVERHEAD_BYTES
                    database.executemany("DELETE FROM entries WHERE rowid = ?", evicted_ids)
                if not evicted_ids:
                    return

    def _hash_key(self, key: bytes) -> bytes:
        return hashlib.blake2b(self._namespace_digest + key, digest_size=16).digest()

    @contextmanager
    def _open_transaction(self, begin_statement: str = "BEGIN IMMEDIATE") -> Iterator[sqlite3.Connection]:
        """Each transaction has its own connection, so another process may delete the file at any time."""
        self._path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with suppress(FileExistsError):
            self._path.touch(mode=0o600, exist_ok=False)
        timeout = 0 if self._path in _locked_paths else BUSY_TIMEOUT_SECONDS
        with closing(sqlite3.connect(self._path, timeout=timeout, isolation_level=None)) as database:
            database.execute("PRAGMA synchronous = OFF")  # the checksums detect corruption after a power failure
            if not self._path.stat().st_size:
                database.execute("PRAGMA auto_vacuum = FULL")  # the file shrinks when entries are deleted
            database.execute(SCHEMA)
            database.execute(begin_statement)
            yield database
            database.execute("COMMIT")
        if begin_statement != "BEGIN":  # a read can succeed while another process holds the write lock
            _locked_paths.discard(self._path)

    @contextmanager
    def _recover_from_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, UnicodeDecodeError) as error:
            error_name = getattr(error, "sqlite_errorname", "")
            if error_name.startswith("SQLITE_BUSY"):
                _locked_paths.add(self._path)
                self._log_error(
                    "The cache is locked by another process, or by a stale lock on a network file system, so its "
                    "values are recomputed. End that process, run `ds3l cache --clear`, or set DS3L_CACHE."
                )
            elif isinstance(error, OSError) or UNAVAILABLE_ERRORS.match(error_name):
                self.available = False
                self._log_error("The cache cannot be used. Set DS3L_CACHE to a writable directory with free space.")
            else:
                self._log_error("The cache was corrupt and has been cleared. Its values are recomputed.")
                with suppress(OSError):
                    self._path.unlink()


def _get_current_hour() -> int:
    return int(time.time() // 3600)


def _compute_checksum(key: bytes, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(key))


def trim_cache() -> None:
    Cache("", quiet=True).evict_entries()


@cache
def compute_code_digest(*module_names: str) -> str:
    """Return a digest for cache keys of this package's modules, such as "ds3l_fast.core.cache", without importing them.

    Comments, docstrings and blank lines do not affect it.
    """
    paths = (Path(__file__).parents[2].joinpath(*name.split(".")).with_suffix(".py") for name in module_names)
    return hashlib.sha256(repr([extract_code_tokens(path.read_text("utf-8")) for path in paths]).encode()).hexdigest()


def extract_code_tokens(source: str) -> list[str]:
    """Return the tokens of the Python code `source`, without comments, docstrings and blank lines."""
    tokens: list[str] = []
    statement: list[tokenize.TokenInfo] = []
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type in (tokenize.INDENT, tokenize.DEDENT):
            tokens.append(tokenize.tok_name[token.type])
        elif token.type == tokenize.NEWLINE:
            if any(part.type != tokenize.STRING for part in statement):
                tokens += [*(part.string for part in statement), "\n"]
            statement = []
        elif token.type not in (tokenize.COMMENT, tokenize.NL):
            statement.append(token)
    return tokens


class CacheInfo(NamedTuple):
    """The location and size of the cache.

    Attributes:
        directory: The cache directory.
        size: The current size in bytes.
        limit: The maximum size in bytes.
    """

    directory: Path
    size: int
    limit: int


def cache_info() -> CacheInfo:
    """Return the cache's directory, size and size limit. Datasets downloaded to that directory are not counted."""
    return CacheInfo(get_cache_directory(), sum(path.stat().st_size for path in _list_cache_files()), get_cache_limit())


def clear_cache() -> int:
    """Delete the cache, and return the number of bytes freed. Other files in its directory are not touched."""
    freed_bytes = 0
    for path in _list_cache_files():
        freed_bytes += path.stat().st_size
        path.unlink()
    return freed_bytes


def _list_cache_files() -> list[Path]:
    paths = (get_cache_directory() / name for name in (CACHE_FILE_NAME, f"{CACHE_FILE_NAME}-journal"))
    return [path for path in paths if path.is_file()]
