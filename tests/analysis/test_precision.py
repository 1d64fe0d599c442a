"""Confidence thresholds that reach a target precision."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ds3l_fast.analysis import precision
from ds3l_fast.analysis.precision import (
    ERROR_MARGIN,
    AuditSample,
    certify_threshold,
    compute_expected_threshold,
    estimate_sample_size,
)


@given(st.lists(st.integers(0, 64), min_size=1, max_size=40), st.integers(1, 64))
def test_expected_threshold_selects_largest_feasible_set(numerators, target):
    confidence, target = np.array(numerators) / 64, target / 64
    errors = ERROR_MARGIN * (1 - confidence)
    feasible = [value for value in confidence if errors[confidence >= value].mean() <= 1 - target]
    assert compute_expected_threshold(confidence, target) == min(feasible, default=np.inf)


def measure_certification(error_scale, sample_size, for_new_images=False):
    """Return the rate of thresholds that miss precision 0.95, and the mean coverage, over 300 samples."""
    rng = np.random.default_rng(0)
    confidence = 1 - rng.beta(0.3, 4, 3000)
    is_correct = rng.random(3000) > error_scale * (1 - confidence)
    miss_count, coverage = 0, 0.0
    for _ in range(300):
        rows = rng.choice(3000, sample_size, replace=for_new_images)
        sample = AuditSample(confidence[rows], is_correct[rows])
        if (threshold := certify_threshold(confidence, sample, 0.95, for_new_images=for_new_images)) is not None:
            miss_count += is_correct[confidence >= threshold].mean() < 0.95
            coverage += (confidence >= threshold).mean()
    return miss_count / 300, coverage / 300


@pytest.mark.parametrize("for_new_images", [False, True])
@pytest.mark.parametrize(("error_scale", "min_coverage"), [(1, 0.7), (4, 0.4)])
def test_certified_threshold_holds_for_overconfident_model(error_scale, min_coverage, for_new_images):
    miss_rate, coverage = measure_certification(error_scale, 500, for_new_images)
    assert miss_rate <= 0.05 and coverage > min_coverage


def test_certification_check_detects_loose_significance_level(monkeypatch):
    monkeypatch.setattr(precision, "ALPHA", 0.5)
    assert measure_certification(4, 500)[0] > 0.05


def test_estimated_sample_size_suffices_without_errors():
    confidence = np.linspace(0.9, 1, 5000)

    def make_sample(size, error_period=None):
        is_correct = np.ones(size, bool) if error_period is None else np.arange(size) % error_period > 0
        return AuditSample(confidence[np.linspace(0, 4999, size).astype(int)], is_correct)

    size = estimate_sample_size(confidence, make_sample(50), 0.98)
    assert certify_threshold(confidence, make_sample(size), 0.98) == 0.9
    assert certify_threshold(confidence, make_sample(int(0.9 * size)), 0.98) is None
    assert estimate_sample_size(confidence, make_sample(50, error_period=5), 0.98) is None
