"""The drift test on new images, and its warning in `predict`."""

import numpy as np
import pytest

from ds3l_fast import Run, predict
from ds3l_fast.analysis.drift import DriftMonitor, fit_drift_reference
from tests.support.images import write_image

CLASS_MEANS = np.random.default_rng(0).normal(size=(6, 32))


def sample_outputs(rng, classes, frame_count=1):
    """Return embeddings and seen scores. Classes 3 and 4 are in the pool but unseen, and class 5 is accepted."""
    embedding = np.repeat(CLASS_MEANS[classes] + rng.normal(size=(len(classes), 32)), frame_count, 0)
    seen_score = np.repeat(rng.normal(np.where(np.isin(classes, (3, 4)), -2, 2)), frame_count)
    return embedding + 0.05 * rng.normal(size=embedding.shape), seen_score


def detect_drift(reference, embedding, seen_score):
    monitor = DriftMonitor(reference)
    for start in range(0, len(embedding), 64):
        monitor.update(embedding[start : start + 64], seen_score[start : start + 64])
    return monitor.describe_drift() is not None


@pytest.mark.parametrize("frame_count", [1, 3])
def test_drift_alarm_is_rare_for_pool_like_batches_and_certain_for_new_class(frame_count):
    rng = np.random.default_rng(0)
    subjects = np.repeat(np.arange(400), frame_count)
    reference = fit_drift_reference(*sample_outputs(rng, rng.integers(5, size=400), frame_count), subjects)
    for size in 1, 3, 10, 30, 500:
        batches = (sample_outputs(rng, rng.integers(5, size=size), frame_count) for _ in range(60))
        assert sum(detect_drift(reference, *batch) for batch in batches) <= 1
    assert detect_drift(reference, *sample_outputs(rng, np.full(10, 5), frame_count))
    assert detect_drift(reference, *sample_outputs(rng, np.repeat([0, 1, 2, 3, 4, 5, 5], 50), frame_count))


def test_predict_warns_only_for_unfamiliar_images(photo_run, tmp_path, capsys):
    root, run = photo_run
    for index in range(20):
        write_image(tmp_path / f"{index}.png", (250, 250, 250) if index % 2 else (5, 5, 5), index)
    predict(run, [root / "test", root / "unlabeled"])
    assert "unlike" not in capsys.readouterr().err
    predict(Run(run.path), tmp_path)
    assert "look unlike the pool" in capsys.readouterr().err
