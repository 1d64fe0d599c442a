"""The confidence interval and the tail probability that `audit` uses."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
from scipy.stats import hypergeom

from ds3l_fast.analysis.statistics import compute_hypergeometric_tail, compute_wilson_interval

TRIAL_COUNT = 20_000


@pytest.mark.parametrize("population_size", [500, 3000, 100_000])
def test_wilson_interval_has_95_percent_coverage(population_size):
    """Counts are discrete, so with any method a single sample size and accuracy can miss the nominal coverage."""
    rng, coverages = np.random.default_rng(0), []
    sample_sizes, accuracies = (20, 30, 50, 100, 200, 400), (0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.98)
    for sample_size, accuracy in product(sample_sizes, accuracies):
        correct_count = round(accuracy * population_size)
        draws = rng.hypergeometric(correct_count, population_size - correct_count, sample_size, TRIAL_COUNT)
        frequencies = Counter(draws.tolist())
        intervals = {count: compute_wilson_interval(count, sample_size, population_size) for count in frequencies}
        covered_count = sum(frequencies[count] for count, (low, high) in intervals.items() if low <= accuracy <= high)
        coverages.append(covered_count / TRIAL_COUNT)
    table = np.reshape(coverages, (len(sample_sizes), len(accuracies)))
    assert all(0.93 <= mean <= 0.98 for mean in (*table.mean(0), *table.mean(1)))
    assert table.min() > 0.91


@pytest.mark.parametrize("size", [500, 3000, 100_000])
def test_wilson_interval_of_whole_population_has_zero_width(size):
    assert compute_wilson_interval(400, size, size) == (400 / size, 400 / size)


@pytest.mark.parametrize(
    ("overlap", "sample_size", "marked_count", "population_size"),
    [(0, 5, 0, 9), (3, 20, 10, 90), (12, 12, 12, 90), (40, 80, 50, 90)],
)
def test_hypergeometric_tail_matches_scipy(overlap, sample_size, marked_count, population_size):
    expected = hypergeom.sf(overlap - 1, population_size, marked_count, sample_size)
    assert compute_hypergeometric_tail(overlap, sample_size, marked_count, population_size) == pytest.approx(expected)
