"""The decision network's inputs: statistics of each node, and of each pair of a small cluster and a class.

All are similarities, counts or ratios, so they mean the same for any features and any number of classes.
The network's weights were fitted to these exact definitions, so any change needs retraining.
"""

from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ds3l_fast.data.sampling import space_indices_evenly
from ds3l_fast.solvers.closed_form.embedding_index import EmbeddingIndex
from ds3l_fast.solvers.closed_form.labeled_set import LabeledSet
from ds3l_fast.solvers.closed_form.mixture import PROTOTYPE_WEIGHT, cluster_kmeans
from ds3l_fast.solvers.closed_form.novelty import compute_node_novelty

MIN_CLUSTERS, CLUSTERS_PER_COLUMN, MIN_CLUSTER_SIZE = 24, 2, 8
MAX_PAIRS = 2**17  # of a cluster and a column, which bounds the network's time and memory
KMEANS_STEPS = 8
MIN_LOG_PROBABILITY = -12.0
RUNNER_UP_SCORE_COUNT = 3  # for this many scores, a node also gets the best other column's
KERNEL_CONCENTRATION, DENSITY_SAMPLE_SIZE = 6.0, 512  # for densities and adjacency: exp(concentration * cosine)
SCORE_GRID, RANK_SHARPNESS = torch.linspace(-6, 10, 17), 1.5


class Scores(NamedTuple):
    """How well each node fits each column in one fit. Each field is [nodes, columns], or [nodes] for one column."""

    log_probability: Tensor  # from the mixture, given that the node belongs to a column
    kernel_output: Tensor
    prototype_cosine: Tensor
    log_propagated: Tensor
    embedding_cosine: Tensor  # to the nearest label
    principal_cosine: Tensor  # to the nearest label
    first_margin: Tensor  # of the mixture's run for each of its SEED_FRACTIONS
    second_margin: Tensor


class Evidence(NamedTuple):
    node_statistics: Tensor  # [nodes, 48]
    pair_statistics: Tensor  # [clusters, columns, 16]
    node_clusters: Tensor  # [nodes]
    node_columns: Tensor  # [nodes]: the label's column, or else the mixture's prediction
    pool_weights: Tensor  # [nodes]: 1 for an unlabeled node, and 0 for a labeled one
    label_weights: Tensor  # [nodes]: 0 for an unlabeled node, and at most 1
    adjacency: Tensor  # [clusters, clusters], with rows that sum to 1
    has_labels: Tensor  # [columns] bool


class EvidenceAccumulator:
    """Averages scores over the cross-fitted models. A labeled node gets only those of the fit that held it out.

    Args:
        index: The nodes.
        labeled: All labels.
        masks: For each fit, the labels that it holds out. The first fit holds out none.
        column_count: The number of classes, plus one for UNSEEN labels.
        generator: For the initial cluster centers.
    """

    def __init__(
        self,
        index: EmbeddingIndex,
        labeled: LabeledSet,
        masks: list[Tensor],
        column_count: int,
        generator: torch.Generator,
    ) -> None:
        self._index, self._labeled, self._counts = index, labeled, labeled.count_labels(column_count)
        node_count = len(index.node_rows)
        is_held_out = torch.stack([torch.ones(node_count).index_fill(0, labeled.nodes[~mask], 0) for mask in masks])
        self.pool_weights, self._is_held_out = is_held_out[0].clone(), is_held_out.amax(0)
        is_held_out[0] += 1e-3  # a label that no fold holds out gets the first fit's scores
        self._fit_weights = is_held_out / is_held_out.sum(0)
        cluster_count = max(MIN_CLUSTERS, CLUSTERS_PER_COLUMN * column_count)
        cluster_count = max(min(cluster_count, node_count // MIN_CLUSTER_SIZE, MAX_PAIRS // column_count), 1)
        clusters = cluster_kmeans(index.node_embedding, index.node_weights, cluster_count, KMEANS_STEPS, generator)
        self._clusters = clusters.unique(return_inverse=True)[1]
        member_weights = self.pool_weights + 1e-3  # so that a cluster of labeled nodes has a mean
        self._cluster_sizes = self._clusters.bincount(member_weights)
        self._member_fractions = member_weights / self._cluster_sizes[self._clusters]
        self._label_weights = torch.zeros(node_count).index_add(0, labeled.nodes, labeled.weights).clamp(max=1)
        self._columns = torch.empty(0, dtype=torch.int64)
        self._node_scores = self._pair_scores = torch.zeros(())
        self.novelty = compute_node_novelty(index)

    def add_fit(self, fit_index: int, scores: Scores) -> None:
        """Add the `scores` of the fit that holds out `masks[fit_index]`. Fit 0 comes first, and sets the columns."""
        if fit_index == 0:
            self._columns = scores.log_probability.argmax(1).index_put((self._labeled.nodes,), self._labeled.columns)
        weights, columns = self._fit_weights[fit_index, :, None], self._columns[:, None]
        node_scores = [score.gather(1, columns) for score in scores]
        node_scores += [
            score.scatter(1, columns, score.min().item()).amax(1, True) for score in scores[:RUNNER_UP_SCORE_COUNT]
        ]
        self._node_scores = self._node_scores + weights * torch.cat(node_scores, 1)
        self._pair_scores = self._pair_scores + torch.stack([self._average_clusters(weights * s) for s in scores], 2)

    def build_evidence(self, node_logits: Tensor) -> Evidence:
        """Return the evidence about a classifier whose logits are `node_logits` [nodes, columns]."""
        centers = F.normalize(self._average_clusters(self._index.node_embedding))
        cosines = centers @ centers.T
        return Evidence(
            node_statistics=self._node_statistics,
            pair_statistics=self._build_pair_statistics(node_logits.log_softmax(1), cosines),
            node_clusters=self._clusters,
            node_columns=self._columns,
            pool_weights=self.pool_weights,
            label_weights=self._label_weights,
            adjacency=(KERNEL_CONCENTRATION * cosines).softmax(1),
            has_labels=self._counts > 0,
        )

    @cached_property
    def _node_statistics(self) -> Tensor:
        """These do not depend on `node_logits`, so the calls of `build_evidence`, after all fits, share them."""
        index, columns, class_count = self._index, self._columns, (self._counts > 0).sum()
        embedding = index.node_embedding
        sample = embedding[space_indices_evenly(len(embedding), DENSITY_SAMPLE_SIZE)]
        density = (KERNEL_CONCENTRATION * (embedding @ sample.T - 1)).exp().mean(1)
        label_counts = self._labeled.columns.bincount(minlength=len(self._counts)).float()
        class_sizes = columns.bincount(self.pool_weights, len(self._counts)) + 1
        novelty, magnitude, radius = (
            ((values + 1e-3) / (values.median() + 1e-3)).log()
            for values in (self.novelty, index.images.magnitude[index.node_rows], index.space.node_radius)
        )
        statistics = [
            novelty,
            magnitude,
            radius,
            (index.space.node_points * embedding).sum(1),
            (density * class_count + 0.01).log(),
            self._label_weights,
            1 - self._is_held_out,
            (self._counts + 0.1).log()[columns],
            (label_counts / self._counts.clamp(min=0.01)).clamp(min=1).log()[columns],
            (label_counts * class_count / label_counts.sum() + 0.01).log()[columns],
            (class_sizes * class_count / class_sizes.sum()).log()[columns],
            (self.pool_weights.sum() + 1).log(),
            class_count.log(),
        ]
        scores = Scores(*self._node_scores[:, : len(Scores._fields)].T)
        for values in _scale_to_grid(scores, novelty):
            statistics += compare_ranks(values, columns, self.pool_weights, self._label_weights * self._is_held_out)
        return torch.cat([self._node_scores, torch.stack(torch.broadcast_tensors(*statistics), 1)], 1)

    def _build_pair_statistics(self, log_probabilities: Tensor, cosines: Tensor) -> Tensor:
        probabilities, class_count = self._average_clusters(log_probabilities.exp()), (self._counts > 0).sum()
        labels = torch.zeros_like(probabilities).index_put((self._clusters, self._columns), self._label_weights, True)
        label_fractions = labels / (self._counts + 0.1)
        relative_sizes = self._cluster_sizes * class_count / self._cluster_sizes.sum()
        statistics = [
            self._average_clusters(log_probabilities.clamp(min=MIN_LOG_PROBABILITY)),
            probabilities,
            labels.log1p(),
            label_fractions,
            cosines @ label_fractions,
            (self._counts + 0.1).log(),
            (relative_sizes + 0.01).log()[:, None],
            (relative_sizes @ probabilities + 0.02).log(),
        ]
        return torch.cat([self._pair_scores, torch.stack(torch.broadcast_tensors(*statistics), 2)], 2)

    def _average_clusters(self, values: Tensor) -> Tensor:
        """Return the means of `values` [nodes, width] over each cluster's unlabeled nodes, or else over its labeled."""
        sums = torch.zeros(len(self._cluster_sizes), values.shape[1])
        return sums.index_add(0, self._clusters, self._member_fractions[:, None] * values)


def _scale_to_grid(scores: Scores, novelty: Tensor) -> list[Tensor]:
    """Return four measures [nodes] of how typical a node is of its column, each spanning about SCORE_GRID."""
    return [
        (scores.first_margin + scores.second_margin) / 2 + PROTOTYPE_WEIGHT * scores.prototype_cosine,
        14 * scores.kernel_output - 5,
        *(2 + 3 * (v - v.mean()) / (v.std(correction=0) + 1e-3) for v in (scores.principal_cosine, -novelty)),
    ]


def compare_ranks(scores: Tensor, columns: Tensor, pool_weights: Tensor, label_weights: Tensor) -> list[Tensor]:
    """Compare the number of held-out labels that score below each node with the number expected in a clean pool.

    If all of the pool is seen, the labels rank uniformly in it, so a deficit of labels is evidence of unseen images.
    All arguments are [nodes].

    Returns:
        The node's quantile in the pool, the log ratio of observed to expected labels, and the standardized deficit:
        first within the node's column, and then over all columns.
    """
    position = (scores - SCORE_GRID[0]).clamp(0, len(SCORE_GRID) - 1.01)
    is_below = F.pad((RANK_SHARPNESS * (SCORE_GRID - scores[:, None])).sigmoid(), (0, 1), value=1)
    statistics = []
    for groups in columns, torch.zeros_like(columns):
        counts = []
        for weights in pool_weights, label_weights:
            table = torch.zeros(int(groups.max()) + 1, is_below.shape[1]).index_add(
                0, groups, weights[:, None] * is_below
            )
            lower, upper = (table[groups, position.long() + offset] for offset in (0, 1))
            counts += [torch.lerp(lower, upper, position.frac()), table[groups, -1]]
        pool_below, pool_total, observed, label_total = counts
        quantile = pool_below / (pool_total + 0.5)
        expected = quantile * label_total
        statistics += [
            quantile,
            ((observed + 0.5) / (expected + 0.5)).log(),
            (expected - observed) / (expected + 1).sqrt(),
        ]
    return statistics
