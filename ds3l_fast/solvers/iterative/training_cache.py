"""Reuses the trainer across consecutive runs that differ only in the pool's unseen-class ratio."""

from dataclasses import replace
from pathlib import Path

from ds3l_fast.core.distributed import DistributedContext
from ds3l_fast.core.fallbacks import FallbackLog
from ds3l_fast.core.logging import log_scope
from ds3l_fast.core.settings import BUILTIN_DATASETS, Settings
from ds3l_fast.core.tensor_io import TensorFileContent
from ds3l_fast.data.split import Split
from ds3l_fast.meta.fused import FusedEngine
from ds3l_fast.models.classifier import NeuralClassifier
from ds3l_fast.solvers.base import CustomComponents
from ds3l_fast.solvers.iterative.checkpoints import CheckpointManager
from ds3l_fast.solvers.iterative.guarded_training import MAIN_FIT_NAME
from ds3l_fast.solvers.iterative.preflight import build_validated_trainer
from ds3l_fast.solvers.iterative.trainer import Trainer


class TrainingCache:
    """Holds the last traced and validated trainer and, for a supervised run, its final checkpoint.

    The initial model and the labeled images depend on the seed alone. So one trainer serves every ratio, and the
    supervised model is the same at each.
    """

    def __init__(self) -> None:
        self._key: tuple[Settings, CustomComponents] | None = None
        self._supervised_checkpoint: TensorFileContent | None = None

    def get_trainer(
        self,
        settings: Settings,
        classifier: NeuralClassifier,
        split: Split,
        fallbacks: FallbackLog,
        distributed: DistributedContext,
        components: CustomComponents,
    ) -> Trainer:
        """Return a trainer at step 0 on `split`. `fallbacks` receives its disabled optimizations."""
        # White levels, and the ZCA statistics of image files, are computed from the pool.
        is_pool_dependent = split.white_levels or (settings.zca and settings.source not in BUILTIN_DATASETS)
        key = settings if is_pool_dependent else replace(settings, ratio=0.0), components
        if key != self._key:
            self._trainer = build_validated_trainer(settings, classifier, split, fallbacks, distributed, components)
            self._key, self._dropped, self._supervised_checkpoint = key, dict(fallbacks.dropped), None
            return self._trainer
        fallbacks.dropped |= self._dropped
        self._trainer.load_split(split, settings.ratio)
        if isinstance(self._trainer.engine, FusedEngine):
            self._trainer.engine.compiler.compile_seconds = 0.0
        return self._trainer

    def restore_supervised_checkpoint(self, checkpoint_directory: Path) -> None:
        """Write the cached final checkpoint, if any, to `checkpoint_directory`, so that the run takes no steps."""
        if self._supervised_checkpoint:
            tensors, metadata = self._supervised_checkpoint
            pool_tables = self._trainer.pool_state.state_dict()  # unused by this fit, but sized by the current pool
            CheckpointManager(checkpoint_directory, MAIN_FIT_NAME).save(tensors | pool_tables, metadata)

    def store_supervised_checkpoint(self, checkpoint_directory: Path) -> None:
        """Cache the final checkpoint in `checkpoint_directory` if the run is supervised."""
        if not self._trainer.settings.uses_pool:
            with log_scope(quiet=True):
                self._supervised_checkpoint = CheckpointManager(checkpoint_directory, MAIN_FIT_NAME).load()
