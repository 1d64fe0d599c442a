"""Tests whether the images that were added during a review are distributed unlike the earlier pool."""

import numpy as np
import torch

from ds3l_fast.analysis.drift import DriftMonitor, fit_drift_reference
from ds3l_fast.core.formatting import format_count
from ds3l_fast.review_app.dataset import ReviewDataset
from ds3l_fast.review_app.lists import JsonObject, ReviewContent
from ds3l_fast.review_app.snapshot import RowList
from ds3l_fast.solvers.closed_form.embedding_index import CHUNK_SIZE
from ds3l_fast.solvers.closed_form.fitting import ClosedFormResult
from ds3l_fast.solvers.closed_form.model import classify_embeddings, embed_features


class NewBatch:
    """Added images, which are compared with the rows `is_unlabeled` of `result`, a fit that has seen none of them.

    Attributes:
        name: The `View.name` of the batch's list.
        ids: The ids of its images.
        difference: How it differs from the pool, or None if the difference is not significant.
    """

    def __init__(self, name: str, result: ClosedFormResult, is_unlabeled: torch.Tensor) -> None:
        self.name, self._model = name, result.model
        self.ids: list[str] = []
        self.difference: str | None = None
        arrays = result.embedding, result.seen_score, result.subjects
        reference = fit_drift_reference(*(array[is_unlabeled].numpy() for array in arrays))
        self._monitor = DriftMonitor(reference) if reference else None

    def add_images(self, dataset: ReviewDataset, ids: list[str]) -> None:
        """Add those of `ids` that are in the pool of the newly loaded `dataset`, and repeat the test."""
        added_ids = set(ids).difference(self.ids)
        rows = [row for row, image_id in enumerate(dataset.ids) if image_id in added_ids and dataset.in_pool[row]]
        self.ids = [*self.ids, *(dataset.ids[row] for row in rows)]
        if self._monitor and rows:
            for chunk in torch.tensor(rows).split(CHUNK_SIZE):
                images = embed_features(self._model.space, dataset.features[chunk])
                seen_score = classify_embeddings(self._model, images)[1]
                self._monitor.update(images.embedding.numpy(), seen_score.numpy())
            self.difference = self._monitor.describe_drift() or self.difference

    def describe_list(self) -> JsonObject:
        """Return the batch's entry of `counts.extra_lists`."""
        hint = "These images were added, and look unlike the others. The most informative ones to label come first."
        return {"kind": "batch", "name": self.name, "title": "New batch", "hint": hint, "image_count": len(self.ids)}

    def list_rows(self, content: ReviewContent) -> RowList:
        rows = [content.row_by_id[image_id] for image_id in self.ids if image_id in content.row_by_id]
        return content.snapshot.list_batch_rows(np.array(rows, int))

    def build_notice(self) -> JsonObject:
        return {
            "id": f"batch {self.name}",
            "severity": "warning",
            "text": f"A batch of {format_count(len(self.ids), 'new image')} looks unlike the pool: {self.difference}. "
            "It may show a new class or new conditions, so label a few of its images.",
            "actions": [{"label": "Show suggestions", "view": {"kind": "batch", "name": self.name}}],
        }
