"""An open-set Gaussian mixture: the labeled classes and as many free clusters compete for the nodes.

All components share one covariance, and their priors are estimated. The labels anchor the classes, and the clusters
start from the nodes that are least like any class. The clusters claim part of every pool, even one with no unseen
class, so the mixture only ranks the nodes: `decision_network.py` decides which are unseen.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ds3l_fast.ood.label_propagation import propagate_labels
from ds3l_fast.solvers.closed_form.embedding_index import EmbeddingIndex
from ds3l_fast.solvers.closed_form.labeled_set import LabeledSet

EM_STEPS, KMEANS_STEPS = 6, 4
MIN_CLUSTERS, MAX_CLUSTERS = 3, 128
SEED_FRACTIONS = 0.4, 0.65  # EM runs once for each: the fraction of the pool from which the clusters start
SHRINKAGE = 0.1  # added to the shared variances, as a fraction of their mean
TEMPERATURE = 3.5  # divides the log likelihoods, since classes are not Gaussian
LABEL_WEIGHT = 0.5  # the total weight of a class with 10 labels, relative to the mean number of nodes per class
# Weights of the evidence for a class, in log odds: the kernel head's output, the cosine to the mean of the class's
# labels (its prototype), and the logarithm of the propagated label score.
KERNEL_WEIGHT, PROTOTYPE_WEIGHT, PROPAGATION_WEIGHT = 10.0, 5.0, 1.0
PROPAGATION_ALPHA, PROPAGATION_STEPS = 0.86, 20
ABSENT_LOGIT = -1e4  # of a class with no label


class DiscriminantHead(NamedTuple):
    weight: Tensor  # [dimensions, components]
    bias: Tensor  # [components]

    def __call__(self, points: Tensor) -> Tensor:
        return points @ self.weight + self.bias


class NodeRanking(NamedTuple):
    """The mixture's result for one set of labels."""

    pseudo_labels: Tensor  # [nodes, columns]: probabilities, given that the node belongs to a column
    prototype_cosine: Tensor  # [nodes, columns]
    log_propagated: Tensor  # [nodes, columns]
    margins: Tensor  # [runs, nodes, columns]: the compressed log odds of the column against all clusters
    responsibilities: Tensor  # [nodes, columns + clusters], from the first run


def solve_discriminant(second_moment: Tensor, sums: Tensor, sizes: Tensor, sample_size: float) -> DiscriminantHead:
    """Linear discriminant analysis, without the priors.

    Args:
        second_moment: [dimensions, dimensions], the weighted sum of the points' outer products.
        sums: [components, dimensions], each component's weighted sum of points.
        sizes: [components], each component's total weight.
        sample_size: The number of points. The fewer, the more the covariance is shrunk.
    """
    means = sums / (sizes[:, None] + 1e-6)
    within = (second_moment - means.T @ sums) / sizes.sum()
    shrinkage = (SHRINKAGE + 2 * len(within) / sample_size) * within.diagonal().mean() + 1e-4
    weight = torch.linalg.solve(within + shrinkage * torch.eye(len(within)), means.T) / TEMPERATURE
    return DiscriminantHead(weight, torch.where(sizes > 0, -(means.T * weight).sum(0) / 2, ABSENT_LOGIT))


def weigh_labels(labeled: LabeledSet, node_count: float, column_count: int) -> Tensor:
    """Return [labels] weights, in nodes. A class's total grows with the square root of its number of labels."""
    counts = labeled.count_labels(column_count)
    nodes_per_class = node_count / (counts > 0).sum()
    return labeled.weights * (LABEL_WEIGHT * nodes_per_class / (10 * counts[labeled.columns]).sqrt()).clamp(min=1)


def rank_nodes(
    index: EmbeddingIndex, labeled: LabeledSet, kernel_output: Tensor, generator: torch.Generator
) -> NodeRanking:
    """Fit the mixture to the nodes of `index` and to `labeled`. `kernel_output` is [nodes, columns]."""
    nodes, column_count = index.node_embedding, kernel_output.shape[1]
    counts = labeled.count_labels(column_count)
    fractions = labeled.weights / counts[labeled.columns]
    prototypes = torch.zeros(column_count, nodes.shape[1])
    prototypes.index_add_(0, labeled.columns, fractions[:, None] * labeled.embedding)
    sources = torch.zeros_like(kernel_output)
    sources.index_put_((labeled.nodes, labeled.columns), fractions * len(nodes) / (counts > 0).sum(), accumulate=True)
    propagated = (1 - PROPAGATION_ALPHA) * propagate_labels(index.graph, sources, PROPAGATION_STEPS, PROPAGATION_ALPHA)
    prototype_cosine, log_propagated = nodes @ prototypes.T, (propagated + 1e-2).log()
    affinity = PROTOTYPE_WEIGHT * prototype_cosine + PROPAGATION_WEIGHT * log_propagated
    initial = (KERNEL_WEIGHT * kernel_output + affinity).masked_fill(counts == 0, ABSENT_LOGIT).softmax(1)

    typicality, node_weights = (initial * affinity).sum(1), index.node_weights.index_fill(0, labeled.nodes, 0)
    pool_typicality = typicality[node_weights > 0] if node_weights.any() else typicality
    deviation = pool_typicality.std(correction=0).clamp(min=0.1)
    all_offsets = ((typicality - pool_typicality.quantile(fraction)) / deviation for fraction in SEED_FRACTIONS)
    runs = [_run_em(nodes, node_weights, labeled, initial, offsets, generator) for offsets in all_offsets]
    logits, margins, responsibilities = zip(*runs, strict=True)
    pseudo_labels = F.threshold(((torch.stack(logits).mean(0) + KERNEL_WEIGHT * kernel_output) / 2).softmax(1), 1e-8, 0)
    return NodeRanking(pseudo_labels, prototype_cosine, log_propagated, torch.stack(margins), responsibilities[0])


def _run_em(
    nodes: Tensor,
    node_weights: Tensor,
    labeled: LabeledSet,
    initial: Tensor,
    offsets: Tensor,
    generator: torch.Generator,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the classes' logits, their compressed log odds against all clusters, and the responsibilities.

    `offsets` [nodes] are prior log odds for the classes. The clusters start from the nodes where they are not positive.
    """
    column_count, is_seed, is_pool = initial.shape[1], offsets <= 0, (node_weights > 0).float()
    cluster_count = min(max(len(labeled.columns.unique()), MIN_CLUSTERS), MAX_CLUSTERS, int(is_seed.sum()))
    membership = F.pad(initial * ~is_seed[:, None], (0, cluster_count))
    clusters = cluster_kmeans(nodes[is_seed], node_weights[is_seed] + 1e-6, cluster_count, KMEANS_STEPS, generator)
    membership[is_seed.nonzero()[:, 0], column_count + clusters] = 1

    sample_size = float(node_weights.sum() + labeled.weights.sum())
    label_weights = weigh_labels(labeled, sample_size, column_count)
    weighted_nodes, weighted_labels = nodes * node_weights[:, None], labeled.embedding * label_weights[:, None]
    second_moment = weighted_nodes.T @ nodes + weighted_labels.T @ labeled.embedding
    for _ in range(EM_STEPS):
        sums = (membership.T @ weighted_nodes).index_add(0, labeled.columns, weighted_labels)
        sizes = (node_weights @ membership).index_add(0, labeled.columns, label_weights)
        log_priors = (is_pool @ membership + 1).log()
        logits = solve_discriminant(second_moment, sums, sizes, sample_size)(nodes) + log_priors
        logits[:, :column_count] += offsets[:, None]
        membership = F.threshold(logits.softmax(1), 1e-8, 0)  # denormal numbers would slow the products down
    class_logits, cluster_logits = logits.split([column_count, cluster_count], 1)
    return class_logits, torch.asinh((class_logits - cluster_logits.logsumexp(1, keepdim=True)) / 2), membership


def cluster_kmeans(
    points: Tensor, weights: Tensor, cluster_count: int, step_count: int, generator: torch.Generator
) -> Tensor:
    """Return [points] cluster indices, by weighted spherical k-means."""
    centers = points[torch.multinomial(weights, cluster_count, generator=generator)]
    for _ in range(step_count):
        clusters = (points @ centers.T).argmax(1)
        centers = F.normalize(torch.zeros_like(centers).index_add(0, clusters, points * weights[:, None]))
    return (points @ centers.T).argmax(1)
