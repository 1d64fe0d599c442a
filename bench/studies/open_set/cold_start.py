"""Measure the accuracy that a budget of labels reaches on a pool that starts with none.

The pool is a whole collection, in an order that the seed draws. As in scores.csv, every image counts, a labeled one as
correct, and a rejected one as wrong. Each round is a full fit, as in `train`.

Usage: python -m ds3l_fast.bench.studies.open_set.cold_start DATA
"""

import numpy as np
import torch
from torch import Tensor

from ds3l_fast.analysis.active_learning import select_queries
from ds3l_fast.analysis.clustering import OodClusters
from ds3l_fast.bench.studies.open_set.results import ResultTable
from ds3l_fast.bench.studies.open_set.tasks import OPEN_SET_COLLECTIONS, build_parser, generate_tasks
from ds3l_fast.core.labels import UNLABELED
from ds3l_fast.solvers.closed_form.fitting import ClosedFormResult, fit

SCHEDULES = {"suggested, 25 + 25": (25, 25), "suggested, 50 at once": (50,)}


def fit_labeled_rows(
    features: Tensor, truth: np.ndarray, is_labeled: np.ndarray
) -> tuple[ClosedFormResult, np.ndarray]:
    """Fit to the `truth` of the rows `is_labeled`. Return the result, and the mask of correct rows."""
    labels = np.full(len(truth), UNLABELED)
    classes, labels[is_labeled] = np.unique(truth[is_labeled], return_inverse=True)
    result = fit(features, torch.from_numpy(labels), len(classes))
    is_correct = (classes[result.probabilities.argmax(1).numpy()] == truth) & ~result.unseen.numpy()
    return result, is_correct | is_labeled


def run_schedule(
    features: Tensor, truth: np.ndarray, result: ClosedFormResult, batch_sizes: tuple[int, ...]
) -> tuple[float, float]:
    """Label the suggestions of `result` in rounds. Return the accuracy on the pool and on its unlabeled part."""
    is_labeled, is_correct = np.zeros((2, len(truth)), bool)
    for count in batch_sizes:
        arrays = result.embedding.numpy(), result.probabilities.numpy(), result.unseen.numpy()
        is_labeled[select_queries(*arrays, is_labeled, count, duplicate_of=result.duplicate_of.numpy()).rows] = True
        result, is_correct = fit_labeled_rows(features, truth, is_labeled)
    return 100 * is_correct.mean(), 100 * is_correct[~is_labeled].mean()


def compute_purity(clusters: OodClusters, truth: np.ndarray) -> float:
    """Return the percentage of images that are of the most frequent class of their cluster."""
    members = (truth[clusters.cluster_ids == index] for index in range(len(clusters.sizes)))
    return 100 * sum(np.bincount(classes).max() for classes in members) / len(truth)


def main() -> None:
    arguments = build_parser(__doc__, seeds=4, collections=OPEN_SET_COLLECTIONS).parse_args()
    accuracies = ResultTable("Accuracy after 50 labels: of the pool / of its unlabeled images")
    clusterings = ResultTable("Before any label: the number of clusters / their purity")
    for task in generate_tasks(arguments):
        order = torch.from_numpy(np.random.default_rng(task.seed).permutation(len(task.collection.classes)))
        features, truth = task.collection.features[order], task.collection.classes[order]
        initial_result = fit(features, torch.full((len(truth),), UNLABELED), 0)
        clusters = initial_result.cluster_ood_samples()
        clusterings.add_metrics("clusters", task, len(clusters.sizes), compute_purity(clusters, truth))
        for name, batch_sizes in SCHEDULES.items():
            accuracies.add_metrics(name, task, *run_schedule(features, truth, initial_result, batch_sizes))
        is_labeled = np.arange(len(truth)) < 50
        is_correct = fit_labeled_rows(features, truth, is_labeled)[1]
        accuracies.add_metrics("random", task, 100 * is_correct.mean(), 100 * is_correct[~is_labeled].mean())
    print(accuracies, clusterings, sep="\n")


if __name__ == "__main__":
    main()
