"""Train the paper's method on MNIST, changing one unspecified choice at a time.

No test image is used. Evaluation, checkpoint selection and extra labels use disjoint sets of unused training images.

Usage: python -m ds3l_fast.bench.studies.paper_variants
"""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from unittest.mock import patch

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

from ds3l_fast.bench.studies.training import (
    build_study_trainer,
    compute_accuracy,
    format_median_row,
    get_unused_images,
)
from ds3l_fast.core.device import disable_malloc_trim
from ds3l_fast.core.settings import CUSTOM_MODULE
from ds3l_fast.data.builtin import load_builtin_split
from ds3l_fast.meta import optimizers
from ds3l_fast.models import architectures, scoring
from ds3l_fast.solvers import presets
from ds3l_fast.solvers.iterative import weight_net

CHECKPOINT_COUNT = 10


@dataclass(frozen=True)
class PaperVariant:
    options: dict[str, Any] = field(default_factory=dict)
    epsilon: float = optimizers.EPSILON  # of the weighting network's Adam
    dropout: float = 0.0  # before the last layer
    # The outer loss's images: "labels", "held-out" (a fifth of the labels, removed from training) or "extra" (600 more)
    outer: str = "labels"


HIGH_GATE_LR = {"gate_lr": 1e-3}
VARIANTS = {
    "Supervised": PaperVariant({"base": "supervised"}),
    "Plain Π model": PaperVariant({"weights": "uniform"}),
    "Oracle weights": PaperVariant({"weights": "oracle"}),
    "DS3L": PaperVariant(),
    "gate_lr=0.001": PaperVariant(HIGH_GATE_LR),
    "Weights divided by their mean": PaperVariant({"gate_normalise": True}),
    "Adam's ε at 1e-16": PaperVariant(epsilon=1e-16),
    "Ramp-up over the whole run": PaperVariant({"ramp": 1.0}),
    "Dropout as the only perturbation": PaperVariant({"noise": 0.0, "shift": 0.0}, dropout=0.5),
    "Outer loss on 12 of the 60 labels": PaperVariant(HIGH_GATE_LR, outer="held-out"),
    "Outer loss on 600 extra labels": PaperVariant(HIGH_GATE_LR, outer="extra"),
}


@contextmanager
def _override_adam_epsilon(epsilon: float) -> Iterator[None]:
    """Emulate `epsilon` in the weighting network's Adam: scaling the gradient up equals scaling ε down."""

    def apply_scaled_adam(state: optimizers.OptimizerState, grad: Tensor, *args: Any, **kwargs: Any) -> Any:
        return optimizers.apply_adam(state, grad * (optimizers.EPSILON / epsilon), *args, **kwargs)

    with patch.object(weight_net, "apply_adam", apply_scaled_adam):
        yield


def measure_variant(variant: PaperVariant, seed: int, steps: int) -> list[float]:
    """Return the final and the best checkpoint's accuracy, and the AUCs of the weight and the softmax, in percent."""
    options = {"source": "mnist", "preset": "paper", "seed": seed, "steps": steps, "compile": "on"}
    settings, module = presets.resolve_settings(options | variant.options), None
    split = load_builtin_split("mnist", settings.ratio, seed)
    unused = get_unused_images(settings, split)
    extra_labeled, selection_images, evaluation_images = (
        unused[rows] for rows in torch.arange(6600).split([600, 1000, 5000])
    )
    if variant.outer == "extra":
        split = replace(split, val=extra_labeled)
    if variant.outer == "held-out":
        is_held_out = torch.isin(torch.arange(len(split.labeled)), split.labeled.select_first_per_class(2))
        split = replace(split, labeled=split.labeled[~is_held_out], val=split.labeled[is_held_out])
    if variant.dropout:
        torch.manual_seed(seed)
        *body, head = architectures.build_architecture("cnn", split.labeled.shape, len(split.classes)).children()
        settings, module = (
            replace(settings, model=CUSTOM_MODULE),
            nn.Sequential(*body, nn.Dropout(variant.dropout), head),
        )
    trainer = build_study_trainer(replace(settings, cuda_graph=False, outer_val=True), split, module)
    models = []
    with _override_adam_epsilon(variant.epsilon):
        while trainer.step < steps:
            trainer.train_step()
            if (steps - trainer.step) % (steps // CHECKPOINT_COUNT) == 0:
                models.append(trainer.build_classifier())
    best_model = max(models, key=lambda model: compute_accuracy(model, selection_images))
    probabilities, seen = scoring.predict_probabilities(models[-1], split.pool), split.seen
    assert seen is not None
    weights = trainer.pool_state.fixed_weight.cpu()
    if settings.learns_weights:
        alpha = trainer.state.weight_net.theta.cpu().double()
        weights = trainer.objective.weight_net(alpha, probabilities.double(), weights)
    aucs = [100 * roc_auc_score(seen, score) for score in (weights, probabilities.amax(1))]
    return [compute_accuracy(models[-1], evaluation_images), compute_accuracy(best_model, evaluation_images), *aucs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[100, 101, 102])
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    arguments = parser.parse_args()
    disable_malloc_trim()
    print(
        "| Variant | Final accuracy | Best checkpoint | AUC of the weight | AUC of the softmax |\n" + "|---" * 5 + "|"
    )
    for name in arguments.only:
        print(
            format_median_row(
                name, [measure_variant(VARIANTS[name], seed, arguments.steps) for seed in arguments.seeds]
            ),
            flush=True,
        )


if __name__ == "__main__":
    main()
