"""The warning about collapsed pool weights."""

import pytest

from ds3l_fast.core.settings import Settings
from ds3l_fast.solvers.iterative.monitoring import find_current_warnings


@pytest.mark.parametrize(("mean", "expected"), [(0.5, []), (1e-4, ["collapsed"])])
def test_collapsed_weights_cause_warning(mean, expected):
    history = [
        {"step": step, "unlabeled_loss": 1, "weight_mean": mean, "weight_spread": mean / 2}
        for step in range(900, 1000, 10)
    ]
    assert [text.split()[3] for text in find_current_warnings(history, Settings())] == expected
