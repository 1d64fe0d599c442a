"""Self-training of the metric: discriminant analysis of the mixture's components, in all principal directions.

The first metric is learned from neighbors alone, so it can discard a direction of low variance that separates two
classes. The mixture's responsibilities give every node a soft class or cluster, which is enough to recover it.
"""

import torch
from torch import Tensor

from ds3l_fast.solvers.closed_form.embedding_index import (
    EmbeddingIndex,
    compute_whitening,
    decompose_scatter,
    replace_metric,
)
from ds3l_fast.solvers.closed_form.kernel_ridge import KernelRidge
from ds3l_fast.solvers.closed_form.labeled_set import build_labeled_set
from ds3l_fast.solvers.closed_form.mixture import rank_nodes
from ds3l_fast.solvers.closed_form.model import compute_kernel

# The norm of the discriminant directions, relative to the first metric's. A larger one splits a class with two modes.
DISCRIMINANT_WEIGHT = 0.5


@torch.no_grad()
def refine_metric(index: EmbeddingIndex, labels: Tensor, num_classes: int, seed: int) -> EmbeddingIndex:
    """Return `index` with the directions that separate the mixture's components added to its metric.

    Args:
        index: From `build_embedding_index`.
        labels: [rows] int64: a class index, UNLABELED or UNSEEN.
        num_classes: The number of classes.
        seed: Random seed of the mixture's clusters.
    """
    if not num_classes:
        return index
    labeled, _ = build_labeled_set(index, labels, num_classes)
    # Labeled nodes are excluded from the scatter matrices, so that a held-out label is not pulled toward its class.
    weights = index.node_weights.index_fill(0, labeled.nodes, 0)
    if not weights.any():
        return index
    space, ridge = index.space, KernelRidge(labeled.principal, labeled.columns, num_classes + 1)
    kernel_output = compute_kernel(space.node_principal, ridge.centers) @ ridge.solve(labeled.weights)
    responsibilities = rank_nodes(index, labeled, kernel_output, torch.Generator().manual_seed(seed)).responsibilities

    centered, sizes = space.node_principal - space.center, weights @ responsibilities
    means = (responsibilities.T * weights) @ centered / (sizes[:, None] + 1e-3)
    expected = responsibilities @ means
    whitening = compute_whitening(centered - expected, weights, exponent=0.5)
    directions = decompose_scatter(expected @ whitening, weights)[1]
    discriminant = whitening @ directions[:, -max(int((sizes > 0).sum()) - 1, 1) :]
    # The clusters claim part of a dominant class, and the discriminants would widen that split.
    balance = index.node_weights.mean().square()  # 1 if the predicted classes have similar sizes
    scale = (
        DISCRIMINANT_WEIGHT * balance * (centered @ space.metric).norm() / ((centered @ discriminant).norm() + 1e-12)
    )
    combined = torch.cat([space.metric, scale * discriminant], 1)
    leading = decompose_scatter(centered @ combined, index.node_weights)[1][:, -space.metric.shape[1] :]
    return replace_metric(index, combined @ leading)
