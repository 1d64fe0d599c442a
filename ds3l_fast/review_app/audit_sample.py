"""The page's audit: a uniform sample of the unlabeled pool, whose labels are scored but not trained on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ds3l_fast.analysis.precision import AuditSample, certify_threshold, estimate_sample_size
from ds3l_fast.analysis.statistics import compute_wilson_interval
from ds3l_fast.core.formatting import format_count
from ds3l_fast.core.labels import UNLABELED
from ds3l_fast.labels.annotations import AnnotationChanges, ReviewAnnotations, Section
from ds3l_fast.labels.store import RowLabels
from ds3l_fast.labels.suggestion_sheet import RANDOM_SAMPLE_REASON, Suggestion
from ds3l_fast.review_app.snapshot import FitSnapshot
from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.files import write_csv
from ds3l_fast.standalone.listing import UNSEEN_LABEL


class PoolAudit:
    """The sample in `annotations`, as rows of `ids`, and its score under the fit `snapshot`."""

    def __init__(
        self, annotations: ReviewAnnotations, ids: list[str], row_by_id: Mapping[str, int], snapshot: FitSnapshot
    ) -> None:
        self._annotations, self._ids, self._snapshot = annotations, ids, snapshot
        self.guesses, self.labels = (
            {row_by_id[image_id]: name for image_id, name in section.items() if image_id in row_by_id}
            for section in (annotations["audit_guesses"], annotations["audit_labels"])
        )
        # An error that is corrected by a training label must still count, or the estimate would be biased upward.
        self._trained_rows = {row for row in self.labels if snapshot.labels[row] != UNLABELED}
        self._is_unlabeled = snapshot.in_pool & (snapshot.labels == UNLABELED)
        # Images that were added after the first draw had no chance of being in the sample.
        self._added_count = len(row_by_id.keys() - annotations["audit_population"].keys()) if self.guesses else 0

    def plan_draw(self, count: int, training_labels: RowLabels) -> AnnotationChanges:
        """Return the changes that extend the sample by up to `count` pool images without `training_labels`."""
        if count < 1:
            raise InputError(f"count must be at least 1, got {count}.")
        is_candidate = self._is_unlabeled.copy()
        is_candidate[[*self.guesses, *training_labels]] = False
        if not is_candidate.any():
            raise InputError("Every image is labeled or already in the sample.")
        rows = np.random.default_rng().permutation(np.flatnonzero(is_candidate))[:count].tolist()
        changes: AnnotationChanges = {
            ("audit_guesses", self._ids[row]): self._snapshot.get_outcome(row) for row in rows
        }
        if not self.guesses:
            changes = self.plan_removal() | changes | {("audit_population", image_id): True for image_id in self._ids}
        return changes

    def plan_removal(self) -> AnnotationChanges:
        """Return the changes that remove the sample."""
        sections: tuple[Section, ...] = "audit_guesses", "audit_labels", "audit_population"
        return {(section, key): None for section in sections for key in self._annotations[section]}

    def compute_score(self) -> dict[str, Any]:
        """Return the sample's counts and, if it has labels, the open-set accuracy with its 95% interval."""
        label_count, rows = len(self.labels), list(self.guesses)
        last_index = max((index for index, row in enumerate(rows) if row in self.labels), default=-1)
        score = {
            "image_count": len(rows),
            "label_count": label_count,
            "skipped_count": last_index + 1 - label_count,
            "added_count": self._added_count,
        }
        if not label_count:
            return score
        correct_count = int(self._build_sample().is_correct.sum())
        population_size = int(self._is_unlabeled.sum()) + len(self._trained_rows)
        low, high = compute_wilson_interval(correct_count, label_count, max(population_size, label_count))
        return score | {"correct_count": correct_count, "low": low, "high": high}

    def certify_threshold(self, min_precision: float) -> float:
        """Return the confidence threshold that the sample certifies for `min_precision`, or raise InputError."""
        if not self.labels:
            raise InputError("No image of an audit sample is labeled yet. Open the list Audit to draw one.")
        if self._trained_rows:
            raise InputError(
                f"{format_count(len(self._trained_rows), 'image')} of the audit sample had a training label added, so "
                "it cannot certify a precision. Finish the audit, and draw a new sample."
            )
        if self._added_count:
            raise InputError(
                f"The audit sample predates {format_count(self._added_count, 'image')}, so it cannot certify a "
                "precision. Finish the audit, and draw a new sample."
            )
        confidence, sample = self._snapshot.confidence[self._snapshot.in_pool], self._build_sample()
        if (threshold := certify_threshold(confidence, sample, min_precision)) is not None:
            return threshold
        if required_size := estimate_sample_size(confidence, sample, min_precision):
            hint = f"That needs about {format_count(required_size - len(self.labels), 'more audit label')}."
        elif len(self.labels) < len(self.guesses):
            hint = "Label the rest of the sample."
        else:
            hint = "Lower the target, or add training labels."
        raise InputError(f"The audit sample cannot certify a precision of {100 * min_precision:g}%. {hint}")

    def write_sheet(self, path: Path) -> None:
        """Write the labeled part of the sample to `path`, in the format of `suggest --random`."""
        rows = [
            Suggestion(self._ids[row], self.labels[row], guess, RANDOM_SAMPLE_REASON)
            for row, guess in self.guesses.items()
            if row in self.labels
        ]
        write_csv(path, Suggestion._fields, rows)

    def _build_sample(self) -> AuditSample:
        snapshot = self._snapshot
        is_correct = [
            (self.guesses.get(row) if row in self._trained_rows else snapshot.get_outcome(row))
            == (label if label in snapshot.classes else UNSEEN_LABEL)
            for row, label in self.labels.items()
        ]
        return AuditSample(snapshot.confidence[list(self.labels)], np.array(is_correct))
