"""The image lists and counts that the page shows, derived from the labels, the annotations and one fit."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np

from ds3l_fast.analysis.precision import compute_expected_threshold
from ds3l_fast.labels.annotations import ReviewAnnotations
from ds3l_fast.labels.store import RowLabels, list_classes
from ds3l_fast.review_app.audit_sample import PoolAudit
from ds3l_fast.review_app.snapshot import FitSnapshot, RowList, View
from ds3l_fast.standalone.errors import InputError

PAGE_SIZE = 100  # images per response
MAX_OPEN_LISTS = 32  # the least recently used list is evicted
CLUSTER_PREVIEW_COUNT = 3
DEFAULT_PREFERENCES = {"sort_mode": "all", "min_precision": 0.95}
JsonObject = dict[str, Any]


@dataclass(frozen=True)
class ReviewContent:
    """What the page shows at one moment. `labels` may be newer than `snapshot`."""

    ids: list[str]
    row_by_id: Mapping[str, int]
    labels: RowLabels
    annotations: ReviewAnnotations
    snapshot: FitSnapshot

    @cached_property
    def audit(self) -> PoolAudit:
        return PoolAudit(self.annotations, self.ids, self.row_by_id, self.snapshot)

    @cached_property
    def label_issues(self) -> dict[int, str]:
        """The suggested class of each suspect label that is neither confirmed nor changed since the fit, by row."""
        snapshot, confirmed_labels = self.snapshot, self.annotations["confirmed_labels"]
        return {
            row: suggested_class
            for row, suggested_class in snapshot.label_issues.items()
            if self.labels.get(row) == snapshot.classes[snapshot.labels[row]] != confirmed_labels.get(self.ids[row])
        }

    @property
    def preferences(self) -> JsonObject:
        return DEFAULT_PREFERENCES | dict(self.annotations["preferences"])

    def check_row(self, row: int) -> None:
        if not 0 <= row < len(self.ids):
            raise InputError(f"row must be between 0 and {len(self.ids) - 1}, got {row}.")

    def list_deferred_rows(self, min_precision: float, uses_audit: bool) -> np.ndarray:
        """Return the rows that a sort to `min_precision` puts in `_review/`."""
        snapshot = self.snapshot
        if uses_audit:
            threshold = self.audit.certify_threshold(min_precision)
        else:
            threshold = compute_expected_threshold(snapshot.confidence[snapshot.in_pool], min_precision)
        rows = snapshot.list_deferred_rows(threshold)
        return rows[~np.isin(rows, list(self.audit.labels))]  # these are sorted by their audit labels

    def list_rows(self, view: View) -> RowList:
        match view.kind:
            case "labeled":
                return RowList(np.array(list(self.labels), int)[::-1], [])
            case "label_issues":
                return RowList(np.array(list(self.label_issues), int), [])
            case "audit":
                return RowList(np.array(list(self.audit.guesses), int), [])
            case "deferred":
                return RowList(self._list_preferred_deferred_rows(), [])
            case "similar":
                return self.snapshot.list_similar_rows(self._parse_rows(view.name))
        return self.snapshot.list_rows(view)

    def build_tile(self, row: int, view: View) -> JsonObject:
        snapshot, suggested_class = self.snapshot, self.label_issues.get(row) if view.kind == "label_issues" else None
        return {
            "row": row,
            "id": self.ids[row],
            "label": (self.audit.labels if view.kind == "audit" else self.labels).get(row, ""),
            "prediction": suggested_class or snapshot.get_outcome(row),
            "confidence": round(float(snapshot.confidence[row]), 2),
            "cluster": int(snapshot.clusters.cluster_ids[row]) + 1 if snapshot.is_rejected[row] else None,
            "has_label_issue": bool(suggested_class),
            "excluded_classes": self.annotations["excluded_classes"].get(self.ids[row], []),
            "is_in_audit": row in self.audit.guesses,
        }

    def compute_counts(self) -> JsonObject:
        snapshot, label_counts, shortcuts = self.snapshot, Counter(self.labels.values()), self.annotations["shortcuts"]
        accepted_counts = dict(zip(snapshot.classes, snapshot.accepted_counts.tolist(), strict=True))
        clusters = zip(snapshot.clusters.sizes.tolist(), snapshot.clusters.typical_rows, strict=True)
        return {
            "pool": int(snapshot.in_pool.sum()),
            "rejected": int(snapshot.is_rejected.sum()),
            "labeled": len(self.labels),
            "label_issues": len(self.label_issues),
            "deferred": len(self._list_preferred_deferred_rows()),
            "min_precision": self.preferences["min_precision"],
            "pool_accuracy": snapshot.pool_accuracy._asdict(),
            "audit": self.audit.compute_score(),
            "classes": [
                {
                    "name": name,
                    "shortcut": shortcuts.get(name),
                    "image_count": accepted_counts.get(name, 0),
                    "label_count": label_counts[name],
                }
                for name in sorted(list_classes(self.labels), key=lambda name: shortcuts.get(name, np.inf))
            ],
            "clusters": [
                {"image_count": size, "preview_rows": rows[:CLUSTER_PREVIEW_COUNT].tolist()} for size, rows in clusters
            ],
        }

    def _list_preferred_deferred_rows(self) -> np.ndarray:
        """Use the audited threshold if the last sort did and the sample still certifies one, else the expected one."""
        min_precision = self.preferences["min_precision"]
        if self.preferences["sort_mode"] == "audit":
            with suppress(InputError):
                return self.list_deferred_rows(min_precision, uses_audit=True)
        return self.list_deferred_rows(min_precision, uses_audit=False)

    def _parse_rows(self, text: str) -> list[int]:
        if not all(part.isdecimal() for part in text.split(",")):
            raise InputError(f"name must be comma-separated row indices, got {text!r}.")
        for row in (rows := [int(part) for part in text.split(",")]):
            self.check_row(row)
        return rows


class OpenLists:
    """The lists that tabs are showing. Their order is frozen, so that a fit moves no image. Thread-safe."""

    def __init__(self) -> None:
        self._lists: OrderedDict[int, tuple[View, RowList]] = OrderedDict()
        self._list_ids, self._lock = count(1), threading.Lock()

    def add_list(self, view: View, row_list: RowList) -> int:
        """Return the id of the new list."""
        with self._lock:
            self._lists[list_id := next(self._list_ids)] = view, row_list
            if len(self._lists) > MAX_OPEN_LISTS:
                self._lists.popitem(last=False)
            return list_id

    def remove_lists(self) -> None:
        with self._lock:
            self._lists.clear()

    def find_list(self, list_id: int) -> tuple[View, RowList] | None:
        with self._lock:
            if list_id in self._lists:
                self._lists.move_to_end(list_id)
            return self._lists.get(list_id)

    def build_page(self, list_id: int, page_index: int, content: ReviewContent) -> JsonObject:
        """Return one page of an open list, with the labels and predictions of `content`."""
        if not (entry := self.find_list(list_id)):
            raise InputError("This list is out of date. Press R to refresh it.")
        (view, row_list), page = entry, slice(page_index * PAGE_SIZE, (page_index + 1) * PAGE_SIZE)
        tiles = [content.build_tile(row, view) for row in row_list.rows[page].tolist()]
        for tile, reason in zip(tiles, row_list.reasons[page], strict=False):
            tile["reason"] = reason
        if view.kind == "cluster" and len(row_list.rows):
            view = content.snapshot.find_majority_view(row_list.rows)
        return {"tiles": tiles, "view": view._asdict()}
