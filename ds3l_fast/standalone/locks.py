"""Exclusive access to a directory or file through a lock file."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ds3l_fast.standalone.errors import InputError


@contextmanager
def lock_path(
    lock_file: Path, *, busy_message: str, error_prefix: str, hint: str, timeout: float = 0
) -> Iterator[None]:
    """Hold a lock on `lock_file` during the block, then delete the file. A killed process releases its lock.

    Raises:
        InputError: With `busy_message` if the lock is still held after `timeout` seconds, or with
            `error_prefix`, the cause and `hint` if `lock_file` cannot be created.
    """
    lock = FileLock(lock_file, timeout=timeout)
    try:
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        # Where flock() is unsupported, as on some network file systems, the lock outlives a killed process.
        raise InputError(f"{busy_message} If none is running, delete the stale lock {lock_file}.") from error
    except OSError as error:
        raise InputError(f"{error_prefix}: {error.strerror} for the lock {lock_file}. {hint}") from error
    try:
        yield
    finally:
        # Unlinking after the release could delete a file that another process has just locked, and let a third
        # process lock a new one. filelock rejects a file that was unlinked between its open() and flock() calls.
        with suppress(OSError):
            lock_file.unlink()
        lock.release()
