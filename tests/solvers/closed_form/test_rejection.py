"""Which images the closed-form solver rejects, in clean, skewed, tiny and out-of-distribution pools."""

import numpy as np
import pytest
import torch

from ds3l_fast.core.labels import UNSEEN
from ds3l_fast.solvers.closed_form.fitting import fit, refit
from ds3l_fast.solvers.closed_form.model import predict
from tests.support.features import (
    CENTERS,
    NUM_SEEN,
    append_unlabeled,
    compute_fraction,
    compute_open_set_accuracy,
    fit_default_dataset,
    make_dataset,
    repeat_classes,
    sample_features,
)


def test_classes_absent_from_pool_are_rejected():
    _, seen_score = predict(fit_default_dataset()[3].model, sample_features(torch.arange(10, 60), 1))
    assert compute_fraction(seen_score < 0) > 0.85


@pytest.mark.parametrize(("label_count", "min_rejected_fraction"), [(2, 0.85), (3, 0.95)])
def test_pool_of_only_unseen_classes_is_rejected(label_count, min_rejected_fraction):
    datasets = [make_dataset((label_count,) * NUM_SEEN, (0, 0, 0, 80, 80, 80), seed) for seed in range(3)]
    results = [fit(dataset.features, dataset.labels, NUM_SEEN) for dataset in datasets]
    fractions = [compute_fraction(result.unseen[label_count * NUM_SEEN :]) for result in results]
    assert np.mean(fractions) >= min_rejected_fraction


def test_pool_of_only_unseen_classes_keeps_new_seen_images_accepted():
    result = fit(*make_dataset((5,) * NUM_SEEN, (0, 0, 0, 300, 300, 300))[:2], NUM_SEEN)
    assert compute_fraction(predict(result.model, sample_features(repeat_classes(30, 30, 30), 1))[1] < 0) < 0.1


@pytest.mark.parametrize("label_count", [1, 2, 3])
def test_pool_of_only_seen_classes_is_accepted(label_count):
    datasets = [make_dataset((label_count,) * NUM_SEEN, (80, 80, 80), seed) for seed in range(3)]
    results = [fit(dataset.features, dataset.labels, NUM_SEEN) for dataset in datasets]
    assert np.mean([compute_fraction(result.unseen) for result in results]) <= 0.1


@pytest.mark.parametrize("unseen_count", [0, 30])
def test_dominant_class_is_accepted(unseen_count):
    features, labels, truth = make_dataset(pool=(400, 20, 10, unseen_count))
    result = fit(features, labels, NUM_SEEN)
    assert compute_fraction(result.unseen[truth == 0]) < 0.12 and compute_open_set_accuracy(result, truth) > 0.88


@pytest.mark.parametrize("is_labeled", [False, True])
def test_extreme_features_are_rejected_unless_labeled_as_class(is_labeled):
    features, labels, _ = make_dataset(pool=(60, 60, 60))
    outliers = sample_features(repeat_classes(8), 1) + 4 * CENTERS[0]  # like blank frames, in a seen class's direction
    features, labels = append_unlabeled(features, labels, outliers)
    if is_labeled:
        labels[-2:] = NUM_SEEN
    assert (fit(features, labels, NUM_SEEN + is_labeled).unseen[-8:] != is_labeled).all()


def test_shifted_images_of_seen_class_are_rejected():
    result = fit(*make_dataset(pool=(24,) * 3)[:2], NUM_SEEN)
    shifted = sample_features(repeat_classes(20), seed=1) + 1.2 * CENTERS[30]
    assert (predict(result.model, shifted)[1] < 0).all()


def test_unseen_labels_cause_rejection_of_similar_images():
    features, labels, truth = make_dataset((1, 1, 1), (60, 60, 60))
    features, labels = append_unlabeled(features, labels, sample_features(repeat_classes(20), 1) + 0.6 * CENTERS[9])
    labels[-3:] = 0
    before = fit(features, labels, NUM_SEEN)
    labels[-3:] = UNSEEN
    after = refit(before.embedding_index, labels, NUM_SEEN)
    assert compute_fraction(before.unseen[-20:]) < 0.5 and compute_fraction(after.unseen[-20:]) > 0.9
    assert compute_fraction(after.unseen[: len(truth)]) < 0.05


def test_tiny_pool_has_low_confidence():
    features, labels, _ = make_dataset((2, 2), (1, 1, 1))
    assert fit(features, labels, 2).confidence[-1] < 0.8


def test_single_class_is_separated_from_unseen_classes():
    features, labels, truth = make_dataset((8,), (40, 40, 40))
    assert compute_open_set_accuracy(fit(features, labels, 1), truth, 1) > 0.85
