"""A label table whose every change is recorded in its history, so that lost labels can be detected and restored."""

import os
from collections import Counter
from collections.abc import Mapping
from functools import cache
from itertools import islice
from pathlib import Path

from ds3l_fast.core.formatting import format_count
from ds3l_fast.core.logging import logger
from ds3l_fast.labels.history import LabelHistory, LostLabel
from ds3l_fast.labels.history_file import Event, HistoryFile, HistoryRecord
from ds3l_fast.labels.path_matching import PathResolver, get_relative_id
from ds3l_fast.labels.table_editor import LabelTableEditor
from ds3l_fast.standalone.errors import InputError


def get_backup_path(table: Path) -> Path:
    """Return the path at which release 0.1.0 kept a copy of `table`."""
    return table.with_name(f"{table.stem}.earlier{table.suffix}")


class TrackedTable:
    """Keeps the table of `editor` and its history consistent. Not thread-safe.

    Args:
        editor: Reads and writes the table.
        resolver: Resolves the image ids in the history, which are relative to its root.
        base_labels: Labels by canonical path that apply where the table has none.

    Attributes:
        lost_labels: The labels that the table has dropped or reverted, until they are restored, discarded or set again.
            The dict is replaced when they are resolved or another program changes the table, and is never mutated.
        version: Increases whenever the labels or `lost_labels` may have changed.
    """

    def __init__(self, editor: LabelTableEditor, resolver: PathResolver, base_labels: Mapping[Path, str]) -> None:
        self.editor, self.base_labels = editor, base_labels
        self.history, self._file = LabelHistory(), HistoryFile(editor.path)
        self.lost_labels: dict[Path, LostLabel] = {}
        self.version = 0
        self._root = root = resolver.root.resolve()
        self._get_image_path = cache(lambda name: resolver.get_canonical_path(Path(os.path.normpath(root / name))))
        self._compared_labels: dict[Path, str] | None = None  # the `editor.labels` that `lost_labels` describes
        with self._file.lock():
            self._read_history()
            self._import_backup()
            self._synchronize_history()

    def reload(self) -> None:
        """Record the edits that other programs have made to the table, and update `lost_labels`."""
        self.editor.reload()
        if self.editor.labels is not self._compared_labels or self._file.has_changed():
            with self._file.lock():
                self._synchronize_history()

    def compare_history(self) -> None:
        """Update `lost_labels` although the table is unchanged, after the history or the existing files changed."""
        lost_labels, self._compared_labels = self.lost_labels, None
        self.reload()
        if self.lost_labels == lost_labels:
            self.lost_labels = lost_labels

    def write_labels(self, changes: Mapping[Path, str], event: Event = "review") -> None:
        """Write `changes` to the table and the history. An empty string removes a label."""
        with self._file.lock():
            self._synchronize_history()
            self._write_changes(changes, event)

    def copy_base_labels(self) -> None:
        """Write `base_labels` for the images that the table lacks. This does not discard their lost labels."""
        with self._file.lock():
            self._synchronize_history()
            labels = self.editor.labels
            self.editor.write_labels({image: label for image, label in self.base_labels.items() if image not in labels})
            self._synchronize_history()

    def restore_lost_labels(self) -> None:
        with self._file.lock():
            self._synchronize_history()
            self._write_changes({image: lost.expected for image, lost in self.lost_labels.items()}, "restore")

    def replace_lost_labels(self, labels: Mapping[Path, str]) -> None:
        """Make `labels` the values that `restore_lost_labels` writes for their images. The table is not changed."""
        if labels:
            with self._file.lock():
                self._synchronize_history()
                self._record_labels("review", labels)
            self.compare_history()

    def discard_lost_labels(self) -> None:
        """Accept the table's values for `lost_labels`. Any that were lost since the last reload stay lost."""
        changes = {image: lost.actual for image, lost in self.lost_labels.items()}
        with self._file.lock():
            self._synchronize_history()
            self._write_changes(
                {image: lost.actual for image, lost in self.lost_labels.items() if changes.get(image) == lost.actual},
                "discard",
            )

    def summarize_lost_labels(self) -> str:
        counts = Counter("reverted" if lost.actual else "dropped" for lost in self.lost_labels.values())
        details = ", ".join(f"{count:,} {kind}" for kind, count in sorted(counts.items()))
        summary = f"has lost {format_count(counts.total(), 'label')} ({details})"
        return f"{self.editor.path.name} {'' if self.editor.path.exists() else 'is missing, and '}{summary}"

    def list_lost_labels(self, max_count: int) -> list[str]:
        """Return one line for each of the `max_count` most recent `lost_labels`, and one that counts the others."""
        lines = [
            f"{get_relative_id(image, self._root)}: {expected or '(no label)'} -> {actual or '(no label)'}"
            for image, (expected, actual) in islice(reversed(self.lost_labels.items()), max_count)
        ]
        remaining_count = len(self.lost_labels) - len(lines)
        return [*lines, f"and {remaining_count:,} more"] if remaining_count else lines

    def _synchronize_history(self) -> None:
        """The caller holds the lock: without it, another process's edit could be in the history but not the table."""
        self.editor.reload()
        if self._read_history() or self.editor.labels is not self._compared_labels:
            diff = self.history.compare_table(self.editor.labels, self.base_labels)
            self._record_labels("table", diff.changes)
            self.lost_labels, self._compared_labels = diff.lost_labels, self.editor.labels
            self.version += 1

    def _write_changes(self, changes: Mapping[Path, str], event: Event) -> None:
        self.editor.write_labels(changes)
        latest_labels = self.history.labels
        self._record_labels(
            event,
            {
                image: label
                for image, label in changes.items()
                if image in self.lost_labels or latest_labels.get(image, "") != label
            },
        )
        if any(image in self.lost_labels for image in changes):
            self.lost_labels = {image: lost for image, lost in self.lost_labels.items() if image not in changes}
        self._compared_labels = self.editor.labels
        self.version += 1

    def _read_history(self) -> bool:
        """Apply the records that other processes have appended, and return whether there were any."""
        records = [record for record in self._file.read_new_records() if record.event != "sample"]
        for event, labels in records:
            self.history.apply_record(event, {self._get_image_path(name): label for name, label in labels.items()})
        return bool(records)

    def _record_labels(self, event: Event, labels: Mapping[Path, str]) -> None:
        if labels:
            labels_by_id = {get_relative_id(image, self._root): label for image, label in labels.items()}
            self._file.append_record(HistoryRecord(event, labels_by_id))
            self.history.apply_record(event, labels)

    def _import_backup(self) -> None:
        """Record the labels of the backup for the images that the history lacks. The backup is not modified."""
        backup = get_backup_path(self.editor.path)
        if self.history.has_event("backup") or not backup.is_file():
            return
        try:
            labels = self.editor.read_resolvable_labels(backup)
        except InputError as error:
            logger.warning(f"The labels of {backup.name} are not in the label history: {error}")
            return
        self._record_labels("backup", {image: labels[image] for image in labels if image not in self.history.labels})
