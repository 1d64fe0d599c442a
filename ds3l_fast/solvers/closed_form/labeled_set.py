"""The labeled images as a fit uses them: duplicates merged, assigned to folds by subject, and tied to nodes."""

from typing import NamedTuple

import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from ds3l_fast.core.labels import UNLABELED
from ds3l_fast.data.sampling import make_subject_folds
from ds3l_fast.solvers.closed_form.embedding_index import CHUNK_SIZE, EmbeddingIndex

FOLD_COUNT = 5
DENSITY_CONCENTRATION = 5.0  # densities are estimated with the kernel exp(concentration * (cosine - 1))
DENSITY_PSEUDO_COUNT = 0.5  # labels added to both densities, so that a chance cluster of a few labels keeps its weight


class LabeledSet(NamedTuple):
    rows: Tensor  # [labels]
    columns: Tensor  # [labels]: the class, or the number of classes for an UNSEEN label
    nodes: Tensor  # [labels]: the nearest node: the image's own, unless it was labeled later in a very large pool
    embedding: Tensor  # [labels, dimensions]
    principal: Tensor  # [labels, principal]
    weights: Tensor  # [labels]: the labeled frames of a burst share a weight of 1, times their importance weight

    def select_rows(self, mask: Tensor) -> "LabeledSet":
        return LabeledSet(*(field[mask] for field in self))

    def count_labels(self, column_count: int) -> Tensor:
        """Return [columns]: the total weight of each column's labels."""
        return torch.zeros(column_count).index_add(0, self.columns, self.weights)


def merge_subjects(burst: Tensor, subjects: Tensor | None) -> Tensor:
    """Return [rows] indices that are equal for rows which share a `burst` or a non-negative value of `subjects`."""
    if subjects is None:
        return burst.unique(return_inverse=True)[1]
    row_count, rows = len(burst), (subjects >= 0).nonzero()[:, 0]
    edges = burst[rows].numpy(), row_count + subjects[rows].unique(return_inverse=True)[1].numpy()
    graph = coo_array((torch.ones(len(rows)).numpy(), edges), shape=(2 * row_count, 2 * row_count))
    return torch.from_numpy(connected_components(graph, directed=False)[1])[burst].unique(return_inverse=True)[1]


def build_labeled_set(index: EmbeddingIndex, labels: Tensor, num_classes: int) -> tuple[LabeledSet, Tensor]:
    """Return the set, and the index in it of each labeled row. Duplicates with equal `labels` are one sample."""
    labeled_rows = (labels != UNLABELED).nonzero()[:, 0]
    originals = torch.where(index.duplicate_of[labeled_rows] < 0, labeled_rows, index.duplicate_of[labeled_rows])
    sample_of_row = torch.stack([originals, labels[labeled_rows]], 1).unique(dim=0, return_inverse=True)[1]
    rows = labeled_rows.new_zeros(int(sample_of_row.max()) + 1).scatter_reduce(
        0, sample_of_row, labeled_rows, "amin", include_self=False
    )
    columns, images = labels[rows].where(labels[rows] >= 0, num_classes), index.images.select_rows(rows)
    _, group, frame_counts = (index.burst[rows] * (num_classes + 1) + columns).unique(True, True, True)
    weights = 1 / frame_counts[group]
    weights = weights * compute_importance_weights(index, images.embedding, columns, weights)
    return LabeledSet(rows, columns, images.nodes[:, 0], images.embedding, images.principal, weights), sample_of_row


def compute_importance_weights(index: EmbeddingIndex, embedding: Tensor, columns: Tensor, weights: Tensor) -> Tensor:
    """Return [labels]: the ratio of the nodes' density to the other labels', with a maximum of 1 in each class.

    The mixture, the threshold and the heads assume that labels are a random sample. Corrections are not: they
    concentrate where the previous fit erred, which would move a class there and make its typical images look unseen.
    This is the usual correction for covariate shift (Shimodaira, 2000).

    Args:
        index: The nodes.
        embedding: [labels, dimensions], of the labeled images.
        columns: [labels] class indices.
        weights: [labels] sample weights.
    """

    def estimate_density(points: Tensor, point_weights: Tensor) -> Tensor:
        kernels = ((DENSITY_CONCENTRATION * (chunk @ points.T - 1)).exp() for chunk in embedding.split(CHUNK_SIZE))
        return torch.cat([kernel @ point_weights for kernel in kernels])

    expected = estimate_density(index.node_embedding, index.node_weights * weights.sum() / index.node_weights.sum())
    observed = (estimate_density(embedding, weights) - weights).clamp(min=0)
    ratios = ((expected + DENSITY_PSEUDO_COUNT) / (observed + DENSITY_PSEUDO_COUNT)).clamp(max=1)
    # A class that is rare in the pool has a low ratio at all of its labels, and that is no selection bias.
    return ratios / torch.zeros(int(columns.max()) + 1).scatter_reduce(0, columns, ratios, "amax")[columns]


def make_folds(labeled: LabeledSet, subjects: Tensor, generator: torch.Generator) -> list[Tensor]:
    """Return, for each fold, the mask of `labeled` that it holds out. `subjects` [rows] are never split."""
    distinct, indices = subjects[labeled.rows].unique(return_inverse=True)
    shuffled = torch.randperm(len(distinct), generator=generator)[indices]
    return make_subject_folds(labeled.columns, shuffled, FOLD_COUNT)
