"""Compare examples/reweight_noisy_labels.py with weightings that use no meta-gradient, under two kinds of noise.

Each weighting's hyperparameters are selected from a grid, on a validation split of another seed's training images.
The maximum-likelihood control is not tuned: it uses the example's defaults.

Usage: python -m ds3l_fast.bench.studies.noisy_labels DATA
"""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

from ds3l_fast.bench.studies.training import format_median_row
from ds3l_fast.core.device import disable_malloc_trim
from ds3l_fast.data.builtin import DATASETS_BY_NAME
from examples import reweight_noisy_labels as example

FLIP_FRACTION, CLEAN_COUNT, VALIDATION_COUNT, STEP_COUNT = 0.4, 1000, 5000, 1000
TUNING_SEED, REPORTED_SEEDS = 100, range(3)
FILTER_RAMP_STEPS = 100  # over which the filter's dropped fraction rises linearly
MAX_LABEL_OFFSETS = {"Pair flips": 1, "Uniform flips": 9}
SHARED_GRID = {"decay": (0.5, 1, 2), "clean_weight": (0.1, 0.4)}
EXAMPLE_DEFAULTS = {"decay": 1, "clean_weight": 0.1}

Options = dict[str, float]


class NoisyTask(NamedTuple):
    noisy: example.Examples
    clean: example.Examples
    evaluation: example.Examples
    is_flipped: Tensor  # [noisy], read only by the oracle and the AUC


class BatchLosses(NamedTuple):
    """What a fixed weighting may read."""

    losses: Tensor
    is_flipped: Tensor
    step: int


def compute_filter_weights(batch: BatchLosses, dropped_fraction: float) -> Tensor:
    quantile = 1 - dropped_fraction * min(1, batch.step / FILTER_RAMP_STEPS)
    return (batch.losses <= batch.losses.quantile(quantile)).float()


LEARNED, MAXIMUM_LIKELIHOOD, FILTER = "Learned", "Maximum likelihood", "Small-loss filter"
FIXED_WEIGHTINGS: dict[str, Callable[..., Tensor]] = {
    "The learned weighting at its initial parameters": lambda batch: (-batch.losses).exp(),
    FILTER: compute_filter_weights,
    "Uniform": lambda batch: torch.ones_like(batch.losses),
    "Oracle": lambda batch: (~batch.is_flipped).float(),
}


def train_fixed(name: str, task: NoisyTask, decay: float, clean_weight: float, **options: float) -> nn.Module:
    """Train like the example, with the weights of `FIXED_WEIGHTINGS[name]` divided by their mean."""
    model, optimizer, scheduler = example.build_classifier(STEP_COUNT, decay)
    for step in range(STEP_COUNT):
        optimizer.zero_grad()
        features, labels = example.sample_batch(task.clean, 25)
        rows = torch.randint(len(task.is_flipped), (250,))
        losses = F.cross_entropy(model(task.noisy[0][rows]), task.noisy[1][rows], reduction="none")
        weights = FIXED_WEIGHTINGS[name](BatchLosses(losses.detach(), task.is_flipped[rows], step), **options)
        (weights @ losses / weights.sum() + clean_weight * F.cross_entropy(model(features), labels)).backward()
        optimizer.step()
        scheduler.step()
    return model


def train_maximum_likelihood(task: NoisyTask, decay: float, clean_weight: float) -> tuple[nn.Module, Tensor]:
    """Train like the example, but fit the transition matrix to the likelihood of the noisy labels."""
    model, optimizer, scheduler = example.build_classifier(STEP_COUNT, decay)
    transition = torch.zeros(10, 10, requires_grad=True)
    transition_optimizer = torch.optim.Adam([transition], 0.03)
    for _ in range(STEP_COUNT):
        optimizer.zero_grad()
        transition_optimizer.zero_grad()
        clean_features, clean_labels = example.sample_batch(task.clean, 25)
        features, labels = example.sample_batch(task.noisy, 250)
        logits = model(features)
        losses = F.cross_entropy(logits, labels, reduction="none")
        weights = example.compute_weights(logits.detach(), losses, labels, transition.detach())
        ((weights * losses).mean() + clean_weight * F.cross_entropy(model(clean_features), clean_labels)).backward()
        optimizer.step()
        scheduler.step()
        log_likelihoods = (logits.detach().log_softmax(1) + transition.log_softmax(0)[labels]).logsumexp(1)
        (-log_likelihoods.mean()).backward()
        transition_optimizer.step()
    return model, transition.detach()


def sample_task(train: example.Examples, test: example.Examples | None, max_label_offset: int) -> NoisyTask:
    """Without `test`, the task is evaluated on training images that it holds out."""
    features, labels = train
    held_out_count = 0 if test else VALIDATION_COUNT
    clean_rows, held_out_rows, rows = torch.randperm(len(labels)).tensor_split(
        [CLEAN_COUNT, CLEAN_COUNT + held_out_count]
    )
    is_flipped = torch.rand(len(rows)) < FLIP_FRACTION
    noisy_labels = (labels[rows] + is_flipped * torch.randint(1, max_label_offset + 1, rows.shape)) % 10
    evaluation = test or (features[held_out_rows], labels[held_out_rows])
    return NoisyTask((features[rows], noisy_labels), (features[clean_rows], labels[clean_rows]), evaluation, is_flipped)


def measure_weighting(name: str, build_task: Callable[[], NoisyTask], seed: int, options: Options) -> list[float]:
    """Return the accuracy, and the AUC for flipped labels of the learned weights or else of the losses, in percent."""
    torch.manual_seed(seed)
    task, transition = build_task(), None
    if name == LEARNED:
        model, transition = example.train_model(task.noisy, task.clean, STEP_COUNT, **options)
    elif name == MAXIMUM_LIKELIHOOD:
        model, transition = train_maximum_likelihood(task, **options)
    else:
        model = train_fixed(name, task, **options)
    with torch.no_grad():
        logits, labels = model(task.noisy[0]), task.noisy[1]
        losses = F.cross_entropy(logits, labels, reduction="none")
        scores = losses if transition is None else -example.compute_weights(logits, losses, labels, transition)
        accuracy = (model(task.evaluation[0]).argmax(1) == task.evaluation[1]).float().mean().item()
    return [100 * accuracy, 100 * roc_auc_score(task.is_flipped, scores)]


def select_options(name: str, build_task: Callable[[], NoisyTask]) -> Options:
    if name == MAXIMUM_LIKELIHOOD:
        return EXAMPLE_DEFAULTS
    grid = SHARED_GRID | ({"dropped_fraction": (0.4, 0.5, 0.6)} if name == FILTER else {})
    candidates = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    return max(candidates, key=lambda options: measure_weighting(name, build_task, TUNING_SEED, options)[0])


def load_features(directory: Path) -> tuple[example.Examples, example.Examples]:
    train, test = (DATASETS_BY_NAME["cifar10"].read_subset(directory, is_train) for is_train in (True, False))
    torch.manual_seed(TUNING_SEED)
    features = example.extract_features(torch.cat([train[0], test[0]]).contiguous(memory_format=torch.channels_last))
    return (features[: len(train[1])], train[1]), (features[len(train[1]) :], test[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    disable_malloc_trim()
    train, test = load_features(parser.parse_args().data)
    for noise, max_label_offset in MAX_LABEL_OFFSETS.items():
        print(f"\n| {noise} | Test accuracy | AUC |\n|---|---|---|")
        for name in LEARNED, MAXIMUM_LIKELIHOOD, *FIXED_WEIGHTINGS:
            options = select_options(name, partial(sample_task, train, None, max_label_offset))
            build_task = partial(sample_task, train, test, max_label_offset)
            results = [measure_weighting(name, build_task, seed, options) for seed in REPORTED_SEEDS]
            print(format_median_row(f"{name} {options}", results), flush=True)


if __name__ == "__main__":
    main()
