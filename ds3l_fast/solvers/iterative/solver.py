"""`Solver` for `solver=steps`: DS3L by gradient steps, as in the paper."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ds3l_fast.analysis.pool_accuracy import HeldOutAccuracy
from ds3l_fast.core.formatting import quote_path
from ds3l_fast.core.settings import Settings
from ds3l_fast.core.timing import measure_phase
from ds3l_fast.data.row_index import build_row_index, get_row_labels
from ds3l_fast.data.split import Split
from ds3l_fast.models.classifier import NeuralClassifier
from ds3l_fast.solvers.base import FitContext, FitResult, ModelSelectionResult, Solver
from ds3l_fast.standalone.errors import TrainingInterrupted


class IterativeSolver:
    max_check_count = 30

    def describe_run(self, settings: Settings, device: torch.device) -> str:
        method = f"{settings.base} with {settings.weights} weights" if settings.uses_pool else "supervised"
        training = f"augment={settings.augment}, optimizer={settings.optimizer}"
        return f"{method}, {settings.model}, {training}, {settings.steps:,} steps on {device}"

    def fit(self, context: FitContext) -> FitResult:
        # The meta-step is slow to import, and loading a model does not need it.
        from ds3l_fast.solvers.iterative.guarded_training import fit_iteratively
        from ds3l_fast.solvers.iterative.preparation import prepare_training
        from ds3l_fast.solvers.iterative.training_cache import TrainingCache

        settings, run_directory = context.settings, context.run_directory
        if not settings.finetune:
            settings = replace(settings, precision=context.extractor.backbone.precision)  # after its parity check
        classifier, inputs = prepare_training(
            settings, context.split, context.device, context.extractor, context.module
        )
        cache = context.training_cache or TrainingCache()
        trainer = cache.get_trainer(
            settings, classifier, inputs, context.fallbacks, context.distributed, context.components
        )
        context.on_start(trainer.settings, dict(classifier.named_parameters()))
        cache.restore_supervised_checkpoint(run_directory / "checkpoints")
        try:
            with measure_phase("scoring"):
                result = fit_iteratively(trainer, inputs, run_directory, context.migrate_checkpoint, context.callback)
        except TrainingInterrupted as interruption:
            message = f"{interruption} Resume with: ds3l train --out {quote_path(run_directory)} --resume"
            raise TrainingInterrupted(message) from None
        if context.training_cache:
            cache.store_supervised_checkpoint(run_directory / "checkpoints")
        return replace(result, held_out_accuracy=_get_selection_accuracy(result.model_selection, context.split))

    def build_empty_model(
        self, settings: Settings, metadata: dict[str, Any], tensors: dict[str, Tensor], module: nn.Module | None
    ) -> NeuralClassifier:
        return NeuralClassifier.build_empty(settings, metadata, tensors, module)


def _get_selection_accuracy(selection: ModelSelectionResult | None, split: Split) -> HeldOutAccuracy | None:
    """Return the accuracy from `selection`. The graph's own is biased: the network trained on its held-out labels."""
    if selection is None or selection.selected_accuracy is None:
        return None
    labels = get_row_labels(split, build_row_index(split)).numpy()
    frequencies = np.bincount(labels[labels >= 0]) / (labels >= 0).sum()
    return HeldOutAccuracy(selection.selected_accuracy, float(frequencies @ frequencies), selection.image_count)


SOLVER: Solver = IterativeSolver()
