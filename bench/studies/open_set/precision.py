"""Measure the coverage and the precision of `sort --min-precision`.

A task starts from 5 labels per class, and adds 100 suggested ones. Metrics are over the remaining unlabeled images.
The baseline for `--audit` is MAPIE's Learn then Test (`pip install mapie`).

Usage: python -m ds3l_fast.bench.studies.open_set.precision DATA
"""

import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from ds3l_fast.analysis.active_learning import select_queries
from ds3l_fast.analysis.precision import ALPHA, GRID_SIZE, AuditSample, certify_threshold, compute_expected_threshold
from ds3l_fast.bench.studies.open_set.results import ResultTable
from ds3l_fast.bench.studies.open_set.tasks import OPEN_SET_COLLECTIONS, OpenSetTask, build_parser, generate_tasks
from ds3l_fast.core.labels import UNLABELED, UNSEEN
from ds3l_fast.solvers.closed_form.fitting import fit

ROUND_SIZES = (25, 25, 50)
AUDIT_SIZES = (200, 400, 800)
AUDIT_REPEATS = 20
Certifier = Callable[[np.ndarray, AuditSample, float], float | None]


def label_suggestions(task: OpenSetTask) -> AuditSample:
    """Label ROUND_SIZES suggestions of `task` truthfully, and return the outcomes of the remaining pool images."""
    truth, labels, result = task.collection.classes[task.indices], task.labels, task.fit()
    for count in ROUND_SIZES:
        is_labeled = labels != UNLABELED
        arrays = result.embedding.numpy(), result.probabilities.numpy(), result.unseen.numpy()
        is_labeled[select_queries(*arrays, is_labeled, count, duplicate_of=result.duplicate_of.numpy()).rows] = True
        classes, labels[is_labeled] = np.unique(truth[is_labeled], return_inverse=True)
        result = fit(task.collection.features[task.indices], torch.from_numpy(labels), len(classes))
    outcome = np.where(result.unseen.numpy(), UNSEEN, classes[result.probabilities.argmax(1).numpy()])
    is_correct = outcome == np.where(np.isin(truth, classes), truth, UNSEEN)
    return AuditSample(result.confidence.numpy()[~is_labeled].astype(np.float64), is_correct[~is_labeled])


def certify_with_mapie(method: str, confidence: np.ndarray, sample: AuditSample, min_precision: float) -> float | None:
    """Like `certify_threshold`, on the same candidate thresholds, with MAPIE's multiple-testing `method`."""
    from mapie.risk_control import BinaryClassificationController, FWERFixedSequenceTesting

    controller = BinaryClassificationController(
        lambda values: np.column_stack([1 - values, values]),
        "precision",
        min_precision,
        confidence_level=1 - ALPHA,
        list_predict_params=np.unique(np.quantile(confidence, np.arange(GRID_SIZE) / GRID_SIZE, method="lower")),
        fwer_method=FWERFixedSequenceTesting(n_starts=3) if method == "fixed_sequence" else method,
    )
    with warnings.catch_warnings(action="ignore"):
        valid = controller.calibrate(sample.confidence, sample.is_correct.astype(int)).valid_predict_params
    return float(min(valid)) if len(valid) else None


def measure_threshold(pool: AuditSample, threshold: float | None, min_precision: float) -> tuple[float, float, float]:
    """Return the coverage and the precision in percent, and 100 if the precision is under `min_precision`, else 0."""
    if threshold is None or not (is_accepted := pool.confidence >= threshold).any():
        return 0.0, np.nan, 0.0
    precision = pool.is_correct[is_accepted].mean()
    return 100 * is_accepted.mean(), 100 * precision, 100.0 * (precision < min_precision)


def main() -> None:
    parser = build_parser(__doc__, seeds=2, collections=OPEN_SET_COLLECTIONS)
    parser.add_argument("--min-precision", type=float, default=0.98)
    parser.add_argument("--kinds", nargs="+", default=["balanced", "skewed"])
    arguments = parser.parse_args()
    target, results = arguments.min_precision, ResultTable("Coverage / precision / runs under the target, in percent")
    certifiers: dict[str, Certifier] = {
        "ds3l": certify_threshold,
        "ds3l, for new images": partial(certify_threshold, for_new_images=True),
        **{f"MAPIE {method}": partial(certify_with_mapie, method) for method in ("bonferroni_holm", "fixed_sequence")},
    }
    for kind in arguments.kinds:
        for task in generate_tasks(arguments, kind, 5):
            pool, rng = label_suggestions(task), np.random.default_rng(task.seed)
            threshold = compute_expected_threshold(pool.confidence, target)
            results.add_metrics(f"{kind}: no audit", task, *measure_threshold(pool, threshold, target))
            for size in AUDIT_SIZES if kind == "balanced" else ():  # a skewed pool is hardly larger than the audit
                for _ in range(AUDIT_REPEATS):
                    rows = rng.permutation(len(pool.confidence))[:size]
                    sample = AuditSample(pool.confidence[rows], pool.is_correct[rows])
                    for name, certify in certifiers.items():
                        metrics = measure_threshold(pool, certify(pool.confidence, sample, target), target)
                        results.add_metrics(f"{kind}: {size} rows, {name}", task, *metrics)
    print(results)


if __name__ == "__main__":
    main()
