"""Measure open-set accuracy as true labels are added in rounds.

A task starts from five labels per class, and new labels can add classes. Accuracy is over the remaining unlabeled
images. Each round reuses the embedding index, as the review page does.

Usage: python -m ds3l_fast.bench.studies.open_set.active_learning DATA
"""

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
import torch

from ds3l_fast.analysis.active_learning import select_queries
from ds3l_fast.bench.studies.open_set.baselines import predict_kernel_ridge
from ds3l_fast.bench.studies.open_set.results import ResultTable
from ds3l_fast.bench.studies.open_set.tasks import OPEN_SET_COLLECTIONS, OpenSetTask, build_parser, generate_tasks
from ds3l_fast.core.labels import UNLABELED, UNSEEN
from ds3l_fast.solvers.closed_form.fitting import ClosedFormResult, refit

BATCH_SIZES = 25, 25, 50, 100
# Arguments: the fit, masks of the labeled and of the misclassified rows, the number of rows, a random generator.
Strategy = Callable[[ClosedFormResult, np.ndarray, np.ndarray, int, np.random.Generator], np.ndarray]


def select_suggestions(
    result: ClosedFormResult, is_labeled: np.ndarray, _: np.ndarray, count: int, __: object
) -> np.ndarray:
    arrays = result.embedding.numpy(), result.probabilities.numpy(), result.unseen.numpy()
    return select_queries(*arrays, is_labeled, count, duplicate_of=result.duplicate_of.numpy()).rows


STRATEGIES: dict[str, Strategy] = {
    "suggested": select_suggestions,
    "random": lambda _, is_labeled, __, count, rng: rng.permutation(np.flatnonzero(~is_labeled))[:count],
    "corrections": lambda _, is_labeled, is_wrong, count, rng: rng.permutation(np.flatnonzero(is_wrong))[:count],
}


def run_rounds(task: OpenSetTask, result: ClosedFormResult, strategy: Strategy) -> Iterator[tuple[float, ...]]:
    """Yield percentages for each round: our accuracy, kernel ridge's on the same labels, and two drops.

    A drop compares the fits before and after the round on the images that remain unlabeled. A class's first label makes
    the rejection of its images an error, so the second drop counts only images whose correct outcome is unchanged.
    """
    true_classes, rng = task.collection.classes[task.indices], np.random.default_rng(task.seed)
    labels, features = task.labels, task.collection.features[task.indices]
    is_labeled, truth = labels != UNLABELED, task.truth[task.indices]
    for count in BATCH_SIZES:
        was_correct = result.probabilities.argmax(1).where(~result.unseen, UNSEEN).numpy() == truth
        was_seen = truth != UNSEEN
        is_labeled[strategy(result, is_labeled, ~was_correct & ~is_labeled, count, rng)] = True
        classes, labels[is_labeled] = np.unique(true_classes[is_labeled], return_inverse=True)
        truth = np.where(np.isin(true_classes, classes), np.searchsorted(classes, true_classes), UNSEEN)
        result = refit(result.embedding_index, torch.from_numpy(labels), len(classes))
        is_correct = result.probabilities.argmax(1).where(~result.unseen, UNSEEN).numpy() == truth
        masks = is_correct, predict_kernel_ridge(features, labels, result) == truth, was_correct
        accuracy, baseline_accuracy, previous_accuracy = (100 * mask[~is_labeled].mean() for mask in masks)
        losses = (was_correct.astype(int) - is_correct) * (was_seen == (truth != UNSEEN))
        yield accuracy, baseline_accuracy, previous_accuracy - accuracy, 100 * losses[~is_labeled].mean()


def main() -> None:
    parser = build_parser(__doc__, seeds=3, collections=OPEN_SET_COLLECTIONS)
    parser.add_argument("--strategies", nargs="+", choices=list(STRATEGIES), default=list(STRATEGIES))
    arguments, results = parser.parse_args(), ResultTable("Open-set accuracy after 25 / 50 / 100 / 200 added labels")
    drops: dict[str, list[float]] = defaultdict(list)
    for kind in "balanced", "skewed":
        for task in generate_tasks(arguments, kind, 5):
            initial_result = task.fit()
            for name in arguments.strategies:
                accuracy, baseline_accuracy, drop, unchanged_class_drop = zip(
                    *run_rounds(task, initial_result, STRATEGIES[name]), strict=True
                )
                results.add_metrics(f"{kind}, {name}", task, *accuracy)
                results.add_metrics(f"{kind}, {name}, kernel ridge", task, *baseline_accuracy)
                drops[name] += drop
                drops[f"{name}, without newly labeled classes"] += unchanged_class_drop
    print(results)
    for name, values in drops.items():
        large_count = sum(value > 2 for value in values)
        print(f"{name}: the largest drop is {max(values):.1f}; {large_count} of {len(values)} rounds drop by over 2.")


if __name__ == "__main__":
    main()
