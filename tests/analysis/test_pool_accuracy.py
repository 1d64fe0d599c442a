"""The expected accuracy of a pool, and the near-chance warning."""

import numpy as np
import pytest

from ds3l_fast import train
from ds3l_fast.analysis.pool_accuracy import HeldOutAccuracy, compute_held_out_accuracy, estimate_pool_accuracy
from ds3l_fast.reports.summary import format_summary
from tests.support.images import CLASS_COLORS, SMALL_RUN, write_image


def test_accuracy_range_narrows_with_labels_and_is_unknown_without_them():
    confidence, is_labeled = np.full(1000, 0.8), np.zeros(1000, bool)
    few, many, too_few = (
        estimate_pool_accuracy(confidence, is_labeled, HeldOutAccuracy(0.9, 0.2, count), 100) for count in (20, 400, 5)
    )
    assert few.low < many.low < many.expected == pytest.approx(0.8) and few.high > many.high > 0.8
    assert too_few.expected is None and "5 labels" in too_few.unknown_reason


@pytest.mark.parametrize(("num_classes", "label_count"), [(2, 20), (6, 30), (100, 500)])
def test_near_chance_separates_random_from_informative_predictions(num_classes, label_count):
    rng, labels = np.random.default_rng(0), np.arange(label_count) % num_classes

    def measure_alarm_rate(signal):
        trials = rng.normal(size=(100, label_count, num_classes)) + signal * np.eye(num_classes)[labels]
        return np.mean([compute_held_out_accuracy(trial, labels).is_near_chance for trial in trials])

    assert measure_alarm_rate(0) > 0.9 and measure_alarm_rate(2) < 0.05


def test_majority_class_predictions_are_near_chance():
    assert compute_held_out_accuracy(np.tile([0.9, 0.1], (100, 1)), np.repeat([0, 1], [90, 10])).is_near_chance


def test_shuffled_labels_warn_and_leave_accuracy_unknown(photos, tmp_path):
    for index in range(24):
        write_image(
            photos / f"shuffled/{index // 3 % 2}/{index}.png", list(CLASS_COLORS.values())[index % 3], 2000 + index
        )
    run = train(photos, labeled=photos / "shuffled", out=tmp_path / "run", **SMALL_RUN | {"steps": 4})
    assert any("near chance" in warning and "Likely causes" in warning for warning in run.result["warnings"])
    assert format_summary(run).startswith("Expected accuracy: not known")


def test_expected_accuracy_of_run_is_mean_confidence(photo_run):
    estimate, scores = photo_run[1].result["pool_accuracy"], photo_run[1].scores()
    assert estimate["expected"] == pytest.approx(np.mean([row["confidence"] for row in scores]))
