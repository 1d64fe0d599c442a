"""The detection of wrong labels from out-of-fold probabilities."""

import numpy as np
import pytest
from scipy.special import softmax

from ds3l_fast.analysis.label_issues import find_label_issues
from ds3l_fast.core.labels import UNSEEN
from ds3l_fast.solvers.closed_form.fitting import fit
from tests.support.features import NUM_SEEN, compute_open_set_accuracy, make_dataset


@pytest.mark.parametrize("logit_scale", [0.5, 2, 8])
@pytest.mark.parametrize("num_classes", [3, 30])
def test_issues_are_rare_in_clean_labels_and_mostly_real_in_noisy_ones(logit_scale, num_classes):
    rng, labels = np.random.default_rng(0), np.arange(600) % num_classes
    logits = rng.normal(size=(600, num_classes)) + np.log(num_classes + 4) * np.eye(num_classes)[labels]
    probabilities = softmax(logit_scale * logits, 1)
    assert (probabilities.argmax(1) != labels).mean() > 0.06  # so reporting each disagreement would fail
    assert len(find_label_issues(probabilities, labels).rows) < 0.03 * 600
    labels[:60] = (labels[:60] + rng.integers(1, num_classes, 60)) % num_classes
    is_real = find_label_issues(probabilities, labels).rows < 60
    assert is_real.mean() >= 0.5 and is_real.sum() >= 20


def test_negative_labels_are_ignored():
    probabilities = np.array([[0.99, 0.01]] * 10 + [[0.01, 0.99]] * 10 + [[1.0, 0.0]] * 2)
    issues = find_label_issues(probabilities, np.array([0] * 10 + [1] * 10 + [UNSEEN, 1]))
    assert issues.rows.tolist() == [21] and issues.suggested_labels.tolist() == [0]


def test_single_class_has_no_issues():
    assert not len(find_label_issues(np.ones((5, 1)), np.zeros(5, int)).rows)


def test_flipped_labels_are_found_and_do_not_degrade_fit():
    features, labels, truth = make_dataset((10, 10, 10))
    flipped_rows = [0, 10, 20]
    labels[flipped_rows] = (labels[flipped_rows] + 1) % NUM_SEEN
    result = fit(features, labels, NUM_SEEN)
    issues = find_label_issues(result.out_of_fold.probabilities.numpy(), labels[result.out_of_fold.rows].numpy())
    assert sorted(issues.rows) == flipped_rows and issues.suggested_labels.tolist() == truth[issues.rows].tolist()
    assert compute_open_set_accuracy(result, truth) > 0.95
