"""OOD detection metrics."""

import pytest

from ds3l_fast.ood.metrics import compute_ood_metrics


def test_metrics_match_worked_example():
    actual = {
        name: values["score"] for name, values in compute_ood_metrics([1, 1, 0, 0], {"score": [4, 2, 3, 1]}).items()
    }
    assert actual == pytest.approx({"auc": 0.75, "aupr": 5 / 6, "fpr95": 0.5})


def test_metrics_are_none_without_unseen_images():
    assert compute_ood_metrics([1, 1], {"score": [1, 2]})["auc"] is None
