"""Measure what the pool, its weights and model selection add to test accuracy.

Usage: python -m ds3l_fast.bench.studies.open_set.model_selection DATA
"""

import numpy as np
import torch

from ds3l_fast.bench.studies.open_set.quality import get_prediction, predict_ds3l
from ds3l_fast.bench.studies.open_set.results import ResultTable
from ds3l_fast.bench.studies.open_set.tasks import build_parser, compute_metrics, generate_tasks
from ds3l_fast.solvers.closed_form.fitting import ClosedFormOptions, refit


def main() -> None:
    results, rows = ResultTable("Test accuracy"), []
    for task in generate_tasks(build_parser(__doc__, seeds=20).parse_args()):
        result, labels = task.fit(), torch.from_numpy(task.labels)
        accuracy = {"supervised": compute_metrics(task, predict_ds3l(task, ClosedFormOptions(use_pool=False))).accuracy}
        for name, options in {
            "supervised head in the pool's embedding": ClosedFormOptions(use_pool=False),
            "uniform weights": ClosedFormOptions(weights="uniform", guard=False),
            "learned weights": ClosedFormOptions(guard=False),
            "oracle weights": ClosedFormOptions(weights=torch.from_numpy(task.truth[task.indices] >= 0), guard=False),
        }.items():
            accuracy[name] = compute_metrics(
                task, get_prediction(task, refit(result.embedding_index, labels, task.num_classes, options))
            ).accuracy
        accuracy["selected"] = compute_metrics(task, get_prediction(task, result)).accuracy
        for name, value in accuracy.items():
            results.add_metrics(name, task, value)
        estimates = 100 * np.array(
            [
                result.model_selection.ds3l_accuracy,
                result.model_selection.supervised_accuracy,
                result.model_selection.gain_standard_error,
            ]
        )
        rows.append([accuracy["supervised"], accuracy["learned weights"], accuracy["selected"], *estimates])
    supervised, ds3l, selected, ds3l_estimate, supervised_estimate, standard_error = np.transpose(rows)
    gain, oracle_gain = selected - supervised, np.maximum(ds3l - supervised, 0)
    is_covered = abs(ds3l_estimate - supervised_estimate - (ds3l - supervised)) <= 2 * standard_error
    print(results)
    print(f"Gain: {gain.mean():.2f} as selected, and {oracle_gain.mean():.2f} by always choosing the better head.")
    print(f"A point or more under supervised: {(gain <= -1).sum()} of {len(gain)} tasks, at worst {gain.min():.1f}.")
    print(f"DS3L was estimated at {ds3l_estimate.mean():.1f} and scored {ds3l.mean():.1f}.")
    print(f"Supervised was estimated at {supervised_estimate.mean():.1f} and scored {supervised.mean():.1f}.")
    print(f"The true gain was within two standard errors of the estimate in {is_covered.mean():.0%} of tasks.")


if __name__ == "__main__":
    main()
