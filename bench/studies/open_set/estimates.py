"""Measure how often the range of the expected accuracy contains the true accuracy.

Usage: python -m ds3l_fast.bench.studies.open_set.estimates DATA
"""

import numpy as np

from ds3l_fast.analysis.pool_accuracy import compute_held_out_accuracy, estimate_pool_accuracy
from ds3l_fast.bench.studies.open_set.tasks import (
    OPEN_SET_COLLECTIONS,
    POOL_KINDS,
    OpenSetTask,
    build_parser,
    compute_open_set_accuracy,
    generate_tasks,
)
from ds3l_fast.solvers.closed_form.solver import SOLVER


def measure_estimate(task: OpenSetTask) -> tuple[float, ...]:
    """Return the true open-set accuracy of the pool, the estimate and its bounds (NaN if not known), in percent."""
    result, pool = task.fit(), slice(len(task.labeled), None)
    held_out_labels = task.labels[result.out_of_fold.rows.numpy()]
    held_out = compute_held_out_accuracy(result.out_of_fold.probabilities.numpy(), held_out_labels)
    estimate = estimate_pool_accuracy(
        result.confidence[pool].numpy(), np.zeros(len(task.pool), bool), held_out, SOLVER.max_check_count
    )
    outputs = result.probabilities[pool].argmax(1).numpy(), result.seen_score[pool].numpy()
    return compute_open_set_accuracy(*outputs, task.truth[task.pool]), *(100 * np.array(estimate[:3], float))


def format_row(name: str, metrics: np.ndarray) -> str:
    """Return a Markdown row for `metrics` [tasks, 4] from `measure_estimate`."""
    is_known = ~np.isnan(metrics[:, 1])
    truth, expected, low, high = metrics[is_known].T
    errors, coverage = np.abs(expected - truth), 100 * ((low <= truth) & (truth <= high)).mean()
    cells = (expected - truth).mean(), errors.mean(), errors.max(), (high - low).mean(), coverage
    return f"| {name} | {is_known.sum()} of {len(metrics)} | " + " | ".join(f"{cell:.1f}" for cell in cells) + " |"


def main() -> None:
    arguments = build_parser(__doc__, seeds=4, collections=OPEN_SET_COLLECTIONS).parse_args()
    print("| Pool | Known | Bias | Mean error | Worst error | Width | In range |\n|---|---|---|---|---|---|---|")
    tables = []
    for kind in POOL_KINDS:
        tables.append(np.array([measure_estimate(task) for task in generate_tasks(arguments, kind)]))
        print(format_row(kind, tables[-1]), flush=True)
    print(format_row("All", np.concatenate(tables)))


if __name__ == "__main__":
    main()
