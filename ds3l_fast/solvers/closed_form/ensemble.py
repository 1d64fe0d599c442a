"""The final logits: an ensemble of the DS3L head and the supervised head, plus the pool's log class priors.

The ensemble's weight is selected on held-out labels. That is this solver's `guard`.
"""

import math
from statistics import NormalDist
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ds3l_fast.solvers.base import ModelSelectionResult
from ds3l_fast.solvers.closed_form.heads import compute_outer_loss

WEIGHT_PRIOR_MEAN, WEIGHT_PRIOR_STD = 0.5, 0.15  # a normal prior on `ds3l_weight`
LOG_SCALE_PRIOR_STD = 0.5  # a zero-mean normal prior on log(`scale`)
MAX_SELECTION_SAMPLES = 1000
PRIOR_EM_STEPS = 10
PRIOR_PSEUDO_COUNT = 5.0  # images added to each class
PRIOR_EXPONENT = 0.8  # tempers the estimate of the class priors, which feeds back into itself


class LogitEnsemble(NamedTuple):
    ds3l_weight: float  # in [0, 1]
    scale: float  # the inverse temperature, which calibrates the probabilities

    def __call__(self, ds3l_logits: Tensor, supervised_logits: Tensor) -> Tensor:
        return self.scale * (self.ds3l_weight * ds3l_logits + (1 - self.ds3l_weight) * supervised_logits)


class HeldOutLogits(NamedTuple):
    """Both heads' logits for images that neither was fitted to."""

    ds3l: Tensor  # [N, columns]
    supervised: Tensor  # [N, columns]
    labels: Tensor  # [N]


def select_ensemble(
    out_of_fold: HeldOutLogits, validation: HeldOutLogits | None, fixed_weight: float | None
) -> tuple[LogitEnsemble, ModelSelectionResult]:
    """Fit the ensemble to `out_of_fold` and `validation`, and evaluate it on `validation`, or else on `out_of_fold`.

    If `fixed_weight` is not None, it is the DS3L head's weight, and only the scale is fitted.
    """
    if validation is None:
        ensemble = fit_ensemble_weights(out_of_fold, fixed_weight)
        return ensemble, _evaluate_ensemble(ensemble, out_of_fold, "folds")
    combined = HeldOutLogits(*(torch.cat(pair) for pair in zip(out_of_fold, validation, strict=True)))
    ensemble = fit_ensemble_weights(combined, fixed_weight)
    return ensemble, _evaluate_ensemble(ensemble, validation, "val")


def fit_ensemble_weights(held_out: HeldOutLogits, fixed_weight: float | None) -> LogitEnsemble:
    """Return the maximum a posteriori ensemble for `held_out` on a grid. A `fixed_weight` is not searched over."""
    if not len(held_out.labels):
        return LogitEnsemble(WEIGHT_PRIOR_MEAN if fixed_weight is None else fixed_weight, 1.0)
    stride = math.ceil(len(held_out.labels) / MAX_SELECTION_SAMPLES)
    ds3l_logits, supervised_logits, labels = (field[::stride] for field in held_out)

    def compute_loss(ensemble: LogitEnsemble) -> float:
        penalty = ((ensemble.ds3l_weight - WEIGHT_PRIOR_MEAN) / WEIGHT_PRIOR_STD) ** 2
        penalty += (math.log(ensemble.scale) / LOG_SCALE_PRIOR_STD) ** 2
        return float(compute_outer_loss(ensemble(ds3l_logits, supervised_logits), labels)) + penalty / 2

    weights = [tenth / 10 for tenth in range(11)] if fixed_weight is None else [fixed_weight]
    return min((LogitEnsemble(weight, 1.25**power) for weight in weights for power in range(-5, 6)), key=compute_loss)


def estimate_log_priors(logits: Tensor, weights: Tensor) -> Tensor:
    """Estimate the pool's class priors, which differ from the labels', by EM (Saerens et al., 2002).

    Args:
        logits: [nodes, columns], under uniform priors.
        weights: [nodes], the probability that each node belongs to any column.

    Returns:
        [columns] log priors, up to a constant.
    """
    log_priors = torch.zeros(logits.shape[1])
    for _ in range(PRIOR_EM_STEPS):
        log_priors = PRIOR_EXPONENT * (weights @ (logits + log_priors).softmax(1) + PRIOR_PSEUDO_COUNT).log()
    return log_priors


def _evaluate_ensemble(
    ensemble: LogitEnsemble, held_out: HeldOutLogits, source: Literal["folds", "val"]
) -> ModelSelectionResult:
    has_class = held_out.labels < held_out.ds3l.shape[1] - 1  # the last column is that of the UNSEEN labels
    labels, head_logits = (
        held_out.labels[has_class],
        (held_out.ds3l[has_class, :-1], held_out.supervised[has_class, :-1]),
    )
    if not (image_count := len(labels)):
        return ModelSelectionResult("blend", source, ds3l_weight=ensemble.ds3l_weight)
    is_correct = [logits.argmax(1) == labels for logits in (*head_logits, ensemble(*head_logits))]
    ds3l_accuracy, supervised_accuracy, ensemble_accuracy = (int(mask.sum()) / image_count for mask in is_correct)
    # One pseudo-disagreement keeps the standard error positive if the heads agree on every image.
    standard_error = (int((is_correct[0] != is_correct[1]).sum()) + 1) ** 0.5 / image_count
    return ModelSelectionResult(
        selected_model="blend",
        held_out_source=source,
        image_count=image_count,
        ds3l_win_probability=NormalDist().cdf((ds3l_accuracy - supervised_accuracy) / standard_error),
        gain_standard_error=standard_error,
        ds3l_accuracy=ds3l_accuracy,
        supervised_accuracy=supervised_accuracy,
        selected_accuracy=ensemble_accuracy,
        ds3l_weight=ensemble.ds3l_weight,
    )
