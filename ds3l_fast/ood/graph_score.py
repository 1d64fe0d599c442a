"""The OOD score of a trained network: label propagation on the kNN graph of its projected embeddings."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ds3l_fast.core.settings import Settings
from ds3l_fast.data.sampling import OutOfFoldPredictions, make_stratified_folds
from ds3l_fast.ood.graph_score_threshold import OodThreshold, compute_seen_score, fit_ood_threshold
from ds3l_fast.ood.knn_search import search_knn
from ds3l_fast.ood.label_propagation import KnnResult, compute_class_scores, interpolate_class_scores

MAX_DIMENSIONS = 96
PROJECTION_SAMPLE_SIZE = 8192
FOLD_COUNT = 5
SUFFICIENT_HELD_OUT_COUNT = 2000  # determines the threshold's two quantiles; each further fold costs a propagation
# The keys in model.safetensors, in the order of the fields of `Projection`, `PropagationGraph` and `OodThreshold`.
PROJECTION_KEYS = "mean", "basis", "scale"
NODE_KEYS = "nodes", "reach", "mass"
THRESHOLD_KEYS = "least_log_mass", "least_closeness", "closeness_spread"


class GraphOptions(NamedTuple):
    neighbor_count: int
    alpha: float  # the discount per hop of label propagation
    whitening_exponent: float  # a principal direction is scaled by its variance ** -whitening_exponent
    purity_exponent: float  # 0 scores an image by the sum of its class scores, and 1 by the largest

    @classmethod
    def from_settings(cls, settings: Settings) -> "GraphOptions":
        return cls(settings.graph_neighbours, settings.graph_keep, settings.graph_whitening, settings.graph_agreement)


class Projection(NamedTuple):
    mean: Tensor  # [features]
    basis: Tensor  # [features, dimensions], orthonormal
    scale: Tensor  # [dimensions]


class ProjectedPoints(NamedTuple):
    embedding: Tensor  # [images, dimensions], of unit length
    retained_norm: Tensor  # [images]: the norm of the centered unit vector's component in the basis


class PropagationGraph(NamedTuple):
    projection: Projection
    nodes: Tensor  # [nodes, dimensions], of unit length
    node_radius: Tensor  # [nodes]: the distance to each node's farthest neighbor
    class_scores: Tensor  # [nodes, classes]: the propagated label scores
    threshold: OodThreshold

    def to_tensors(self) -> dict[str, Tensor]:
        tensors = *self.projection, self.nodes, self.node_radius, self.class_scores, *self.threshold
        return dict(zip(PROJECTION_KEYS + NODE_KEYS + THRESHOLD_KEYS, tensors, strict=True))

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "PropagationGraph":
        nodes, node_radius, class_scores = (tensors[key] for key in NODE_KEYS)
        projection = Projection(*(tensors[key] for key in PROJECTION_KEYS))
        threshold = OodThreshold(*(tensors[key] for key in THRESHOLD_KEYS))
        return cls(projection, nodes, node_radius, class_scores, threshold)


class GraphScores(NamedTuple):
    class_scores: Tensor  # [images, classes]: the propagated label scores
    seen_score: Tensor  # [images]: negative for a rejected image
    embedding: Tensor  # [images, dimensions], of unit length


def fit_graph(
    features: Tensor, labels: Tensor, num_classes: int, options: GraphOptions
) -> tuple[PropagationGraph, GraphScores, OutOfFoldPredictions]:
    """Propagate the `labels` [L] of the first L rows of `features` [N, D] to all rows, and fit the threshold.

    Returns:
        The graph, the scores of the N - L unlabeled rows, and out-of-fold predictions for labeled rows.
    """
    projection = fit_projection(features, options.whitening_exponent)
    points = project_features(projection, features)
    neighbors = _find_neighbors(points.embedding, points.embedding, num_classes, options.neighbor_count)
    node_radius = neighbors.distance[:, -1].contiguous()
    held_out_rows, held_out_scores = _score_out_of_fold(neighbors, node_radius, labels, num_classes, options.alpha)
    node_similarity = (1 - neighbors.distance[:, 1]) * points.retained_norm
    held_out_log_scores = _compute_log_scores(held_out_scores, options.purity_exponent)
    threshold = fit_ood_threshold(held_out_log_scores, node_similarity, len(labels))
    class_scores = compute_class_scores(neighbors, node_radius, labels, num_classes, options.alpha)
    graph = PropagationGraph(projection, points.embedding, node_radius, class_scores, threshold)
    unlabeled = slice(len(labels), None)
    unlabeled_points = ProjectedPoints(points.embedding[unlabeled], points.retained_norm[unlabeled])
    scores = _score_points(graph, unlabeled_points, neighbors.select_rows(unlabeled), options)
    return graph, scores, OutOfFoldPredictions(held_out_rows, F.normalize(held_out_scores + 1e-20, p=1, eps=1e-30))


def score_features(graph: PropagationGraph, features: Tensor, options: GraphOptions) -> GraphScores:
    """Score `features` [N, D] against `graph`, with the `options` that it was fitted with."""
    points = project_features(graph.projection, features)
    neighbors = _find_neighbors(points.embedding, graph.nodes, graph.class_scores.shape[1], options.neighbor_count)
    return _score_points(graph, points, neighbors, options)


def fit_projection(features: Tensor, whitening_exponent: float) -> Projection:
    """Fit a PCA to at most every second row of `features` [N, D], so that the other rows behave like new images."""
    sample = F.normalize(features[:: max(len(features) // PROJECTION_SAMPLE_SIZE, 2)])
    mean = sample.mean(0)
    variances, directions = torch.linalg.eigh((sample - mean).T @ (sample - mean))
    dimensions = min(MAX_DIMENSIONS, max(len(sample) // 4, 8))  # few images cannot determine many directions
    variances, basis = variances[-dimensions:], directions[:, -dimensions:].contiguous()
    relative_variances = (variances / variances.max().clamp(min=1e-30)).clamp(min=1e-3)
    return Projection(mean, basis, relative_variances**-whitening_exponent)


def project_features(projection: Projection, features: Tensor) -> ProjectedPoints:
    """Apply `projection` to `features` [N, D]."""
    coordinates = F.normalize(F.normalize(features) - projection.mean) @ projection.basis
    return ProjectedPoints(F.normalize(coordinates * projection.scale), coordinates.norm(dim=1))


def _find_neighbors(queries: Tensor, nodes: Tensor, num_classes: int, max_count: int) -> KnnResult:
    # With more neighbors than a class has images, every cluster would be linked to every other.
    neighbor_count = min(max_count, max(len(nodes) // (5 * num_classes), 3), len(nodes) - 1)
    return KnnResult(*search_knn(queries, nodes, neighbor_count + 1))


def _score_out_of_fold(
    neighbors: KnnResult, node_radius: Tensor, labels: Tensor, num_classes: int, alpha: float
) -> tuple[Tensor, Tensor]:
    """Return [M] labeled rows, and their [M, num_classes] class scores from the labels of the other folds."""
    rows, scores = [labels[:0]], [node_radius.new_empty(0, num_classes)]
    used_fold_count = math.ceil(FOLD_COUNT * SUFFICIENT_HELD_OUT_COUNT / len(labels))
    for mask in make_stratified_folds(labels, FOLD_COUNT)[:used_fold_count]:
        rows.append(mask.nonzero()[:, 0])
        node_scores = compute_class_scores(neighbors, node_radius, labels.masked_fill(mask, -1), num_classes, alpha)
        scores.append(interpolate_class_scores(neighbors.select_rows(rows[-1]), node_radius, node_scores))
    return torch.cat(rows), torch.cat(scores)


def _score_points(
    graph: PropagationGraph, points: ProjectedPoints, neighbors: KnnResult, options: GraphOptions
) -> GraphScores:
    class_scores = interpolate_class_scores(neighbors, graph.node_radius, graph.class_scores)
    log_scores = _compute_log_scores(class_scores, options.purity_exponent)
    similarity = (1 - neighbors.distance[:, 0]) * points.retained_norm
    return GraphScores(class_scores, compute_seen_score(graph.threshold, log_scores, similarity), points.embedding)


def _compute_log_scores(class_scores: Tensor, purity_exponent: float) -> Tensor:
    """Return [N]: log(sum * (max / sum) ** `purity_exponent`) over each row of `class_scores` [N, classes]."""
    log_sum, log_max = (class_scores.sum(1) + 1e-14).log(), (class_scores.amax(1) + 1e-14).log()
    return log_sum + purity_exponent * (log_max - log_sum)
