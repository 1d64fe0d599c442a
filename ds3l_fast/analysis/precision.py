"""Confidence thresholds that reach a target precision: in expectation, or certified on a labeled random sample.

Precision is the fraction of correct outcomes among the images at or above the threshold, rejections included.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.stats import binom, hypergeom

ALPHA = 0.05  # the probability that a certified threshold misses its precision
ERROR_MARGIN = 1.9  # the error rate of one pool varies around the predicted rate by about this factor
GRID_SIZE = 50  # candidate thresholds, at evenly spaced quantiles of the pool's confidence
PRIOR_ROW_COUNT = 5  # shrinks a threshold's projected error rate toward that of the whole sample
START_ERROR_COUNTS = (0, 2, 6)  # a test sequence starts at the highest threshold that can pass with so many errors


class AuditSample(NamedTuple):
    confidence: np.ndarray  # [n]
    is_correct: np.ndarray  # [n] bool


class _Candidates(NamedTuple):
    """Each field is [thresholds], by descending threshold. Counts are of the images at or above the threshold."""

    threshold: np.ndarray
    pool_count: np.ndarray
    sample_count: np.ndarray
    error_count: np.ndarray  # in the sample


def compute_expected_threshold(confidence: np.ndarray, min_precision: float) -> float:
    """Return the lowest threshold at which the selected `confidence` [N] predicts a precision of `min_precision`.

    The predicted error rate is ERROR_MARGIN times the mean of `1 - confidence`. Returns infinity if no threshold
    qualifies.
    """
    values, counts = (array[::-1] for array in np.unique(confidence.astype(np.float64), return_counts=True))
    is_feasible = np.cumsum((1 - ERROR_MARGIN * (1 - values) - min_precision) * counts) >= 0
    return float(values[is_feasible][-1]) if is_feasible.any() else math.inf


def certify_threshold(
    confidence: np.ndarray, sample: AuditSample, min_precision: float, *, for_new_images: bool = False
) -> float | None:
    """Return the lowest threshold whose precision is at least `min_precision` with probability 1 - ALPHA.

    This is Learn then Test (Angelopoulos et al., 2021) with multi-start fixed-sequence testing. It does not assume
    that `confidence` is calibrated.

    Args:
        confidence: [N], of the whole pool. It alone fixes the candidate thresholds and their order.
        sample: A uniform sample of the pool, drawn without replacement.
        min_precision: The target, in (0, 1).
        for_new_images: Certify the distribution that the pool was drawn from, and not the finite pool.

    Returns:
        The threshold, or None if the sample certifies none.
    """
    candidates = _count_candidates(confidence, sample)
    return _test_candidates(candidates, min_precision, for_new_images)


def estimate_sample_size(
    confidence: np.ndarray, sample: AuditSample, min_precision: float, *, for_new_images: bool = False
) -> int | None:
    """Return the sample size at which `certify_threshold`, with the same arguments, would find a threshold.

    Assumes that further rows have the error rates of `sample`. Returns None if no size up to the whole pool would do.
    """
    candidates, size = _count_candidates(confidence, sample), len(sample.confidence)
    prior_errors = PRIOR_ROW_COUNT * (1 - sample.is_correct.mean())
    error_rate = (candidates.error_count + prior_errors) / (candidates.sample_count + PRIOR_ROW_COUNT)
    while size < len(confidence):
        size = min(size + max(size // 20, 1), len(confidence))
        sample_count = candidates.pool_count * size // len(confidence)
        projected = candidates._replace(sample_count=sample_count, error_count=np.round(error_rate * sample_count))
        if _test_candidates(projected, min_precision, for_new_images) is not None:
            return size
    return None


def _count_candidates(confidence: np.ndarray, sample: AuditSample) -> _Candidates:
    thresholds = np.unique(np.quantile(confidence, np.arange(GRID_SIZE) / GRID_SIZE, method="lower"))[::-1]
    populations = confidence, sample.confidence, sample.confidence[~sample.is_correct]
    counts = (len(values) - np.searchsorted(np.sort(values), thresholds) for values in populations)
    return _Candidates(thresholds, *counts)


def _test_candidates(candidates: _Candidates, min_precision: float, for_new_images: bool) -> float | None:
    """Test by descending threshold. A passed test forwards its significance level, and a failed one loses it."""
    thresholds, pool_count, sample_count, error_count = candidates

    def compute_p_values(error_count: np.ndarray | int, sample_count: np.ndarray) -> np.ndarray:
        if for_new_images:
            return binom.cdf(error_count, sample_count, 1 - min_precision)
        min_violating_errors = np.floor((1 - min_precision) * pool_count + 1e-9) + 1
        return hypergeom.cdf(error_count, pool_count, min_violating_errors, sample_count)

    # The starts must not depend on which rows were drawn, so they use the expected counts less a standard deviation.
    size, coverage = sample_count[-1], pool_count / pool_count[-1]
    std = np.sqrt(size * coverage * (1 - coverage) * max(1 - size / pool_count[-1], 0))
    planned_count = np.floor(size * coverage - std + 1e-9).clip(0)
    budgets = _allocate_significance(np.array([compute_p_values(k, planned_count) for k in START_ERROR_COUNTS]))
    p_values = compute_p_values(error_count, sample_count)
    certified, level = None, 0.0
    for threshold, p_value, budget in zip(thresholds.tolist(), p_values, budgets, strict=True):
        level += budget
        if p_value < level:
            certified = threshold
        else:
            level = 0.0
    return certified


def _allocate_significance(planned_p_values: np.ndarray) -> np.ndarray:
    """Split ALPHA among as many starts as can pass, and return each threshold's level.

    Args:
        planned_p_values: [len(START_ERROR_COUNTS), thresholds], the p-values at each of those error counts.
    """
    threshold_count = planned_p_values.shape[1]
    for start_count in range(len(planned_p_values), 0, -1):
        can_pass = planned_p_values[:start_count] < ALPHA / start_count
        if can_pass.any(1).all():
            return np.bincount(can_pass.argmax(1), minlength=threshold_count) * ALPHA / start_count
    return np.bincount([threshold_count - 1]) * ALPHA
