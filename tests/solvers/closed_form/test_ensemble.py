"""The closed-form solver's guard: the ensemble of the DS3L head and the supervised head."""

import numpy as np
import torch

from ds3l_fast.core.labels import UNSEEN
from ds3l_fast.solvers.closed_form.ensemble import HeldOutLogits, fit_ensemble_weights
from ds3l_fast.solvers.closed_form.fitting import ClosedFormOptions, ValidationSet, fit, refit
from tests.support.features import (
    NUM_SEEN,
    compute_test_accuracy,
    fit_default_dataset,
    make_dataset,
    repeat_classes,
    sample_features,
)


def test_ensemble_retains_gain_from_pool_and_estimates_its_accuracy():
    classes, accuracies = repeat_classes(300, 300, 300), []
    for seed in range(6):
        features, labels, _ = make_dataset((2, 2, 2), (120,) * 4, seed, noise=1.6)
        guarded = fit(features, labels, NUM_SEEN)
        baseline = fit(features, labels, NUM_SEEN, ClosedFormOptions(use_pool=False))
        unguarded = refit(guarded.embedding_index, labels, NUM_SEEN, ClosedFormOptions(guard=False))
        test_accuracies = [compute_test_accuracy(result, classes, 1.6) for result in (baseline, unguarded, guarded)]
        accuracies.append([*test_accuracies, guarded.model_selection.selected_accuracy])
    supervised, ds3l, ensemble, estimate = np.transpose(accuracies)
    assert (ensemble - supervised).mean() >= 0.8 * (ds3l - supervised).mean() > 0.02
    assert (ensemble - supervised).min() > -0.01
    assert abs(estimate.mean() - ensemble.mean()) < 0.1


def test_inaccurate_head_gets_low_weight():
    labels = torch.arange(60) % NUM_SEEN
    correct, incorrect = 4 * torch.eye(NUM_SEEN)[labels], 8 * torch.eye(NUM_SEEN)[labels.roll(1)]
    assert fit_ensemble_weights(HeldOutLogits(incorrect, correct, labels), None).ds3l_weight <= 0.1
    assert fit_ensemble_weights(HeldOutLogits(correct, incorrect, labels), None).ds3l_weight >= 0.9


def test_ensemble_is_evaluated_on_seen_validation_images():
    _, labels, _, result = fit_default_dataset()
    classes = repeat_classes(10, 10, 10, 10)
    validation = ValidationSet(sample_features(classes, 1), classes.where(classes < NUM_SEEN, UNSEEN))
    selection = refit(
        result.embedding_index, labels, NUM_SEEN, ClosedFormOptions(validation=validation)
    ).model_selection
    assert (selection.held_out_source, selection.image_count, selection.selected_accuracy) == ("val", 30, 1)
