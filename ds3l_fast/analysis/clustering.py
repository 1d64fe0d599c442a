"""Clusters the images that were rejected as out-of-distribution (OOD). Run directories call a cluster a `group`."""

from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage

from ds3l_fast.analysis.similarity import find_nearest_indices, normalize_rows, sample_rows, smooth_with_neighbors
from ds3l_fast.core.labels import UNLABELED

NO_CLUSTER = -1
MAX_SAMPLE_SIZE = 2000  # a sample of this size is clustered, and other images join their nearest neighbor's cluster
TYPICAL_ROW_COUNT = 12
REPRESENTATIVE_COUNT = 12  # the images that get a label when their cluster is named
CORE_FRACTION = 0.8  # the most typical fraction of a cluster, from which those are taken; it excludes the outliers
MIN_INITIAL_CLUSTER_SIZE = 5  # the mean size, before merging
NEIGHBOR_COUNT = 15
MIN_MERGE_AFFINITY = 0.45  # the affinity of two clusters is the cosine between their centers
FULL_EDGE_FRACTION = 0.02  # the affinity is scaled down if a smaller fraction of their kNN edges joins the two
MIN_DIMENSIONS = 24  # of the clustering space; it has two per class if that is more
WHITENING_SHRINKAGE = 0.5  # added to the within-class variances, as a fraction of their mean
BETWEEN_CLASS_GAIN = 1.5
MAX_SCATTER_COUNT = 8192  # rows that the scatter matrices are estimated on
MIN_MATCH_SIMILARITY, MIN_MATCH_SIZE = 0.2, 10  # of a cluster in a `ClusterClassMatch`


class OodClusters(NamedTuple):
    cluster_ids: np.ndarray  # [rows]: 0 for the largest cluster, and NO_CLUSTER for an accepted image
    sizes: np.ndarray  # [clusters]
    typical_rows: list[np.ndarray]  # of each cluster, by descending typicality, without duplicates
    typicality: np.ndarray  # [rows]: the cosine to the center of the row's cluster, or 0 if it has none


class ClusterClassMatch(NamedTuple):
    """A rejected cluster that may belong to a class whose labels are atypical. One label in it would decide that."""

    label: int
    cluster_id: int
    accepted_count: int  # unlabeled images accepted as the class
    similarity: float  # the cosine between the cluster's mean and that of the class's labels


def project_for_clustering(features: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return [N, dimensions] unit vectors in which images differ as the labeled classes do, and not by background.

    Directions that vary within a class (background, lighting, pose) are whitened, the span of the class means is
    amplified, and the leading principal directions of the result are kept.

    Args:
        features: [N, D].
        classes: [N], the label or predicted class of each accepted image. Negative for a rejected image.
    """
    points = normalize_rows(features, center=True)
    accepted = sample_rows(np.flatnonzero(classes >= 0), MAX_SCATTER_COUNT, seed=0)
    _, class_indices, sizes = np.unique(classes[accepted], return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        return points
    means = _sum_by_index(points[accepted], class_indices, len(sizes)) / sizes[:, None]
    residuals = points[accepted] - means[class_indices]
    variances, directions = np.linalg.eigh(residuals.T @ residuals)
    transform = directions / np.sqrt(variances.clip(0) / (variances.mean() + 1e-12) + WHITENING_SHRINKAGE)
    between = np.linalg.svd((means - means.mean(0)) @ transform, full_matrices=False)[2][: len(sizes) - 1]
    transform += (BETWEEN_CLASS_GAIN - 1) * transform @ between.T @ between
    sample = points[sample_rows(np.arange(len(points)), MAX_SCATTER_COUNT, seed=0)] @ transform
    leading = np.linalg.eigh(sample.T @ sample)[1][:, -max(MIN_DIMENSIONS, 2 * len(sizes)) :]
    return normalize_rows(points @ (transform @ leading).astype(np.float32))


def cluster_ood_samples(
    embedding: np.ndarray,
    is_rejected: np.ndarray,
    *,
    classes: np.ndarray | None = None,
    duplicate_of: np.ndarray | None = None,
    seed: int = 0,
) -> OodClusters:
    """Cluster the rejected rows. The number of clusters follows from the data.

    Args:
        embedding: [N, D].
        is_rejected: [N] bool.
        classes: [N] labels or predicted classes. If given, rows are clustered after `project_for_clustering`.
        duplicate_of: [N], an earlier row or -1. Duplicates are assigned to clusters, but do not affect them.
        seed: Seeds the sample of at most MAX_SAMPLE_SIZE rows that is clustered.
    """
    typicality = np.zeros(len(embedding), np.float32)
    cluster_ids, rejected = np.full(len(embedding), NO_CLUSTER), np.flatnonzero(is_rejected)
    if not len(rejected):
        return OodClusters(cluster_ids, rejected, [], typicality)
    is_duplicate = np.zeros(len(rejected), bool)
    if duplicate_of is not None:
        is_duplicate = (duplicate_of[rejected] >= 0) & is_rejected[duplicate_of[rejected]]
    if classes is not None:
        embedding = project_for_clustering(embedding, np.where(is_rejected, -1, classes))
    points = normalize_rows(embedding, center=True)[rejected]
    sample = points[sample_rows(np.flatnonzero(~is_duplicate), MAX_SAMPLE_SIZE, seed)]
    sample_assignments = _cluster_points(smooth_with_neighbors(sample, sample))
    assignments = sample_assignments[find_nearest_indices(points, sample, 1)[:, 0]]
    _, assignments, sizes = np.unique(assignments, return_inverse=True, return_counts=True)
    order = np.argsort(-sizes, kind="stable")
    cluster_ids[rejected] = assignments = np.argsort(order)[assignments]
    typical_rows = []
    for cluster_id in range(len(sizes)):
        is_member = assignments == cluster_id
        is_original = is_member & ~is_duplicate if (is_member & ~is_duplicate).any() else is_member
        center = normalize_rows(points[is_original].mean(0, keepdims=True))[0]
        typicality[rejected[is_member]] = points[is_member] @ center
        rows = rejected[is_original]
        typical_rows.append(rows[np.argsort(-typicality[rows])[:TYPICAL_ROW_COUNT]])
    return OodClusters(cluster_ids, sizes[order], typical_rows, typicality)


def select_representatives(rows: np.ndarray, duplicate_of: np.ndarray) -> np.ndarray:
    """Return up to REPRESENTATIVE_COUNT of a cluster's `rows`, which are sorted by descending typicality.

    They are spaced evenly over the cluster's core, and exclude the duplicates in `duplicate_of` [N].
    """
    core = rows[duplicate_of[rows] < 0]
    core = core[: int(np.ceil(CORE_FRACTION * len(core)))] if len(core) else rows[:1]
    return core[np.linspace(0, len(core) - 1, min(REPRESENTATIVE_COUNT, len(core))).round().astype(int)]


def find_cluster_class_matches(
    embedding: np.ndarray, predictions: np.ndarray, labels: np.ndarray, clusters: OodClusters
) -> list[ClusterClassMatch]:
    """Return the mutually nearest pairs of a class and a cluster at least half its size, by descending similarity.

    Args:
        embedding: [N, D].
        predictions: [N] predicted classes.
        labels: [N]. A cluster in which the user has labeled an image as UNSEEN is never matched.
        clusters: From `cluster_ood_samples`.
    """
    is_rejected, num_classes = clusters.cluster_ids != NO_CLUSTER, int(labels.max()) + 1
    if not is_rejected.any() or num_classes < 1:
        return []
    points = normalize_rows(embedding, center=True)
    class_sums = _sum_by_index(points[labels >= 0], labels[labels >= 0], num_classes)
    cluster_sums = _sum_by_index(points[is_rejected], clusters.cluster_ids[is_rejected], len(clusters.sizes))
    similarity = normalize_rows(class_sums) @ normalize_rows(cluster_sums).T
    accepted_counts = np.bincount(predictions[~is_rejected & (labels == UNLABELED)], minlength=num_classes)
    similarity[clusters.sizes < np.maximum(accepted_counts[:, None] / 2, MIN_MATCH_SIZE)] = 0
    similarity[:, clusters.cluster_ids[is_rejected & (labels != UNLABELED)]] = 0
    matches = [
        ClusterClassMatch(label, cluster_id, int(accepted_counts[label]), float(similarity[label, cluster_id]))
        for label, cluster_id in enumerate(similarity.argmax(1).tolist())
        if similarity[label, cluster_id] >= max(MIN_MATCH_SIMILARITY, similarity[:, cluster_id].max())
    ]
    return sorted(matches, key=lambda match: -match.similarity)


def _cluster_points(points: np.ndarray) -> np.ndarray:
    """Return [N] cluster ids: over-cluster `points` [N, D] by Ward's method, then merge greedily by affinity."""
    cluster_count = min(len(points) // MIN_INITIAL_CLUSTER_SIZE, round(len(points) ** 0.5))
    if cluster_count < 2:
        return np.zeros(len(points), np.int64)
    assignments = fcluster(linkage(points, "ward"), cluster_count, "maxclust") - 1
    neighbors = find_nearest_indices(points, points, min(NEIGHBOR_COUNT, len(points) // cluster_count + 1))
    sums, edge_counts = _sum_by_index(points, assignments, cluster_count), np.zeros((cluster_count, cluster_count))
    np.add.at(edge_counts, (assignments[:, None], assignments[neighbors]), 1)
    edge_counts += edge_counts.T
    while True:
        centers, edge_fractions = normalize_rows(sums), edge_counts / np.maximum(edge_counts.sum(1, keepdims=True), 1)
        affinity = centers @ centers.T * np.minimum((edge_fractions + edge_fractions.T) / FULL_EDGE_FRACTION, 1)
        np.fill_diagonal(affinity, 0)
        target, source = np.unravel_index(affinity.argmax(), affinity.shape)
        if affinity[target, source] < MIN_MERGE_AFFINITY:
            return assignments
        sums[target] += sums[source]
        edge_counts[target] += edge_counts[source]
        edge_counts[:, target] += edge_counts[:, source]
        edge_counts[source] = edge_counts[:, source] = 0
        assignments[assignments == source] = target


def _sum_by_index(points: np.ndarray, indices: np.ndarray, count: int) -> np.ndarray:
    """Return [count, D]: the sum of the `points` [N, D] that have each value of `indices` [N]."""
    sums = np.zeros((count, points.shape[1]))
    np.add.at(sums, indices, points)
    return sums
