"""Runs the fits of one run: the main fit and, with guard=true, the fits for model selection against supervised."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import torch
from torch import Tensor

from ds3l_fast.data.row_index import build_row_index
from ds3l_fast.data.split import ImageDataset, Split
from ds3l_fast.models import scoring
from ds3l_fast.models.classifier import NeuralClassifier, OpenSetOutput
from ds3l_fast.solvers.base import FitResult, MetricsCallback, ModelSelectionResult
from ds3l_fast.solvers.iterative.checkpoints import CheckpointManager, CheckpointMigration
from ds3l_fast.solvers.iterative.model_selection import make_selection_folds, select_model
from ds3l_fast.solvers.iterative.monitoring import MetricsLog
from ds3l_fast.solvers.iterative.outer_set import partition_validation
from ds3l_fast.solvers.iterative.trainer import Trainer
from ds3l_fast.solvers.iterative.training_loop import TrainingResult, run_training_loop

MAIN_FIT_NAME = "main"


def fit_iteratively(
    trainer: Trainer,
    split: Split,
    run_directory: Path,
    migrate_checkpoint: CheckpointMigration = dict,
    callback: MetricsCallback | None = None,
) -> FitResult:
    """Train every model of a run, and return the selected one with its outputs.

    Args:
        trainer: Is reset for each fit.
        split: The data on which `trainer` was built.
        run_directory: Receives the checkpoints and metrics.jsonl. Existing checkpoints are resumed.
        migrate_checkpoint: Converts a checkpoint's tensors from an older format.
        callback: Receives each record of metrics.jsonl, on the main process.
    """
    settings = trainer.settings

    def train_model(name: str, labeled: ImageDataset, uses_pool: bool, log: MetricsLog | None = None) -> TrainingResult:
        trainer.reset(labeled, uses_pool)
        checkpoints = CheckpointManager(run_directory / "checkpoints", name, migrate_checkpoint)
        return run_training_loop(trainer, f"Training {name}", checkpoints, log or MetricsLog(), name == MAIN_FIT_NAME)

    metrics_path = run_directory / "metrics.jsonl" if trainer.distributed.is_main_process else None
    with closing(MetricsLog(metrics_path, settings.tensorboard, callback if metrics_path else None)) as metrics_log:
        main_fit = train_model(MAIN_FIT_NAME, split.labeled, settings.uses_pool, metrics_log)
    models = {"ds3l" if settings.uses_pool else "supervised": main_fit.model}
    selection = baseline_confidence = None
    if settings.guard and settings.uses_pool:
        if (validation := partition_validation(settings, split)[0]) is None:
            selection = _select_by_cross_validation(train_model, split.labeled, make_selection_folds(settings, split))
        models["supervised"] = train_model("supervised", split.labeled, False).model
        if validation is not None:
            selection = _select_on_validation_set(validation, models)
        baseline_batches = scoring.iterate_embeddings(models["supervised"], split.pool)
        baseline_confidence = torch.cat([probabilities.amax(1).cpu() for probabilities, _ in baseline_batches])

    selected_model = models[selection.selected_model] if selection else main_fit.model
    scores = scoring.score_pool(selected_model, split.labeled, split.pool)
    test, rows = split.test, build_row_index(split)
    labeled_embedding = scoring.compute_graph_embedding(scores.model, split.labeled)
    embedding = rows.concatenate_rows(labeled_embedding, scores.embedding.cpu())
    confidence = scores.model.estimate_confidence(scores.probabilities, scores.seen_score)
    return FitResult(
        model=scores.model,
        backbone_tensors={},
        pool=OpenSetOutput(scores.probabilities.cpu(), scores.seen_score.cpu(), confidence.cpu()),
        weights=main_fit.weight_function(scores).cpu(),  # from the selected model's scores, like the other columns
        embedding=embedding,
        out_of_fold=scores.out_of_fold._replace(rows=rows.labeled_rows[scores.out_of_fold.rows]),
        duplicate_of=torch.full((len(embedding),), -1),
        test=scoring.classify_dataset(scores.model, test) if test else None,
        test_predictions={
            name: scoring.predict_probabilities(model, test).argmax(1) for name, model in models.items() if test
        },
        model_selection=selection,
        baseline_confidence=baseline_confidence,
        resumed_from_step=main_fit.resumed_from_step,
        compile_seconds=trainer.engine.compile_seconds,
    )


def _select_on_validation_set(validation: ImageDataset, models: dict[str, NeuralClassifier]) -> ModelSelectionResult:
    ds3l, supervised = (scoring.predict_probabilities(models[name], validation) for name in ("ds3l", "supervised"))
    return select_model(ds3l, supervised, validation.targets, "val")


def _select_by_cross_validation(
    train_model: Callable[[str, ImageDataset, bool], TrainingResult], labeled: ImageDataset, folds: list[Tensor]
) -> ModelSelectionResult:
    tables = {name: torch.zeros(len(labeled), 3) for name in ("ds3l", "supervised")}
    is_held_out = torch.zeros(len(labeled), dtype=torch.bool)
    for fold_number, mask in enumerate(folds, 1):
        is_held_out |= mask
        for name, table in tables.items():
            model = train_model(f"fold-{fold_number}-{name}", labeled[~mask], name == "ds3l").model
            probabilities = scoring.predict_probabilities(model, labeled[mask])
            table[mask] = _reduce_to_three_classes(probabilities, labeled.targets[mask])
    true_columns = torch.ones_like(labeled.targets[is_held_out])
    return select_model(tables["ds3l"][is_held_out], tables["supervised"][is_held_out], true_columns, "folds")


def _reduce_to_three_classes(probabilities: Tensor, labels: Tensor) -> Tensor:
    """Return [N, 3]: the largest probability before the label's column, the label's, and the largest after it.

    That preserves the margins and the argmax ties, which are all that `select_model` reads.
    """
    columns, labels = torch.arange(probabilities.shape[1]), labels[:, None]
    max_before, max_after = ((probabilities * mask).amax(1) for mask in (columns < labels, columns > labels))
    return torch.stack([max_before, probabilities.gather(1, labels)[:, 0], max_after], 1).float()
