"""Cosine geometry in NumPy, for the commands that read a saved embedding and must start without importing torch."""

import numpy as np

CHUNK_SIZE = 1024
SMOOTHING_NEIGHBOR_COUNT = 10


def normalize_rows(embedding: np.ndarray, *, center: bool = False) -> np.ndarray:
    """Return the rows of `embedding` [N, D] with unit length, in float32.

    With `center`, the mean row is subtracted first. Features after a ReLU need that, as all their cosines are high.
    """
    points = embedding.astype(np.float32)
    if center:
        points -= points.mean(0)
    return points / (np.linalg.norm(points, axis=1, keepdims=True) + 1e-12)


def sample_rows(rows: np.ndarray, max_count: int, seed: int) -> np.ndarray:
    """Return `rows`, or a sorted sample of `max_count` of them, drawn with `seed`, if there are more."""
    if len(rows) <= max_count:
        return rows
    return np.sort(np.random.default_rng(seed).choice(rows, max_count, replace=False))


def find_nearest_indices(points: np.ndarray, nodes: np.ndarray, count: int) -> np.ndarray:
    """Return [N, count]: the unordered indices of the `nodes` [M, D] most similar to each of `points` [N, D]."""
    count = min(count, len(nodes))
    chunks = (points[start : start + CHUNK_SIZE] @ nodes.T for start in range(0, len(points), CHUNK_SIZE))
    return np.concatenate([np.argpartition(chunk, -count)[:, -count:].copy() for chunk in chunks])


def smooth_with_neighbors(points: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Return [N, D]: each of `points` averaged with the mean of its nearest `nodes` [M, D], with unit length."""
    indices = find_nearest_indices(points, nodes, min(SMOOTHING_NEIGHBOR_COUNT, max(len(nodes) // 8, 1)))
    return normalize_rows(points + sum(nodes[column] for column in indices.T) / indices.shape[1])
