"""The OOD detectors that are read from a run directory."""

import numpy as np
from sklearn.metrics import roc_auc_score

from ds3l_fast.runs.pool import read_detectors
from tests.support.sheets import get_true_label


def test_softmax_detector_is_largest_class_probability(photo_run):
    run = photo_run[1]
    scores = run.scores()
    softmax = read_detectors(run, scores)["softmax"]
    np.testing.assert_allclose(softmax, run.embedding_table.top_probabilities[run.embedding_table.in_pool, 0])
    is_seen = [get_true_label(row["id"]) != "yellow" for row in scores]
    signed_confidence = [row["confidence"] * (-1 if row["unseen"] else 1) for row in scores]
    assert roc_auc_score(is_seen, signed_confidence) > 0.9
    assert all(row["confidence"] < value for row, value in zip(scores, softmax, strict=True) if not row["unseen"])
