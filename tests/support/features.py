"""Synthetic multi-layer features with Gaussian classes, and metrics for the closed-form solver."""

from functools import cache
from typing import NamedTuple

import torch

from ds3l_fast.core.labels import UNLABELED, UNSEEN
from ds3l_fast.solvers.closed_form.fitting import fit
from ds3l_fast.solvers.closed_form.model import predict

LAYER_COUNT, WIDTH, NUM_SEEN = 3, 48, 3
CENTERS = torch.randn(400, LAYER_COUNT, WIDTH, generator=torch.Generator().manual_seed(1000))
CENTERS[:, 0] = 0  # the first layer is independent of the class


class FeatureDataset(NamedTuple):
    features: torch.Tensor
    labels: torch.Tensor
    truth: torch.Tensor


def repeat_classes(*counts):
    """Return `counts[0]` zeros, then `counts[1]` ones, and so on."""
    return torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))


def sample_features(classes, seed=0, noise=1.0):
    residuals = torch.randn(len(classes), LAYER_COUNT, WIDTH, generator=torch.Generator().manual_seed(seed))
    return 5 + CENTERS[classes] + noise * residuals


def make_dataset(labeled=(5, 5, 5), pool=(60,) * 5, seed=0, noise=1.0):
    """Return a dataset with the per-class counts `labeled` and `pool`. The labeled rows come first."""
    truth = torch.cat([repeat_classes(*labeled), repeat_classes(*pool)])
    labels = truth.where(torch.arange(len(truth)) < sum(labeled), UNLABELED)
    return FeatureDataset(sample_features(truth, seed, noise), labels, truth)


def append_unlabeled(features, labels, extra_features):
    return torch.cat([features, extra_features]), torch.cat([labels, torch.full((len(extra_features),), UNLABELED)])


@cache
def fit_default_dataset():
    """Return the features, labels, truth and fit of `make_dataset()`. Callers must not modify them."""
    features, labels, truth = make_dataset()
    return features, labels, truth, fit(features, labels, NUM_SEEN)


def compute_fraction(mask):
    return float(mask.sum() / len(mask))


def compute_open_set_accuracy(result, truth, num_classes=NUM_SEEN):
    outcomes = result.probabilities.argmax(1).where(~result.unseen, UNSEEN)
    return compute_fraction(outcomes == truth.where(truth < num_classes, UNSEEN))


def compute_test_accuracy(result, classes, noise=1.0):
    """Return the closed-set accuracy of `result` on new samples of `classes`."""
    return compute_fraction(predict(result.model, sample_features(classes, 99, noise))[0].argmax(1) == classes)
