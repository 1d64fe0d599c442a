"""Writes the result files of a finished run, and computes the metrics of result.json."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds3l_fast.analysis.clustering import NO_CLUSTER, cluster_ood_samples, find_cluster_class_matches
from ds3l_fast.analysis.drift import fit_drift_reference
from ds3l_fast.analysis.label_issues import find_label_issues
from ds3l_fast.analysis.pool_accuracy import NO_CLASS_ACCURACY, compute_held_out_accuracy, estimate_pool_accuracy
from ds3l_fast.core.labels import UNLABELED
from ds3l_fast.core.logging import logger
from ds3l_fast.data.row_index import build_row_index, get_row_ids, get_row_labels
from ds3l_fast.data.split import Split
from ds3l_fast.labels.overrides import apply_class_exclusions, apply_user_labels
from ds3l_fast.ood.metrics import compute_ood_metrics
from ds3l_fast.runs.embedding_table import EMBEDDING_TABLE_FILE, EmbeddingTable, write_embedding_table
from ds3l_fast.runs.model_file import write_model
from ds3l_fast.runs.pool import read_review_annotations
from ds3l_fast.runs.pool_reference import PoolReference, write_pool_reference
from ds3l_fast.solvers.base import FitResult
from ds3l_fast.solvers.registry import get_solver
from ds3l_fast.standalone.files import write_csv
from ds3l_fast.standalone.listing import UNSEEN_LABEL
from ds3l_fast.standalone.predict_loop import pack_pool_outputs

NUM_TOP_PROBABILITIES = 8


class PoolDecisions(NamedTuple):
    """The [pool] outputs of the model, overridden by the user's labels."""

    prediction: np.ndarray  # class indices
    confidence: np.ndarray
    seen_score: np.ndarray


def write_results(run_directory: Path, split: Split, fit_result: FitResult) -> dict[str, Any]:
    """Write the model and the tables of `fit_result` into `run_directory`, and return their entries of result.json."""
    table, outputs = _build_embedding_table(split, fit_result), fit_result.pool
    annotations = read_review_annotations(fit_result.model.settings)
    decisions = apply_class_exclusions(
        annotations.encode_exclusions(split.pool.ids.tolist(), split.classes) if annotations else {},
        outputs.probabilities.numpy(),
        outputs.confidence.numpy(),
        outputs.seen_score.numpy(),
    )
    pool = PoolDecisions(*apply_user_labels(table.labels[table.in_pool], *decisions))
    weights = fit_result.weights.numpy()
    cluster_ids, cluster_summary = _cluster_rejected_images(split, fit_result, table, pool)
    confirmed_labels = annotations["confirmed_labels"] if annotations else {}
    label_issues = [row for row in _list_label_issues(table, split.classes) if confirmed_labels.get(row[0]) != row[1]]

    _write_scores(run_directory / "scores.csv", split, table, pool, weights, cluster_ids)
    if fit_result.baseline_confidence is not None:
        rows = zip(split.pool.ids, fit_result.baseline_confidence.numpy(), strict=True)
        write_csv(run_directory / "baseline.csv", ("id", "confidence"), rows)
    if split.skipped:
        write_csv(run_directory / "skipped.csv", ("id", "reason"), split.skipped)
    write_csv(run_directory / "label_issues.csv", ("id", "label", "suggested", "score"), label_issues)
    write_model(run_directory, fit_result.model, fit_result.backbone_tensors)
    write_embedding_table(run_directory / EMBEDDING_TABLE_FILE, table)
    write_pool_reference(run_directory, _build_pool_reference(split, fit_result, table, pool))

    detectors = {"softmax": table.max_softmax, "weight": weights, "seen_score": pool.seen_score}
    return {
        "pool_accuracy": _estimate_accuracy(fit_result, table, pool),
        **_compute_test_metrics(split, fit_result, pool.prediction[pool.seen_score >= 0]),
        **compute_ood_metrics([] if split.seen is None else split.seen.numpy(), detectors),
        "guard": fit_result.model_selection and fit_result.model_selection.to_json_dict(),
        "pool_images": len(split.pool),
        "unseen_images": int((pool.seen_score < 0).sum()),
        "duplicate_images": int((table.duplicate_of[table.in_pool] >= 0).sum()),
        "skipped_images": len(split.skipped),
        **cluster_summary,
        "label_issues": len(label_issues),
        "resumed_from_step": fit_result.resumed_from_step,
        "compile_seconds": fit_result.compile_seconds,
    }


def _build_embedding_table(split: Split, fit_result: FitResult) -> EmbeddingTable:
    row_index = build_row_index(split)
    ids = get_row_ids(split, row_index)
    top_count = min(NUM_TOP_PROBABILITIES, len(split.model_classes))
    pool_probabilities = fit_result.pool.probabilities.topk(top_count).values.float()
    labeled_probabilities = torch.eye(1, top_count).expand(len(split.labeled), -1)
    return EmbeddingTable(
        ids=ids,
        in_pool=np.arange(len(ids)) >= len(row_index.labeled_only_indices),
        labels=get_row_labels(split, row_index).numpy(),
        embedding=fit_result.embedding.half().numpy(),
        top_probabilities=row_index.concatenate_rows(labeled_probabilities, pool_probabilities).numpy(),
        duplicate_of=fit_result.duplicate_of.numpy(),
        held_out_rows=fit_result.out_of_fold.rows.numpy(),
        held_out=fit_result.out_of_fold.probabilities.float().numpy(),
        truly_seen=np.empty(0, bool) if split.seen is None else split.seen.numpy(),
    )


def _cluster_rejected_images(
    split: Split, fit_result: FitResult, table: EmbeddingTable, pool: PoolDecisions
) -> tuple[np.ndarray, dict[str, Any]]:
    """Return the [pool] cluster ids, and the entries `groups` and `doubts` of result.json, which count from 1."""
    non_pool_labels = table.labels[~table.in_pool]
    is_rejected = np.concatenate([np.zeros(len(non_pool_labels), bool), pool.seen_score < 0])
    row_classes = np.concatenate([non_pool_labels, pool.prediction])
    features = table.embedding if fit_result.cluster_features is None else fit_result.cluster_features.numpy()
    clusters = cluster_ood_samples(features, is_rejected, classes=row_classes, duplicate_of=table.duplicate_of)
    matches = find_cluster_class_matches(table.embedding, row_classes, table.labels, clusters)
    return clusters.cluster_ids[table.in_pool], {
        "groups": [
            {"group": number, "images": int(size), "typical": [table.ids[row] for row in rows]}
            for number, (size, rows) in enumerate(zip(clusters.sizes, clusters.typical_rows, strict=True), 1)
        ],
        "doubts": [
            {
                "class": split.classes[match.label],
                "group": match.cluster_id + 1,
                "filed": int(((pool.prediction == match.label) & (pool.seen_score >= 0)).sum()),
                "images": int(clusters.sizes[match.cluster_id]),
            }
            for match in matches
        ],
    }


def _list_label_issues(table: EmbeddingTable, classes: list[str]) -> list[tuple[str, str, str, float]]:
    issues = find_label_issues(table.held_out, table.labels[table.held_out_rows])
    rows = table.held_out_rows[issues.rows]
    return [
        (table.ids[row], classes[table.labels[row]], classes[suggested_label], round(float(score), 4))
        for row, suggested_label, score in zip(rows, issues.suggested_labels, issues.score, strict=True)
    ]


def _write_scores(
    path: Path, split: Split, table: EmbeddingTable, pool: PoolDecisions, weights: np.ndarray, cluster_ids: np.ndarray
) -> None:
    class_names = np.array(split.model_classes, dtype=object)[pool.prediction]
    is_rejected = pool.seen_score < 0
    columns: dict[str, Any] = {
        "id": split.pool.ids,
        "prediction": class_names,
        "confidence": pool.confidence,
        "weight": weights,
        "seen_score": pool.seen_score,
        "unseen": is_rejected.astype(int),
        "group": ["" if cluster_id == NO_CLUSTER else cluster_id + 1 for cluster_id in cluster_ids.tolist()],
        "duplicate_of": ["" if row < 0 else table.ids[row] for row in table.duplicate_of[table.in_pool].tolist()],
        "outcome": np.where(is_rejected, UNSEEN_LABEL, class_names),
    }
    write_csv(path, list(columns), zip(*columns.values(), strict=True))


def _build_pool_reference(
    split: Split, fit_result: FitResult, table: EmbeddingTable, pool: PoolDecisions
) -> PoolReference:
    digests = split.pool.digests
    pool_outputs = b"" if digests is None else pack_pool_outputs(digests, *pool)
    # Frames of one subject share its non-negative id. Other images get a negative id, which duplicates share.
    subjects = np.full(len(table.ids), -1) if fit_result.subjects is None else fit_result.subjects.numpy()
    subjects = np.where(subjects >= 0, subjects, -1 - table.original_rows)[table.in_pool]
    is_unlabeled = table.labels[table.in_pool] == UNLABELED
    embedding = table.embedding[table.in_pool]
    drift = fit_drift_reference(embedding[is_unlabeled], pool.seen_score[is_unlabeled], subjects[is_unlabeled])
    return PoolReference(pool_outputs, drift)


def _estimate_accuracy(fit_result: FitResult, table: EmbeddingTable, pool: PoolDecisions) -> dict[str, Any]:
    """Return the entry `pool_accuracy` of result.json, and warn if the held-out accuracy is near chance."""
    if not (table.labels >= 0).any():
        return NO_CLASS_ACCURACY._asdict()
    held_out = fit_result.held_out_accuracy or compute_held_out_accuracy(
        table.held_out, table.labels[table.held_out_rows]
    )
    if held_out.is_near_chance:
        logger.warning(
            f"The accuracy on {held_out.label_count:,} held-out labels is {held_out.accuracy:.0%}, near chance "
            f"({held_out.chance_accuracy:.0%}). Likely causes: labels that are attached to the wrong images (a shifted "
            "or re-sorted table); classes that do not differ in appearance; or details that are lost at the model's "
            "resolution (raise --image-size, crop to the object, or try --finetune)."
        )
    is_labeled = table.labels[table.in_pool] != UNLABELED
    max_check_count = get_solver(fit_result.model.settings).max_check_count
    return estimate_pool_accuracy(pool.confidence, is_labeled, held_out, max_check_count)._asdict()


def _compute_test_metrics(split: Split, fit_result: FitResult, accepted_classes: np.ndarray) -> dict[str, Any]:
    """Return the test metrics of result.json. The test set may include unseen classes, which have negative labels.

    `accepted_classes` has the class of each pool image that was not rejected. A metric over no images is None.
    """
    labels = predictions = torch.empty(0, dtype=torch.long)
    is_rejected = torch.empty(0, dtype=torch.bool)
    if split.test and fit_result.test:
        labels, predictions = split.test.targets, fit_result.test.probabilities.argmax(1)
        is_rejected = fit_result.test.seen_score < 0
    is_seen, is_correct = labels >= 0, predictions == labels
    model_accuracies = {
        name: _compute_fraction((model_predictions == labels)[is_seen])
        for name, model_predictions in fit_result.test_predictions.items()
    }
    num_classes = len(split.classes)
    labeled_counts = split.labeled.targets.bincount(minlength=num_classes)
    pool_counts = np.bincount(accepted_classes, minlength=num_classes)
    test_counts = labels[is_seen].bincount(minlength=num_classes).tolist()
    correct_counts = labels[is_correct].bincount(minlength=num_classes).tolist()
    return {
        "test_sorted_right": _compute_fraction(torch.where(is_seen, is_correct & ~is_rejected, is_rejected)),
        "test_accuracy": _compute_fraction(is_correct[is_seen]),
        "test_seen_rejected": _compute_fraction(is_rejected[is_seen]),
        "test_unseen_rejected": _compute_fraction(is_rejected[~is_seen]),
        "supervised_test_accuracy": model_accuracies.get("supervised"),
        "ds3l_test_accuracy": model_accuracies.get("ds3l"),
        "per_class": [
            {
                "class": name,
                "labeled": int(labeled_counts[index]),
                "pool": int(pool_counts[index]),
                "test": test_counts[index],
                "test_accuracy": correct_counts[index] / test_counts[index] if test_counts[index] else None,
            }
            for index, name in enumerate(split.classes)
        ],
    }


def _compute_fraction(mask: Tensor) -> float | None:
    return float(mask.double().mean()) if len(mask) else None
