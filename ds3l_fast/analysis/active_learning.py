"""Active learning: selects the images to label next, by uncertainty-weighted facility location."""

import heapq
from typing import NamedTuple

import numpy as np

from ds3l_fast.analysis.similarity import normalize_rows, sample_rows, smooth_with_neighbors

MAX_SAMPLE_SIZE = 3000  # a larger pool is represented by a sample of this size
KERNEL_CONCENTRATION = 2.0  # one image covers another by exp(KERNEL_CONCENTRATION * (cosine - 1))
MIN_IMPORTANCE = 0.1  # an image's importance is this plus its uncertainty
PROBABILITY_EXPONENT = 0.7  # an inverse temperature, because a fitted head is confident about most images
# The texts are written into suggestion sheets, and `audit` recognizes a sheet by them.
REASONS = {
    "rejected": "Typical of images that were set aside. It may show a new class",
    "uncertain": "Typical of images that lie between classes",
    "uncovered": "Typical of images that no label is close to",
}


class QuerySelection(NamedTuple):
    rows: np.ndarray  # [queries], by descending gain
    reasons: list[str]  # keys of REASONS
    coverage_counts: np.ndarray  # [queries]: the estimated number of images nearer to it than to any label or query


def select_queries(
    embedding: np.ndarray,
    probabilities: np.ndarray,
    is_rejected: np.ndarray,
    is_labeled: np.ndarray,
    count: int,
    *,
    duplicate_of: np.ndarray | None = None,
    seed: int = 0,
) -> QuerySelection:
    """Greedily select the images that best cover those which are uncertain and far from every label.

    Args:
        embedding: [N, D].
        probabilities: [N, K], of all classes or of the K likeliest.
        is_rejected: [N] bool. A rejected image has the maximum uncertainty.
        is_labeled: [N] bool. A labeled image is never selected.
        count: The maximum number of queries.
        duplicate_of: [N], an earlier row or -1. A duplicate is never selected, nor is the original of a labeled one.
        seed: Seeds the sample of a large pool.
    """
    is_eligible = ~is_labeled
    if duplicate_of is not None:
        is_eligible &= duplicate_of < 0
        is_eligible[duplicate_of[is_labeled & (duplicate_of >= 0)]] = False
    rows = sample_rows(np.flatnonzero(is_eligible), max(MAX_SAMPLE_SIZE, count), seed)
    if not len(rows) or count < 1:
        return QuerySelection(rows[:0], [], rows[:0])
    targets = sample_rows(np.arange(len(rows)), MAX_SAMPLE_SIZE, seed)
    points = normalize_rows(embedding[np.concatenate([rows, np.flatnonzero(is_labeled)])], center=True)
    points = smooth_with_neighbors(points, points[targets])
    candidates, labeled_points = points[: len(rows)], points[len(rows) :]

    uncertainty = np.where(is_rejected[rows], 1, _compute_uncertainty(probabilities[rows]))
    importance = (MIN_IMPORTANCE + uncertainty[targets]).astype(np.float32)
    selected, nearest_query = _maximize_coverage(candidates, candidates[targets], labeled_points, importance, count)
    sample_counts = np.bincount(nearest_query[nearest_query >= 0], minlength=len(selected))
    coverage_counts = np.maximum((sample_counts * is_eligible.sum() / len(targets)).round(), 1).astype(np.int64)
    reasons = [
        "rejected" if is_rejected[rows[index]] else "uncertain" if uncertainty[index] > 0.5 else "uncovered"
        for index in selected
    ]
    if not is_labeled.any():
        reasons = ["uncovered"] * len(selected)
    return QuerySelection(rows[selected], reasons, coverage_counts)


def _maximize_coverage(
    candidates: np.ndarray, targets: np.ndarray, labeled_points: np.ndarray, importance: np.ndarray, count: int
) -> tuple[list[int], np.ndarray]:
    """Lazy greedy facility location, starting from `labeled_points`. All points are unit rows.

    Returns:
        Up to `count` indices into `candidates`, and for each of `targets` the position in that list of the candidate
        that covers it best, or -1 if a labeled point does.
    """
    coverage = np.exp(KERNEL_CONCENTRATION * ((targets @ labeled_points.T).max(1, initial=-1) - 1))
    nearest_query = np.full(len(targets), -1)
    # The objective is submodular, so a stale gain is an upper bound, and few gains have to be recomputed.
    queue = [(-np.inf, candidate) for candidate in range(len(candidates))]
    selected: list[int] = []
    while queue and len(selected) < count:
        candidate = heapq.heappop(queue)[1]
        similarity = np.exp(KERNEL_CONCENTRATION * (targets @ candidates[candidate] - 1))
        gain = float(np.maximum(similarity - coverage, 0) @ importance)
        if queue and gain < -queue[0][0]:
            heapq.heappush(queue, (-gain, candidate))
            continue
        nearest_query[similarity > coverage] = len(selected)
        coverage = np.maximum(coverage, similarity)
        selected.append(candidate)
    return selected, nearest_query


def _compute_uncertainty(probabilities: np.ndarray) -> np.ndarray:
    """Return [N]: 1 minus the margin between the two largest of the tempered `probabilities` [N, K]."""
    if probabilities.shape[1] < 2:
        return np.zeros(len(probabilities))
    tempered = np.maximum(probabilities.astype(np.float32), 1e-12) ** PROBABILITY_EXPONENT
    second, first = np.partition(tempered, -2)[:, -2:].T
    return 1 - (first - second) / tempered.sum(1)
