"""Progress estimates, on a fake clock."""

from ds3l_fast.core.progress import ProgressEstimator


def test_each_phase_is_estimated_by_its_own_rate():
    estimator = ProgressEstimator(1000, "steps", ("warmup", 200))
    estimator.format_status(1, now=0)
    assert estimator.format_status(101, now=10) == "101/1,000  10.0 steps/s  0:00:10 left in the warmup"
    assert estimator.format_status(201, now=50) == "201/1,000"
    assert estimator.format_status(211, now=60) == "211/1,000  1.0 steps/s  0:13:09 left"
