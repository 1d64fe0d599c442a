"""Measure the calibration of `confidence` for `solver=steps`.

Trains a network on `digits`, and a linear head on the class tokens of each collection.

Usage: python -m ds3l_fast.bench.studies.open_set.iterative_confidence DATA
"""

import tempfile
from collections import defaultdict

import numpy as np
import torch
from sklearn.datasets import load_digits

from ds3l_fast.api.train import train
from ds3l_fast.bench.studies.open_set.features import CLASS_TOKEN_INDEX
from ds3l_fast.bench.studies.open_set.tasks import OPEN_SET_COLLECTIONS, build_parser, generate_tasks
from ds3l_fast.core.labels import UNSEEN
from ds3l_fast.data.builtin import load_builtin_split
from ds3l_fast.data.split import Split
from ds3l_fast.runs.run import Run

BIN_COUNT = 10


def measure_calibration(run: Run, truth: np.ndarray) -> list[float]:
    """Return the metrics of `main`'s table for the pool of `run`, whose true outcomes are `truth` [N]."""
    scores, estimate = run.scores(), run.result["pool_accuracy"]
    is_correct = np.array([UNSEEN if row["unseen"] else int(row["prediction"]) for row in scores]) == truth
    confidence = np.array([row["confidence"] for row in scores])

    def compute_calibration_error(values: np.ndarray) -> float:
        bins = np.minimum((values * BIN_COUNT).astype(int), BIN_COUNT - 1)
        return np.abs(np.bincount(bins, values - is_correct)).sum() / len(values)

    is_confident = confidence >= 0.98
    return [
        compute_calibration_error(confidence),
        compute_calibration_error(run.embedding_table.max_softmax),
        is_correct[is_confident].mean() if is_confident.any() else np.nan,
        np.nan if estimate["unknown_reason"] else estimate["low"] <= is_correct.mean() <= estimate["high"],
    ]


def find_digit_classes(images: torch.Tensor) -> np.ndarray:
    """Return the true outcome [N] of each of the `digits` `images` [N, 1, 8, 8]: its class, or UNSEEN above 5."""
    digits = load_digits()
    distances = torch.cdist(images.flatten(1) / 255, torch.tensor(digits.data / 16).float())
    classes = digits.target[distances.argmin(1).numpy()]
    return np.where(classes < 6, classes, UNSEEN)


def main() -> None:
    arguments, table = build_parser(__doc__, seeds=2, collections=OPEN_SET_COLLECTIONS).parse_args(), defaultdict(list)
    with tempfile.TemporaryDirectory() as directory:
        for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
            for ratio in (0.0, 0.6):
                run = train("digits", ratio=ratio, seed=seed, out=directory, overwrite=True, quiet=True)
                truth = find_digit_classes(load_builtin_split("digits", ratio, seed).pool.read_batch())
                table["digits"].append(measure_calibration(run, truth))
        for kind in ("balanced", "clean", "skewed"):
            for task in generate_tasks(arguments, kind):
                tokens = task.collection.features[:, CLASS_TOKEN_INDEX].float()
                labeled = tokens[task.labeled], torch.from_numpy(task.truth[task.labeled])
                torch.manual_seed(task.seed)
                split, head = (
                    Split.from_tensors(labeled, tokens[task.pool]),
                    torch.nn.Linear(tokens.shape[1], task.num_classes),
                )
                run = train(split, model=head, guard=False, out=directory, overwrite=True, quiet=True)
                table[kind].append(measure_calibration(run, task.truth[task.pool]))
    print("| Pool | ECE | Worst ECE | ECE of the softmax | Correct at 0.98 or more | Accuracy in range |")
    print("|---" * 6 + "|")
    for name, rows in table.items():
        mean_error, *other_means = np.nanmean(rows, 0)
        cells = mean_error, max(row[0] for row in rows), *other_means
        print(f"| {name} | {' | '.join(f'{cell:.3f}' for cell in cells)} |")


if __name__ == "__main__":
    main()
