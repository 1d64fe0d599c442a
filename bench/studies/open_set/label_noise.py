"""Measure how well flipped labels are detected, and how much accuracy they cost.

Usage: python -m ds3l_fast.bench.studies.open_set.label_noise DATA
"""

import numpy as np
from sklearn.model_selection import cross_val_predict

from ds3l_fast.analysis.label_issues import find_label_issues
from ds3l_fast.bench.studies.open_set.baselines import get_class_tokens, make_logistic_regression
from ds3l_fast.bench.studies.open_set.results import ResultTable
from ds3l_fast.bench.studies.open_set.tasks import (
    OPEN_SET_COLLECTIONS,
    OpenSetTask,
    build_parser,
    compute_open_set_accuracy,
    generate_tasks,
)
from ds3l_fast.solvers.closed_form.fitting import ClosedFormResult


def flip_labels(task: OpenSetTask) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels of `task` with a tenth changed to another seen class, and the indices of those."""
    rng, labels = np.random.default_rng(task.seed), task.labels
    rows = rng.choice(len(task.labeled), round(len(task.labeled) / 10), replace=False)
    labels[rows] = (labels[rows] + rng.integers(1, task.num_classes, len(rows))) % task.num_classes
    return labels, rows


def flag_with_ds3l(result: ClosedFormResult, labels: np.ndarray) -> np.ndarray:
    """Return the rows that label_issues.csv would list for `result`, which was fitted to `labels` [rows]."""
    rows = result.out_of_fold.rows.numpy()
    return rows[find_label_issues(result.out_of_fold.probabilities.numpy(), labels[rows]).rows]


def flag_with_cleanlab(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the rows that cleanlab flags, from logistic regression on `features` [N, D] with `labels` [N]."""
    from cleanlab.filter import find_label_issues as find_cleanlab_issues

    held_out = cross_val_predict(make_logistic_regression(), features, labels, cv=3, method="predict_proba")
    return np.flatnonzero(find_cleanlab_issues(labels, held_out, n_jobs=1))


def main() -> None:
    flags = ResultTable("Clean labels flagged / precision on flipped labels / recall on flipped labels, in percent")
    accuracy = ResultTable("Open-set accuracy")
    for task in generate_tasks(
        build_parser(__doc__, seeds=6, collections=OPEN_SET_COLLECTIONS).parse_args(), "balanced"
    ):
        noisy_labels, flipped = flip_labels(task)
        clean, noisy, count = task.fit(), task.fit(labels=noisy_labels), len(task.labeled)
        tokens, cases = get_class_tokens(task, task.labeled), [(clean, task.labels), (noisy, noisy_labels)]
        flagged = {
            "cleanlab": [flag_with_cleanlab(tokens, labels[:count]) for _, labels in cases],
            "ds3l": [flag_with_ds3l(*case) for case in cases],
        }
        for name, (clean_flags, noisy_flags) in flagged.items():
            true_positive_count = np.isin(noisy_flags, flipped).sum()
            precision = true_positive_count / len(noisy_flags) if len(noisy_flags) else np.nan
            flags.add_metrics(
                name, task, 100 * len(clean_flags) / count, 100 * precision, 100 * true_positive_count / len(flipped)
            )
        clean_accuracy, noisy_accuracy = (
            compute_open_set_accuracy(
                result.probabilities[count:].argmax(1).numpy(), result.seen_score[count:].numpy(), task.truth[task.pool]
            )
            for result in (clean, noisy)
        )
        for name, value in (
            ("true labels", clean_accuracy),
            ("a tenth flipped", noisy_accuracy),
            ("change", noisy_accuracy - clean_accuracy),
        ):
            accuracy.add_metrics(name, task, value)
    print(flags, accuracy, sep="\n")


if __name__ == "__main__":
    main()
