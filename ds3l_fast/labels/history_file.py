"""`<table>.history.jsonl`: the append-only file of records beside a label table."""

import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ds3l_fast.core.logging import logger
from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.locks import lock_path

HISTORY_SUFFIX = ".history.jsonl"
LOCK_TIMEOUT_SECONDS = 60
# docs/reference/files.md defines the events.
Event = Literal["table", "review", "restore", "discard", "backup", "sample"]


class HistoryRecord(NamedTuple):
    event: Event
    labels: dict[str, str]  # by image id; an empty string means no label


def get_history_path(table: Path) -> Path:
    return Path(os.path.realpath(table)).with_suffix(HISTORY_SUFFIX)


def read_recorded_labels(table: Path) -> dict[str, str]:
    """Return the latest label of each image id in the history of `table`. An empty string means no label."""
    records = HistoryFile(table).read_new_records()
    return {image_id: label for event, labels in records if event != "sample" for image_id, label in labels.items()}


class HistoryFile:
    """Reads and appends the records of the history of `table`, which several processes may share."""

    def __init__(self, table: Path) -> None:
        self.path = get_history_path(table)
        self._content = bytearray()  # the part of the file that has been read or written
        self._unwritten = b""  # records that could not be appended yet

    def lock(self) -> AbstractContextManager[None]:
        """Return a lock under which no other ds3l process changes the table or its history."""
        if not self._is_writable():
            return nullcontext()
        return lock_path(
            self.path.with_name(f".{self.path.name}.lock"),
            busy_message=f"Timed out waiting for another process that writes to {self.path}.",
            error_prefix=f"Cannot lock {self.path}",
            hint="Move the label table to a writable directory.",
            timeout=LOCK_TIMEOUT_SECONDS,
        )

    def has_changed(self) -> bool:
        return self._get_size() != len(self._content)

    def read_new_records(self) -> list[HistoryRecord]:
        """Return the records that this object has neither read nor appended."""
        if not self.has_changed():
            return []
        try:
            content = self.path.read_bytes()
        except FileNotFoundError:
            content = b""
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from error
        previous_content, self._content = bytes(self._content), bytearray(content)
        if content.startswith(previous_content):
            return list(_parse_records(content[len(previous_content) :]))
        self._write_bytes(previous_content)  # the file was deleted, or replaced by an older copy
        return []

    def append_record(self, record: HistoryRecord) -> None:
        """Append `record` durably. Hold the lock and call `read_new_records` first."""
        fields = {"time": datetime.now(UTC).isoformat(timespec="seconds"), **record._asdict()}
        # backslashreplace turns the surrogates of a file name that is not UTF-8 into JSON escapes.
        self._write_bytes(json.dumps(fields, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")

    def _write_bytes(self, content: bytes) -> None:
        """A failure is only a warning, since the table has the labels. The next call retries."""
        self._unwritten += content
        if not self._is_writable():
            return
        separator = b"" if self._content[-1:] in (b"", b"\n") else b"\n"  # ends a line that a crash truncated
        try:
            with self.path.open("ab") as file:
                file.write(separator + self._unwritten)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            logger.warning(f"Cannot append to the label history {self.path}: {error.strerror}.")
            with suppress(OSError):  # skip any partial write
                self._content = bytearray(self.path.read_bytes())
        else:
            self._content += separator + self._unwritten
            self._unwritten = b""

    def _is_writable(self) -> bool:
        return os.access(self.path.parent, os.W_OK)

    def _get_size(self) -> int:
        try:
            return self.path.stat().st_size
        except OSError:
            return 0


def _parse_records(content: bytes) -> Iterator[HistoryRecord]:
    """Skip malformed lines, such as one that a crash truncated."""
    for line in content.splitlines():
        with suppress(ValueError):
            if _is_record(fields := json.loads(line)):
                yield HistoryRecord(fields["event"], fields["labels"])


def _is_record(fields: Any) -> bool:
    return (
        isinstance(fields, dict)
        and isinstance(fields.get("event"), str)
        and isinstance(fields.get("labels"), dict)
        and all(isinstance(label, str) for label in fields["labels"].values())
    )
