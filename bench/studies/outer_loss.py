"""Compare the images on which the outer loss is taken, for a network trained from scratch, with a fixed weighting.

Usage: python -m ds3l_fast.bench.studies.outer_loss digits
"""

import argparse
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from ds3l_fast.bench.studies.training import build_study_trainer, compute_accuracy, get_unused_images
from ds3l_fast.core.device import disable_malloc_trim
from ds3l_fast.core.logging import log_scope
from ds3l_fast.data.split import ImageDataset
from ds3l_fast.solvers import presets
from ds3l_fast.solvers.split_loading import load_split

EXTRA_LABELS_PER_CLASS = 10
MAX_POOL_SIZE = 2000
STEPS_BY_SOURCE = {"digits": 600, "mnist": 400}


class OuterLossVariant(NamedTuple):
    options: dict[str, Any]
    trains_on_extra_labels: bool = False  # otherwise the extra labels are the validation set


BASELINE = "Fixed weighting"
VARIANTS = {
    BASELINE: OuterLossVariant({"meta_every": 0}),
    "Outer loss on the training labels": OuterLossVariant({"outer_val": False}),
    "outer_holdout=0.2": OuterLossVariant({"outer_holdout": 0.2}),
    "outer_val=true, on extra labels": OuterLossVariant({"outer_val": True}),
    "Fixed weighting, trained on those extra labels": OuterLossVariant({"meta_every": 0}, True),
}


def measure_accuracy(variant: OuterLossVariant, source: str, seed: int, steps: int) -> float:
    """Return the accuracy in percent on the official test set, which no variant trains on."""
    options = {"source": source, "seed": seed, "steps": steps, "compile": "off"}
    settings = presets.resolve_settings(options | variant.options)
    split = load_split(settings)
    unused = get_unused_images(settings, split)
    extra = unused[unused.select_first_per_class(EXTRA_LABELS_PER_CLASS)]
    split = replace(split, pool=split.pool.sample_subset(MAX_POOL_SIZE), seen=None, val=extra)
    if variant.trains_on_extra_labels:
        rows, labels = torch.cat([split.labeled.rows, extra.rows]), torch.cat([split.labeled.targets, extra.targets])
        split = replace(split, labeled=ImageDataset(extra.storage, rows, rows.numpy().astype(str), labels), val=None)
    trainer = build_study_trainer(settings, split)
    while trainer.step < steps:
        trainer.train_step()
    assert split.test is not None
    return compute_accuracy(trainer.build_classifier(), split.test)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", choices=STEPS_BY_SOURCE)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    disable_malloc_trim()
    steps, accuracies = arguments.steps or STEPS_BY_SOURCE[arguments.source], {}
    print("| Variant | Accuracy by seed | Mean | Paired difference ± standard error |\n" + "|---" * 4 + "|")
    for name, variant in VARIANTS.items():
        with log_scope(quiet=True):
            values = np.array([measure_accuracy(variant, arguments.source, seed, steps) for seed in arguments.seeds])
        accuracies[name] = values
        differences = values - accuracies[BASELINE]
        difference = f"{differences.mean():+.2f} ± {differences.std(ddof=1) / len(values) ** 0.5:.2f}"
        by_seed = ", ".join(f"{value:.1f}" for value in values)
        print(f"| {name} | {by_seed} | {values.mean():.1f} | {difference} |", flush=True)


if __name__ == "__main__":
    main()
