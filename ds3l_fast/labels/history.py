"""Replays a label history, and classifies a table's differences from it as new labels or lost ones."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from ds3l_fast.labels.history_file import Event
from ds3l_fast.labels.label_values import resolve_label


class LostLabel(NamedTuple):
    """An empty string means no label, so a removal can be lost too."""

    expected: str  # in the history
    actual: str  # in the table


class TableDiff(NamedTuple):
    changes: dict[Path, str]  # labels that are new to the history, or that lose no information
    lost_labels: dict[Path, LostLabel]


class LabelHistory:
    """The state that results from a sequence of history records. Images are keyed by canonical path."""

    def __init__(self) -> None:
        self.labels: dict[Path, str] = {}  # the latest label of each image, ordered from oldest to newest
        self._previous_labels: dict[Path, set[str]] = defaultdict(set)
        self._record_indices: dict[Path, int] = {}  # of the record that set the latest label
        self._events: list[Event] = []  # by record index
        self._record_sizes: list[int] = []

    def has_event(self, event: Event) -> bool:
        return event in self._events

    def apply_record(self, event: Event, labels: Mapping[Path, str]) -> None:
        for image, label in labels.items():
            if image in self.labels:
                self._previous_labels[image].add(self.labels.pop(image))
            self.labels[image], self._record_indices[image] = label, len(self._events)
        self._events.append(event)
        self._record_sizes.append(len(labels))

    def compare_table(self, table_labels: Mapping[Path, str], base_labels: Mapping[Path, str]) -> TableDiff:
        """Classify the differences of `table_labels` from the history. `base_labels` apply where the table has none.

        A label is lost if the table drops it or reverts it to a previous value, and the image still exists.
        """
        diff = TableDiff({}, {})
        for image in self.labels | dict(table_labels):
            expected, actual = self.labels.get(image, ""), table_labels.get(image, "")
            if expected == actual:
                continue
            base_label = base_labels.get(image, "")
            if (expected or base_label) == (actual or base_label) or not self._is_dropped_or_reverted(image, actual):
                diff.changes[image] = actual
            elif image.exists():
                diff.lost_labels[image] = LostLabel(expected, actual)
        return diff

    def is_likely_accident(self, lost_images: Iterable[Path]) -> bool:
        """Return whether `lost_images` include an edit from the review page, a restored label, or most of a record."""
        counts = Counter(self._record_indices[image] for image in lost_images)
        return any(
            self._events[index] in ("review", "restore") or 2 * count > self._record_sizes[index]
            for index, count in counts.items()
        )

    def _is_dropped_or_reverted(self, image: Path, table_label: str) -> bool:
        if not table_label:
            return True
        if image not in self.labels or self._events[self._record_indices[image]] == "discard":
            return False
        recorded_labels = {self.labels[image], *self._previous_labels.get(image, ())}
        return resolve_label(table_label, recorded_labels) in recorded_labels - {""}  # a spreadsheet saves 007 as 7
