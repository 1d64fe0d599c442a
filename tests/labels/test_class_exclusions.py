"""Class exclusions condition an image's outcome."""

import numpy as np
import pytest

from ds3l_fast.labels.overrides import apply_class_exclusions


def test_excluded_class_gives_way_to_likelier_of_next_class_and_rejection():
    probabilities = np.tile([0.75, 0.25], (5, 1))
    seen_score = np.log([12, 1.5, 12, 12, 12])  # the odds of class 1 against rejection are a third of these
    exclusions = {0: [0], 1: [0], 2: [0, 1], 3: [1]}
    prediction, confidence, new_score = apply_class_exclusions(exclusions, probabilities, np.full(5, 0.7), seen_score)
    assert np.where(new_score < 0, -1, prediction).tolist() == [1, -1, -1, 0, 0]
    assert confidence == pytest.approx([4 / 5, 2 / 3, 1, 0.7, 0.7])
