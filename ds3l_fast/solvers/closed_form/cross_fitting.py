"""Fits the kernel head and the mixture once with all labels, and once without each fold.

A held-out label is treated like any pool image, so it shows how an image that is known to be seen scores.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ds3l_fast.data.sampling import interleave_classes
from ds3l_fast.solvers.closed_form.embedding_index import EmbeddingIndex
from ds3l_fast.solvers.closed_form.evidence import MIN_LOG_PROBABILITY, EvidenceAccumulator, Scores
from ds3l_fast.solvers.closed_form.kernel_ridge import MAX_CENTERS, KernelRidge
from ds3l_fast.solvers.closed_form.labeled_set import LabeledSet
from ds3l_fast.solvers.closed_form.mixture import rank_nodes
from ds3l_fast.solvers.closed_form.model import compute_kernel

MIN_MARGIN = -5.0


class FoldFit(NamedTuple):
    training: LabeledSet
    held_out: LabeledSet
    kernel_centers: Tensor  # [centers, principal]
    kernel_head: Tensor  # [centers, columns]
    kernel_output: Tensor  # [nodes, columns]
    pseudo_labels: Tensor  # [nodes, columns]


def fit_folds(
    index: EmbeddingIndex, labeled: LabeledSet, masks: list[Tensor], column_count: int, generator: torch.Generator
) -> tuple[list[FoldFit], EvidenceAccumulator]:
    """Return the fit to all of `labeled`, then one that holds out each of `masks`, and the evidence of them all."""
    ridge = KernelRidge(labeled.principal, labeled.columns, column_count)
    node_kernel = compute_kernel(index.space.node_principal, ridge.centers)
    references = interleave_classes(labeled.columns)[:MAX_CENTERS]
    similarities = (
        labeled.embedding[references] @ index.node_embedding.T,
        labeled.principal[references] @ index.space.node_principal.T,
    )
    masks = [torch.zeros(len(labeled.rows), dtype=torch.bool), *masks]
    fits, evidence = [], EvidenceAccumulator(index, labeled, masks, column_count, generator)
    for fit_index, mask in enumerate(masks):
        training, kernel_head = labeled.select_rows(~mask), ridge.solve(labeled.weights * ~mask)
        kernel_output = node_kernel @ kernel_head
        ranking = rank_nodes(index, training, kernel_output, generator)
        is_used = ~mask[references]
        nearest = [
            _compute_column_maxima(similarity[is_used], labeled.columns[references][is_used], column_count)
            for similarity in similarities
        ]
        scores = Scores(
            ranking.pseudo_labels.log().clamp(min=MIN_LOG_PROBABILITY),
            kernel_output,
            ranking.prototype_cosine,
            ranking.log_propagated,
            *nearest,
            *ranking.margins.clamp(min=MIN_MARGIN),
        )
        evidence.add_fit(fit_index, scores)
        held_out = labeled.select_rows(mask)
        fits.append(FoldFit(training, held_out, ridge.centers, kernel_head, kernel_output, ranking.pseudo_labels))
    return fits, evidence


def _compute_column_maxima(similarity: Tensor, columns: Tensor, column_count: int) -> Tensor:
    """Return [nodes, columns]: the maximum of 0 and of `similarity` [labels, nodes] over each column's labels."""
    maxima = torch.zeros(column_count, similarity.shape[1])
    return maxima.scatter_reduce(0, columns[:, None].expand_as(similarity), similarity, "amax").T
