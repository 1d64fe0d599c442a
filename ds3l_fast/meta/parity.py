"""The statistical comparison of an optimized computation with its eager reference.

In bfloat16, rounding flips some ReLUs, which changes one batch's gradient as much as a missing term would. So both
computations run several times from randomly perturbed parameters, and their means are compared. Rounding error
averages out of the means, and a systematic error does not.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

ACCELERATOR_TRIAL_COUNT = 8
CPU_TRIAL_COUNT = 3
# limit = TOLERANCE + ROUNDING_ERROR_FACTOR * rounding_error
TOLERANCE = 0.05
ROUNDING_ERROR_FACTOR = 2

Quantities = dict[str, Tensor]


class ParityResult(NamedTuple):
    """The relative error of one quantity's mean."""

    quantity: str
    error: float  # of the optimized step against the reference step
    rounding_error: float  # of the reference step against itself under other perturbations

    @property
    def limit(self) -> float:
        return TOLERANCE + ROUNDING_ERROR_FACTOR * self.rounding_error

    @property
    def passed(self) -> bool:
        return self.error <= self.limit  # false for NaN

    def __str__(self) -> str:
        return f"the {self.quantity} differs from the reference by {self.error:.0%}, over the limit of {self.limit:.0%}"


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return ||actual - expected|| / ||expected||, computed in float64."""
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def get_trial_count(device: torch.device) -> int:
    return CPU_TRIAL_COUNT if device.type == "cpu" else ACCELERATOR_TRIAL_COUNT


def compare_means(run_trial: Callable[[], Iterator[Quantities]], trial_count: int) -> list[ParityResult]:
    """Return the error of each finite, nonzero quantity over `trial_count` calls of `run_trial`.

    `run_trial` yields the optimized quantities, the reference's from the same parameters, and the reference's from
    other perturbed parameters.
    """
    sums: list[Any] = [Counter(), Counter(), Counter()]
    for _ in range(trial_count):
        for totals, quantities in zip(sums, run_trial(), strict=True):
            totals.update(quantities)
    actual, expected, control = sums
    return [
        ParityResult(name, compute_relative_error(actual[name], total), compute_relative_error(control[name], total))
        for name, total in expected.items()
        if total.isfinite().all() and total.any()
    ]
