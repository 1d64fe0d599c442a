"""A user's label overrides the model's output."""

import numpy as np

from ds3l_fast.core.labels import UNLABELED, UNSEEN
from ds3l_fast.labels.overrides import apply_user_labels


def test_only_labeled_images_change():
    labels = np.array([UNLABELED, 0, 0, UNSEEN, UNSEEN])
    model_scores = np.float32([-0.25, -3, 4, 3, -4])
    prediction, confidence, seen_score = apply_user_labels(labels, np.full(5, 2), np.float32([0.5] * 5), model_scores)
    assert prediction.tolist() == [2, 0, 0, 2, 2]
    assert confidence.tolist() == [0.5, 1, 1, 1, 1]
    assert seen_score.tolist() == [-0.25, 1, 4, -1, -4]
    assert confidence.dtype == seen_score.dtype == np.float32  # scores.csv prints the shortest float32 form
