"""Statistics of a random sample drawn without replacement from a finite population."""

import math
from statistics import NormalDist

Z_95 = NormalDist().inv_cdf(0.975)


def compute_wilson_interval(success_count: int, sample_size: int, population_size: int) -> tuple[float, float]:
    """Return Wilson's 95% interval for the population's fraction of successes, with finite-population correction."""
    fraction = success_count / sample_size
    scaled_z_squared = Z_95**2 * (population_size - sample_size) / max(population_size - 1, 1) / sample_size
    center = (fraction + scaled_z_squared / 2) / (1 + scaled_z_squared)
    radius = math.sqrt(scaled_z_squared * fraction * (1 - fraction) + scaled_z_squared**2 / 4) / (1 + scaled_z_squared)
    # The bounds that hold whatever the unsampled items are.
    minimum, maximum = success_count / population_size, 1 - (sample_size - success_count) / population_size
    return min(max(center - radius, minimum), fraction), max(min(center + radius, maximum), fraction)


def compute_hypergeometric_tail(min_count: int, sample_size: int, marked_count: int, population_size: int) -> float:
    """Return the probability that a random sample holds at least `min_count` of the `marked_count` marked items."""
    unmarked_count = population_size - marked_count
    counts = range(max(min_count, sample_size - unmarked_count), min(sample_size, marked_count) + 1)
    log_total = _compute_log_binomial(population_size, sample_size)
    log_combinations = (
        _compute_log_binomial(marked_count, count) + _compute_log_binomial(unmarked_count, sample_size - count)
        for count in counts
    )
    return sum(math.exp(log_count - log_total) for log_count in log_combinations)


def _compute_log_binomial(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
