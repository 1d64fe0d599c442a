"""The expected open-set accuracy of a pool, and whether the held-out labels support that estimate."""

from typing import NamedTuple

import numpy as np
from scipy.special import bdtrc, betaincinv

MIN_HELD_OUT_COUNT = 8
# The estimate errs like a mean of independent checks. Their number is limited by each of these, and by the solver.
CHECKS_PER_LABEL, CHECKS_PER_POOL_IMAGE = 1.0, 0.25
RANGE_QUANTILES = (0.05, 0.95)


class HeldOutAccuracy(NamedTuple):
    """Closed-set accuracy on labels that the model was not fitted to."""

    accuracy: float
    chance_accuracy: float  # the accuracy of predictions that ignore the image
    label_count: int

    @property
    def is_near_chance(self) -> bool:
        """Whether Cohen's kappa is under 0.1, or is under 0.5 and not significant at the 5% level."""
        if self.label_count < 4 or self.chance_accuracy == 1:
            return False
        kappa = (self.accuracy - self.chance_accuracy) / (1 - self.chance_accuracy)
        p_value = bdtrc(round(self.accuracy * self.label_count) - 1, self.label_count, self.chance_accuracy)
        return kappa < 0.1 or bool(kappa < 0.5 and p_value > 0.05)


class PoolAccuracy(NamedTuple):
    """`pool_accuracy` in result.json. The numbers are None if `unknown_reason` is set."""

    expected: float | None
    low: float | None
    high: float | None
    unknown_reason: str | None = None


NO_CLASS_ACCURACY = PoolAccuracy(None, None, None, "no class is labeled")


def compute_held_out_accuracy(probabilities: np.ndarray, labels: np.ndarray) -> HeldOutAccuracy:
    """Score out-of-fold `probabilities` [n, C] against `labels` [n]. Negative labels are ignored."""
    predictions, labels = probabilities[labels >= 0].argmax(1), labels[labels >= 0]
    if not len(labels):
        return HeldOutAccuracy(0.0, 0.0, 0)
    num_classes = probabilities.shape[1]
    frequencies = [np.bincount(classes, minlength=num_classes) / len(labels) for classes in (predictions, labels)]
    return HeldOutAccuracy(float((predictions == labels).mean()), float(np.dot(*frequencies)), len(labels))


def estimate_pool_accuracy(
    confidence: np.ndarray, is_labeled: np.ndarray, held_out: HeldOutAccuracy, max_check_count: int
) -> PoolAccuracy:
    """Return the mean `confidence` with a 90% range.

    The range is that of a beta distribution whose variance sums the calibration error, which shrinks with the number
    of held-out labels, and the sampling error of a small pool.

    Args:
        confidence: [N], of each pool image.
        is_labeled: [N] bool. The user's own labels count as correct.
        held_out: The accuracy on held-out labels.
        max_check_count: The solver's `max_check_count`.
    """
    if is_labeled.all():
        return PoolAccuracy(1.0, 1.0, 1.0)
    if held_out.is_near_chance:
        return PoolAccuracy(None, None, None, "the accuracy on held-out labels is near chance")
    if held_out.label_count < MIN_HELD_OUT_COUNT:
        reason = f"{held_out.label_count} labels could be held out, and an estimate needs {MIN_HELD_OUT_COUNT}"
        return PoolAccuracy(None, None, None, reason)
    mean = float(confidence[~is_labeled].mean(dtype=np.float64))
    limits = CHECKS_PER_LABEL * held_out.label_count, CHECKS_PER_POOL_IMAGE * len(confidence), max_check_count
    check_count = 1 / sum(1 / limit for limit in limits)
    low, high = betaincinv(mean * check_count + 0.5, (1 - mean) * check_count + 0.5, RANGE_QUANTILES)
    labeled_fraction = float(is_labeled.mean())
    estimates = mean, min(float(low), mean), max(float(high), mean)
    expected, low, high = (labeled_fraction + (1 - labeled_fraction) * value for value in estimates)
    return PoolAccuracy(expected, low, high)
