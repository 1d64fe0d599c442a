"""Tests whether a batch of new images looks unlike the pool. Needs only NumPy, so that `predict` starts quickly."""

import math
from typing import NamedTuple

import numpy as np

from ds3l_fast.analysis.similarity import normalize_rows, sample_rows

MAX_REFERENCE_COUNT, MIN_REFERENCE_COUNT = 2048, 20
NEIGHBOR_RANK = 5
DISTANCE_QUANTILES = (0.75, 0.9, 0.99)
# The null hypothesis allows this multiple of the pool's odds, or this much above its rate, because the model was fitted
# to the pool and not to the batch. Without that margin, any large batch would be significant.
TOLERATED_ODDS_RATIO = 2.0
TOLERATED_RATE_EXCESS = (*[0.1] * len(DISTANCE_QUANTILES), 0.2)  # by signal; only a new image is rejected for novelty
ALPHA = 0.005  # of each signal's test


class DriftReference(NamedTuple):
    """What the pool looks like. A signal is a per-image condition; see `_compute_signals`."""

    points: np.ndarray  # [references, dimensions] float16 embeddings, one per subject
    distance_limits: np.ndarray  # [len(DISTANCE_QUANTILES)]
    signal_rates: np.ndarray  # [signals]: the fraction of `points` that has each signal
    images_per_subject: np.ndarray  # [1]


def fit_drift_reference(embedding: np.ndarray, seen_score: np.ndarray, subjects: np.ndarray) -> DriftReference | None:
    """Summarize the pool, or return None if it has fewer than MIN_REFERENCE_COUNT subjects.

    Args:
        embedding: [N, dimensions].
        seen_score: [N].
        subjects: [N] integers that are equal for duplicates and for frames of one subject.
    """
    first_rows = np.unique(subjects, return_index=True)[1]
    if len(first_rows) < MIN_REFERENCE_COUNT:
        return None
    rows = sample_rows(first_rows, MAX_REFERENCE_COUNT, seed=0)
    points, seen_score = embedding[rows].astype(np.float16), seen_score[rows]
    distance = _compute_distance(points, normalize_rows(points), NEIGHBOR_RANK + 1)  # each point finds itself first
    limits = np.quantile(distance, DISTANCE_QUANTILES)
    signal_rates = _compute_signals(distance, seen_score, limits).mean(1)
    return DriftReference(points, limits, signal_rates, np.array([len(subjects) / len(first_rows)]))


class DriftMonitor:
    """Counts signals over a stream of batches, in constant memory."""

    def __init__(self, reference: DriftReference) -> None:
        self._reference, self._points = reference, normalize_rows(reference.points)
        self._image_count, self._signal_counts = 0, np.zeros(len(reference.signal_rates), np.int64)

    def update(self, embedding: np.ndarray, seen_score: np.ndarray) -> None:
        """Add images with `embedding` [N, dimensions] and `seen_score` [N]."""
        distance = _compute_distance(embedding, self._points, NEIGHBOR_RANK)
        self._signal_counts += _compute_signals(distance, seen_score, self._reference.distance_limits).sum(1)
        self._image_count += len(embedding)

    def describe_drift(self) -> str | None:
        """Return the most significant difference from the pool in words, or None if no signal is too frequent."""
        reference, reference_count = self._reference, len(self._points)
        if not self._image_count:
            return None
        rates = self._signal_counts / self._image_count
        odds = (reference.signal_rates * reference_count + 1) / ((1 - reference.signal_rates) * reference_count + 1)
        null_rates = 1 / (1 + 1 / (TOLERATED_ODDS_RATIO * odds))
        null_rates = np.maximum(null_rates, reference.signal_rates + TOLERATED_RATE_EXCESS)
        # Frames of one subject are not independent, and the pool's rates have a sampling error of their own.
        sample_size = 1 / (reference.images_per_subject[0] / self._image_count + 1 / reference_count)
        evidence = [sample_size * _compute_excess_divergence(*pair) for pair in zip(rates, null_rates, strict=True)]
        signal = int(np.argmax(evidence))
        if evidence[signal] < -math.log(ALPHA):  # Chernoff's bound on the binomial tail
            return None
        condition = ["are far from every pool image"] * len(DISTANCE_QUANTILES) + ["are rejected as unseen"]
        return (
            f"{self._signal_counts[signal]:,} of {self._image_count:,} ({rates[signal]:.0%}) {condition[signal]}, "
            f"against {reference.signal_rates[signal]:.0%} of the pool"
        )


def _compute_distance(embedding: np.ndarray, points: np.ndarray, rank: int) -> np.ndarray:
    """Return the [N] mean cosine distance from `embedding` to its NEIGHBOR_RANK last of `rank` nearest `points`."""
    similarity = np.partition(normalize_rows(embedding) @ points.T, -rank)[:, -rank:]
    return 1 - np.sort(similarity)[:, :NEIGHBOR_RANK].mean(1)


def _compute_signals(distance: np.ndarray, seen_score: np.ndarray, distance_limits: np.ndarray) -> np.ndarray:
    """Return [signals, N] bool: beyond each of `distance_limits`, and rejected."""
    return np.vstack([distance > distance_limits[:, None], seen_score < 0])


def _compute_excess_divergence(rate: float, null_rate: float) -> float:
    """Return KL(Bernoulli(`rate`) || Bernoulli(`null_rate`)), or 0 if `rate` is the lower one."""
    if rate <= null_rate:
        return 0.0
    return sum(p * math.log(p / q) for p, q in ((rate, null_rate), (1 - rate, 1 - null_rate)) if p)
