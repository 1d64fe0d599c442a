"""Measure open-set accuracy and calibration on eight kinds of pool.

Usage: python -m ds3l_fast.bench.studies.open_set.pools DATA
"""

from collections import defaultdict
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import numpy as np

from ds3l_fast.bench.studies.open_set import baselines
from ds3l_fast.bench.studies.open_set.tasks import (
    OPEN_SET_COLLECTIONS,
    POOL_KINDS,
    OpenSetTask,
    build_parser,
    compute_open_set_accuracy,
    generate_tasks,
)
from ds3l_fast.core.labels import UNSEEN
from ds3l_fast.solvers.closed_form.fitting import ClosedFormResult

HIGH_CONFIDENCE, BIN_COUNT = 0.98, 10
# Each entry overrides constants of `solvers.closed_form` to disable one component.
ABLATIONS: dict[str, dict[str, Any]] = {
    "no metric refinement": {"metric_refinement.DISCRIMINANT_WEIGHT": 0.0},
    "no importance weights": {"labeled_set.DENSITY_PSEUDO_COUNT": 1e9},
    "no class priors": {"ensemble.PRIOR_EM_STEPS": 0},
    "no label propagation": {"mixture.PROPAGATION_WEIGHT": 0.0},
    "no prototypes": {"mixture.PROTOTYPE_WEIGHT": 0.0},
    "one EM step": {"mixture.EM_STEPS": 1},
    "no lookahead": {"heads.WEIGHT_NET_STEPS": 0},
}


def get_correct_mask(task: OpenSetTask, result: ClosedFormResult) -> np.ndarray:
    """Return a mask [pool] of the images that are classified correctly if seen, or rejected if unseen."""
    outcome = result.probabilities.argmax(1).where(~result.unseen, UNSEEN)
    return outcome[len(task.labeled) :].numpy() == task.truth[task.pool]


def measure_task(task: OpenSetTask, result: ClosedFormResult, ablate: bool) -> dict[str, float]:
    """Return the percentages of one task, by column name."""
    pool, truth = slice(len(task.labeled), None), task.truth[task.pool]
    rejected, baseline = result.unseen[pool].numpy(), baselines.predict_logistic_regression(task)
    kernel_ridge = baselines.predict_kernel_ridge(task.collection.features[task.indices], task.labels, result)[pool]
    metrics = {
        "ds3l": 100 * get_correct_mask(task, result).mean(),
        "logistic regression": compute_open_set_accuracy(baseline.pool_prediction, baseline.pool_score, truth),
        "kernel ridge": 100 * (kernel_ridge == truth).mean(),
        "seen rejected": 100 * rejected[truth >= 0].mean(),
        "largest class rejected": 100 * rejected[truth == np.bincount(truth[truth >= 0]).argmax()].mean(),
        "unseen rejected": 100 * rejected[truth < 0].mean() if (truth < 0).any() else np.nan,
    }
    if task.collection.subjects is not None:
        first_frames = np.sort(np.unique(task.collection.subjects[task.pool], return_index=True)[1])
        single_frame_task = task._replace(pool=task.pool[first_frames])
        metrics["one frame per subject"] = 100 * get_correct_mask(single_frame_task, single_frame_task.fit()).mean()
    for name, constants in ABLATIONS.items() if ablate else ():
        with ExitStack() as stack:
            for constant, value in constants.items():
                stack.enter_context(patch(f"ds3l_fast.solvers.closed_form.{constant}", value))
            ablated = task.fit()
        metrics[name] = 100 * get_correct_mask(task, ablated).mean()
    return metrics


def measure_calibration(results: list[tuple[np.ndarray, np.ndarray]]) -> dict[str, float]:
    """Return percentages from each task's confidence and correctness, both [pool]. Tasks have equal weight."""
    confidence, correct = (np.concatenate(column) for column in zip(*results, strict=True))
    weights = np.concatenate([np.full(len(rows), 1 / len(rows) / len(results)) for rows, _ in results])
    bins, is_high = np.minimum(confidence * BIN_COUNT, BIN_COUNT - 1).astype(int), confidence >= HIGH_CONFIDENCE
    return {
        "calibration error": 100 * np.abs(np.bincount(bins, weights * (confidence - correct))).sum(),
        "images with confidence >= 0.98": 100 * weights[is_high].sum(),
        "accuracy at confidence >= 0.98": 100 * (weights * correct)[is_high].sum() / weights[is_high].sum(),
    }


def main() -> None:
    parser = build_parser(__doc__, seeds=4, collections=OPEN_SET_COLLECTIONS)
    parser.add_argument("--kinds", nargs="+", choices=POOL_KINDS, default=POOL_KINDS)
    parser.add_argument("--ablate", action="store_true", help="also fit without each component")
    arguments = parser.parse_args()
    table: dict[str, dict[str, float]] = defaultdict(dict)
    for kind in arguments.kinds:
        metrics, outcomes = [], []
        for task in generate_tasks(arguments, kind):
            result = task.fit()
            metrics.append(measure_task(task, result, arguments.ablate))
            outcomes.append((result.confidence[len(task.labeled) :].numpy(), get_correct_mask(task, result)))
        accuracy = np.array([row["ds3l"] for row in metrics])
        summary: dict[str, float] = {name: np.mean([row[name] for row in metrics]) for name in metrics[0]}
        summary |= {"standard deviation": accuracy.std(), "worst task": accuracy.min()} | measure_calibration(outcomes)
        for name, value in summary.items():
            table[name][kind] = value
    print("| Percent |", " | ".join(arguments.kinds), "| Mean |\n" + "|---" * (len(arguments.kinds) + 2) + "|")
    for name, row in table.items():
        values = [*(row.get(kind, np.nan) for kind in arguments.kinds), np.nanmean(list(row.values()))]
        print(f"| {name} |", " | ".join("" if np.isnan(value) else f"{value:.1f}" for value in values), "|")


if __name__ == "__main__":
    main()
