"""Importance weights of labels that are no random sample of their class."""

import pytest
import torch

from ds3l_fast.solvers.closed_form.fitting import fit, refit
from ds3l_fast.solvers.closed_form.labeled_set import build_labeled_set
from tests.support.features import CENTERS, NUM_SEEN, compute_open_set_accuracy, fit_default_dataset, make_dataset

ATYPICAL_ROWS, CORRECTED_ROWS = slice(15, 95), slice(15, 55)


def make_dataset_with_atypical_mode(seed):
    """Return a dataset in which ATYPICAL_ROWS are a second mode of class 0, with no label."""
    dataset = make_dataset(pool=(150,) * NUM_SEEN, seed=seed)
    dataset.features[ATYPICAL_ROWS] += CENTERS[9]
    return dataset


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("reuse_index", [False, True], ids=["fit", "refit"])
def test_corrections_in_atypical_mode_keep_typical_images_accepted(seed, reuse_index):
    features, labels, truth = make_dataset_with_atypical_mode(seed)
    corrected = labels.clone()
    corrected[CORRECTED_ROWS] = truth[CORRECTED_ROWS]
    if reuse_index:
        result = refit(fit(features, labels, NUM_SEEN).embedding_index, corrected, NUM_SEEN)
    else:
        result = fit(features, corrected, NUM_SEEN)
    assert compute_open_set_accuracy(result, truth) > 0.98


def test_random_labels_keep_most_of_their_weight():
    _, labels, _, result = fit_default_dataset()
    labeled, _ = build_labeled_set(result.embedding_index, labels, NUM_SEEN)
    assert torch.all((labeled.weights > 0.6) & (labeled.weights <= 1))
