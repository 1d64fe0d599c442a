"""Measure how well the clusters of rejected images match their classes.

Labeling a cluster gives its most frequent class to all of its representatives, as the review page does.

Usage: python -m ds3l_fast.bench.studies.open_set.clusters DATA
"""

import numpy as np
import torch
from sklearn.metrics import adjusted_mutual_info_score

from ds3l_fast.analysis.clustering import OodClusters, select_representatives
from ds3l_fast.bench.studies.open_set.results import ResultTable
from ds3l_fast.bench.studies.open_set.tasks import OPEN_SET_COLLECTIONS, OpenSetTask, build_parser, generate_tasks
from ds3l_fast.core.labels import UNLABELED
from ds3l_fast.solvers.closed_form.fitting import ClosedFormResult, refit


def measure_clusters(clusters: OodClusters, classes: np.ndarray) -> tuple[float, float, float]:
    """Return the purity and the adjusted mutual information with `classes` [rows] in percent, and the cluster count."""
    cluster_ids, classes = clusters.cluster_ids[clusters.cluster_ids >= 0], classes[clusters.cluster_ids >= 0]
    majority_count = sum(np.bincount(classes[cluster_ids == index]).max() for index in range(len(clusters.sizes)))
    return (
        100 * majority_count / len(cluster_ids),
        100 * adjusted_mutual_info_score(classes, cluster_ids),
        len(clusters.sizes),
    )


def label_largest_cluster(task: OpenSetTask, result: ClosedFormResult, clusters: OodClusters) -> float:
    """Label the largest cluster, and return the recall in percent on its unlabeled images of the majority class."""
    classes, labels = task.collection.classes[task.indices], task.labels
    rows = np.flatnonzero(clusters.cluster_ids == 0)
    majority = rows[classes[rows] == np.bincount(classes[rows]).argmax()]
    label = int(task.truth[task.indices[majority[0]]])
    label = label if label >= 0 else task.num_classes
    by_typicality = rows[np.argsort(-clusters.typicality[rows], kind="stable")]
    labels[select_representatives(by_typicality, result.duplicate_of.numpy())] = label
    refitted = refit(result.embedding_index, torch.from_numpy(labels), max(task.num_classes, label + 1))
    is_correct = ((refitted.probabilities.argmax(1) == label) & ~refitted.unseen).numpy()[
        majority[labels[majority] == UNLABELED]
    ]
    return 100 * is_correct.mean() if len(is_correct) else np.nan


def main() -> None:
    results, recalls = (
        ResultTable("Purity / adjusted mutual information / clusters / recall after labeling the largest"),
        [],
    )
    for task in generate_tasks(
        build_parser(__doc__, seeds=6, collections=OPEN_SET_COLLECTIONS).parse_args(), "balanced"
    ):
        result = task.fit()
        if len((clusters := result.cluster_ood_samples()).sizes):
            recalls.append(label_largest_cluster(task, result, clusters))
            results.add_metrics(
                "ds3l", task, *measure_clusters(clusters, task.collection.classes[task.indices]), recalls[-1]
            )
        else:
            results.add_metrics("ds3l", task, np.nan, np.nan, np.nan, np.nan)
    print(results)
    print("Recall after labeling, by task:", np.sort(recalls).round())


if __name__ == "__main__":
    main()
