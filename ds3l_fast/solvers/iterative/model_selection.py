"""The iterative solver's `guard`: selects DS3L or the supervised baseline, on labels that neither was fitted to."""

from statistics import NormalDist
from typing import Literal

import torch
from torch import Tensor

from ds3l_fast.core.settings import Settings
from ds3l_fast.data.sampling import make_subject_folds
from ds3l_fast.data.split import Split
from ds3l_fast.data.subjects import parse_subject_ids
from ds3l_fast.solvers.base import ModelSelectionResult

FEATURE_FOLD_COUNT, IMAGE_FOLD_COUNT = 5, 3  # a fit on images is far slower than one on frozen features
MIN_WIN_PROBABILITY = 0.7  # DS3L is selected if the probability that it is better exceeds this
VARIANCE_PRIOR = 0.25  # added to the sum of squared deviations, so that a few equal gains are not significant


def make_selection_folds(settings: Settings, split: Split) -> list[Tensor]:
    """Return masks of `split.labeled`, each of which costs a fit of both models. Empty if `settings` need no folds."""
    if not (settings.guard and settings.uses_pool) or split.seen_val is not None:
        return []
    subjects = parse_subject_ids(settings.subject_pattern, split.labeled.ids)
    fold_count = FEATURE_FOLD_COUNT if settings.augment == "features" else IMAGE_FOLD_COUNT
    return make_subject_folds(split.labeled.targets, subjects, fold_count)


def select_model(
    ds3l_probabilities: Tensor, supervised_probabilities: Tensor, labels: Tensor, source: Literal["folds", "val"]
) -> ModelSelectionResult:
    """Compare the two models by a paired test of their soft accuracies.

    Args:
        ds3l_probabilities: [N, num_classes].
        supervised_probabilities: [N, num_classes], for the same held-out images.
        labels: [N].
        source: Where the held-out images come from.
    """
    if len(labels) < 2:
        return ModelSelectionResult("supervised", source, len(labels))
    gains = compute_soft_accuracy(ds3l_probabilities, labels) - compute_soft_accuracy(supervised_probabilities, labels)
    standard_error = (float((gains - gains.mean()).square().sum()) + VARIANCE_PRIOR) ** 0.5 / len(gains)
    win_probability = NormalDist().cdf(float(gains.mean()) / standard_error)
    ds3l_accuracy, supervised_accuracy = (
        float((probabilities.argmax(1) == labels).double().mean())
        for probabilities in (ds3l_probabilities, supervised_probabilities)
    )
    is_ds3l_selected = win_probability > MIN_WIN_PROBABILITY
    return ModelSelectionResult(
        selected_model="ds3l" if is_ds3l_selected else "supervised",
        held_out_source=source,
        image_count=len(labels),
        ds3l_win_probability=win_probability,
        gain_standard_error=standard_error,
        ds3l_accuracy=ds3l_accuracy,
        supervised_accuracy=supervised_accuracy,
        selected_accuracy=ds3l_accuracy if is_ds3l_selected else supervised_accuracy,
    )


def compute_soft_accuracy(probabilities: Tensor, labels: Tensor) -> Tensor:
    """Return [N]: the sigmoid of the log-probability margin of `labels` [N] in `probabilities` [N, num_classes].

    The 0-1 accuracy of a few labels is too noisy. Margins are divided by their mean magnitude, so that the result does
    not depend on the model's temperature.
    """
    log_probabilities = probabilities.double().clamp(min=1e-30).log()
    best_other = log_probabilities.scatter(1, labels[:, None], -torch.inf).amax(1)
    margin = log_probabilities.gather(1, labels[:, None])[:, 0] - best_other
    return torch.sigmoid(4 * margin / margin.abs().mean().clamp(min=1e-12))
