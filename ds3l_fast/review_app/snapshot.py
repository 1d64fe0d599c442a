"""The predictions of one fit, and the ordered image lists that the page derives from them."""

from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from ds3l_fast.analysis.active_learning import REASONS, select_queries
from ds3l_fast.analysis.clustering import NO_CLUSTER, cluster_ood_samples, select_representatives
from ds3l_fast.analysis.label_issues import find_label_issues
from ds3l_fast.analysis.pool_accuracy import NO_CLASS_ACCURACY, compute_held_out_accuracy, estimate_pool_accuracy
from ds3l_fast.analysis.similarity import normalize_rows
from ds3l_fast.core.labels import UNLABELED, UNSEEN
from ds3l_fast.labels.overrides import apply_class_exclusions, apply_user_labels
from ds3l_fast.solvers.closed_form.fitting import ClosedFormResult
from ds3l_fast.solvers.closed_form.solver import SOLVER
from ds3l_fast.standalone.listing import UNSEEN_LABEL

SUGGESTION_COUNT = 24
SIMILAR_IMAGE_COUNT = 500
ViewKind = Literal[
    "suggestions", "label_issues", "labeled", "class", "cluster", "similar", "deferred", "audit", "batch"
]


class View(NamedTuple):
    """Identifies one of the page's image lists."""

    kind: ViewKind
    name: str = ""  # the class name, the cluster number counted from 1, or the comma-separated rows of "similar"


class RowList(NamedTuple):
    """The rows of a view, in display order."""

    rows: np.ndarray
    reasons: list[str]  # why each of the leading rows is listed
    representative_count: int = 0  # of a cluster: how many of the leading rows represent it


class FitSnapshot:
    """The prediction and cluster of every row after one fit. As in scores.csv, a label overrides the prediction."""

    def __init__(
        self,
        result: ClosedFormResult,
        classes: list[str],
        labels: np.ndarray,
        in_pool: np.ndarray,
        exclusions: dict[int, list[int]],
    ) -> None:
        self.classes, self.labels, self.in_pool = classes, labels, in_pool | (labels == UNSEEN)
        self._probabilities, self._embedding = result.probabilities.numpy(), result.embedding.numpy()
        self._duplicate_of = result.duplicate_of.numpy()
        decisions = apply_class_exclusions(
            exclusions, self._probabilities, result.confidence.numpy(), result.seen_score.numpy()
        )
        self.predictions, self.confidence, seen_score = apply_user_labels(labels, *decisions)
        self.is_rejected = (seen_score < 0) & self.in_pool
        self.clusters = cluster_ood_samples(
            result.cluster_features.numpy(), self.is_rejected, classes=self.predictions, duplicate_of=self._duplicate_of
        )
        self.accepted_counts = np.bincount(self.predictions[self.in_pool & ~self.is_rejected], minlength=len(classes))

        held_out_rows = result.out_of_fold.rows.numpy()
        issues = find_label_issues(result.out_of_fold.probabilities.numpy(), labels[held_out_rows])
        self.label_issues = {  # row -> suggested class
            int(row): classes[label]
            for row, label in zip(held_out_rows[issues.rows], issues.suggested_labels, strict=True)
        }
        held_out = compute_held_out_accuracy(result.out_of_fold.probabilities.numpy(), labels[held_out_rows])
        self.pool_accuracy = NO_CLASS_ACCURACY
        if classes:
            self.pool_accuracy = estimate_pool_accuracy(
                self.confidence[self.in_pool], labels[self.in_pool] != UNLABELED, held_out, SOLVER.max_check_count
            )

    def get_outcome(self, row: int) -> str:
        """Return the predicted class of `row`, or UNSEEN_LABEL if it is rejected."""
        return UNSEEN_LABEL if self.is_rejected[row] else self.classes[self.predictions[row]]

    def list_deferred_rows(self, threshold: float) -> np.ndarray:
        """Return the pool rows whose confidence is below `threshold`, the least confident first."""
        rows = np.flatnonzero(self.in_pool & (self.confidence < threshold))
        return rows[np.argsort(self.confidence[rows], kind="stable")]

    def list_similar_rows(self, query_rows: list[int]) -> RowList:
        """Return the rows with the highest cosine similarity to the mean embedding of `query_rows`."""
        similarity = self._embedding @ normalize_rows(self._embedding[query_rows].mean(0, keepdims=True))[0]
        rows = np.argsort(-similarity, kind="stable")[:SIMILAR_IMAGE_COUNT]
        return RowList(rows, [f"Cosine similarity {value:.2f}" for value in similarity[rows]])

    def list_rows(self, view: View) -> RowList:
        """Return the rows of `view`. The list is empty for a class or cluster that this fit does not have."""
        if view.kind == "suggestions":
            return self._suggestions
        rows = np.flatnonzero(self._get_member_mask(view))
        if view.kind == "cluster" and len(rows):
            return self._order_by_typicality(rows)
        return RowList(rows[np.lexsort((self.confidence[rows], self.labels[rows] != UNLABELED))], [])

    def list_batch_rows(self, rows: np.ndarray) -> RowList:
        """Return `rows`: first the suggestions that best cover them, and then the others, the least confident first."""
        subset = np.union1d(rows, np.flatnonzero(self.labels != UNLABELED))
        arrays = self._embedding, self._probabilities, self.is_rejected, self.labels != UNLABELED
        embedding, probabilities, is_rejected, is_labeled = (array[subset] for array in arrays)
        queries = select_queries(embedding, probabilities, is_rejected, is_labeled, SUGGESTION_COUNT)
        others = np.setdiff1d(rows, subset[queries.rows])
        ordered = np.concatenate([subset[queries.rows], others[np.argsort(self.confidence[others], kind="stable")]])
        return RowList(ordered, [REASONS[reason] for reason in queries.reasons])

    def find_majority_view(self, rows: np.ndarray) -> View:
        """Return the class or cluster that contains most of `rows`, which tracks a cluster from fit to fit."""
        cluster_ids, num_classes = self.clusters.cluster_ids[rows], len(self.classes)
        view_indices = np.where(cluster_ids == NO_CLUSTER, self.predictions[rows], num_classes + cluster_ids)
        index = int(np.bincount(view_indices).argmax())
        if index < num_classes:
            return View("class", self.classes[index])
        return View("cluster", str(index - num_classes + 1))

    def _get_member_mask(self, view: View) -> np.ndarray:
        if view.kind == "class" and view.name in self.classes:
            return self.in_pool & ~self.is_rejected & (self.predictions == self.classes.index(view.name))
        if view.kind == "cluster" and view.name.isdecimal():
            return self.is_rejected & (self.clusters.cluster_ids == int(view.name) - 1)
        return np.zeros(len(self.labels), bool)

    def _order_by_typicality(self, rows: np.ndarray) -> RowList:
        """Order a cluster's `rows`: its representatives, then the others from most to least typical."""
        rows = rows[np.argsort(-self.clusters.typicality[rows], kind="stable")]
        representatives = select_representatives(rows, self._duplicate_of)
        other_rows = rows[~np.isin(rows, representatives)]
        return RowList(np.concatenate([representatives, other_rows]), [], len(representatives))

    @cached_property
    def _suggestions(self) -> RowList:
        is_labeled = self.labels != UNLABELED
        queries = select_queries(
            self._embedding,
            self._probabilities,
            self.is_rejected,
            is_labeled,
            SUGGESTION_COUNT,
            duplicate_of=self._duplicate_of,
        )
        return RowList(queries.rows, [REASONS[reason] for reason in queries.reasons])
