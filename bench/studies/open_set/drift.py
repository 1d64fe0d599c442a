"""Measure how often `predict` warns that a batch differs from the pool.

A third of each pool's subjects, and all images of one unseen class, are withheld from the fit as new images.

Usage: python -m ds3l_fast.bench.studies.open_set.drift DATA
"""

from collections import defaultdict

import numpy as np
from torch import Tensor

from ds3l_fast.analysis.drift import DriftMonitor, fit_drift_reference
from ds3l_fast.bench.studies.open_set.tasks import (
    OPEN_SET_COLLECTIONS,
    OpenSetTask,
    build_parser,
    generate_tasks,
    load_collection,
)
from ds3l_fast.solvers.closed_form.model import predict_with_embeddings

BATCH_SIZES = (1, 5, 10, 30, 100)
REPEATS = 40
POOL_KINDS = ("balanced", "clean", "skewed", "small", "bursts")


def measure_alarm_rates(task: OpenSetTask, foreign_features: Tensor) -> dict[str, list[float]]:
    """Return percentages by source: of images that are rejected, and of batches with a warning.

    The latter has a value for each of BATCH_SIZES, which is NaN if the source is smaller.
    """
    collection, rng = task.collection, np.random.default_rng(task.seed)
    subjects = np.arange(len(collection.classes)) if collection.subjects is None else collection.subjects
    absent_class = rng.choice(np.unique(collection.classes[task.truth < 0]))
    pool = task.pool[collection.classes[task.pool] != absent_class]
    is_new = (rng.random(subjects.max() + 1) < 1 / 3)[subjects[pool]]
    result, pool_slice = task._replace(pool=pool[~is_new]).fit(), slice(len(task.labeled), None)
    outputs = result.embedding[pool_slice].numpy(), result.seen_score[pool_slice].numpy()
    reference = fit_drift_reference(*outputs, result.subjects[pool_slice].numpy())
    assert reference is not None
    absent: np.ndarray = np.flatnonzero(collection.classes == absent_class)
    sources = {
        "like the pool": (collection.features[pool[is_new]], subjects[pool[is_new]]),
        "absent class": (collection.features[absent], subjects[absent]),
        "other collection": (foreign_features, np.arange(len(foreign_features))),
    }
    rates = defaultdict(list)
    for name, (features, source_subjects) in sources.items():
        _, seen_score, _, embedding = (
            output.numpy() for output in predict_with_embeddings(result.model.to_tensors(), features)
        )
        rates[name].append(100 * float((seen_score < 0).mean()))
        for size in BATCH_SIZES:
            alarms = []
            for _ in range(REPEATS if size <= len(features) else 0):
                rows = np.argsort(rng.random(source_subjects.max() + 1)[source_subjects])[:size]  # whole subjects
                monitor = DriftMonitor(reference)
                monitor.update(embedding[rows], seen_score[rows])
                alarms.append(monitor.describe_drift() is not None)
            rates[name].append(100 * float(np.mean(alarms)) if alarms else np.nan)
    return rates


def main() -> None:
    arguments, table = build_parser(__doc__, seeds=2, collections=OPEN_SET_COLLECTIONS).parse_args(), defaultdict(list)
    for kind in POOL_KINDS:
        for task in generate_tasks(arguments, kind):
            other_name = "trashnet" if task.collection.name != "trashnet" else "tomato"
            foreign_features = load_collection(arguments.data, other_name, task.collection.extractor).features[::4]
            for name, rates in measure_alarm_rates(task, foreign_features).items():
                table[f"{name}: {kind}"].append(rates)
    print("Rejected images, and batches with a warning by batch size, in percent: the mean (the range over tasks)\n")
    print(f"| Source | Rejected | {' | '.join(map(str, BATCH_SIZES))} |\n{'|---' * (len(BATCH_SIZES) + 2)}|")
    for name, rows in sorted(table.items()):
        columns = (column[~np.isnan(column)] for column in np.transpose(rows))
        cells = (
            f"{column.mean():.1f} ({column.min():.0f}-{column.max():.0f})" if len(column) else "-" for column in columns
        )
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
