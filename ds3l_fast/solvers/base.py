"""The interface between `train` and a solver: what it is given, what it must implement and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

import torch
from torch import Tensor, nn

from ds3l_fast.analysis.pool_accuracy import HeldOutAccuracy
from ds3l_fast.core.distributed import DistributedContext
from ds3l_fast.core.fallbacks import FallbackLog
from ds3l_fast.core.settings import Settings
from ds3l_fast.data.sampling import OutOfFoldPredictions
from ds3l_fast.data.split import Split

if TYPE_CHECKING:
    from ds3l_fast.models.classifier import OpenSetClassifier, OpenSetOutput
    from ds3l_fast.models.feature_extractor import FeatureExtractor
    from ds3l_fast.solvers.iterative.training_cache import TrainingCache

type Transform = Callable[[Tensor], Tensor]  # augments one input
type MetricsCallback = Callable[[dict[str, Any]], object]  # takes one record of metrics.jsonl


@dataclass(frozen=True)
class ModelSelectionResult:
    """The `guard`'s comparison of DS3L with the supervised baseline, on labels that neither was fitted to.

    Accuracies are closed-set, with no rejection. They are None if too few labels could be held out.
    """

    selected_model: Literal["ds3l", "supervised", "blend"]  # "blend" is a logit ensemble of the two
    held_out_source: Literal["folds", "val"]
    image_count: int = 0
    ds3l_win_probability: float = 0.5
    gain_standard_error: float | None = None  # of the difference that `ds3l_win_probability` tests
    ds3l_accuracy: float | None = None
    supervised_accuracy: float | None = None
    selected_accuracy: float | None = None
    ds3l_weight: float | None = None  # in the ensemble

    def to_json_dict(self) -> dict[str, Any]:
        """Return the value of `guard` in result.json."""
        return {
            "delivered": self.selected_model,
            "chance_ds3l_better": self.ds3l_win_probability,
            "ds3l_accuracy": self.ds3l_accuracy,
            "supervised_accuracy": self.supervised_accuracy,
            "images": self.image_count,
            "held_out": self.held_out_source,
            "ds3l_share": self.ds3l_weight,
        }


@dataclass(frozen=True)
class CustomComponents:
    """The caller's own parts of a training step: the arguments of `train` with these names."""

    transform: Transform | None = None
    strong_transform: Transform | None = None
    weight_net: nn.Module | None = None

    @property
    def has_transform(self) -> bool:
        return self.transform is not None or self.strong_transform is not None


NO_COMPONENTS = CustomComponents()


@dataclass(frozen=True)
class FitContext:
    """The inputs of `Solver.fit`."""

    settings: Settings
    split: Split  # the images, not their features
    device: torch.device
    extractor: "FeatureExtractor"
    fallbacks: FallbackLog
    distributed: DistributedContext
    run_directory: Path
    # The solver calls this once, before it trains, with the settings as it resolved them and the initial parameters.
    on_start: Callable[[Settings, dict[str, Tensor]], None]
    migrate_checkpoint: Callable[[dict[str, Tensor]], dict[str, Tensor]]  # upgrades the tensors of an older format
    module: nn.Module | None = None  # the caller's own network
    training_cache: "TrainingCache | None" = None  # shared by the runs of a sweep
    components: CustomComponents = NO_COMPONENTS
    callback: MetricsCallback | None = None


@dataclass(frozen=True)
class FitResult:
    """The selected model and its outputs, from which a run directory is written.

    Every tensor is on the CPU. Rows are those of `data.row_index`: labeled images outside the pool, then the pool.
    """

    model: "OpenSetClassifier"
    backbone_tensors: dict[str, Tensor]  # the frozen backbone's weights, if `model` does not hold them
    pool: "OpenSetOutput"
    weights: Tensor  # [pool]: the DS3L weights
    embedding: Tensor  # [rows, dimensions], of unit length
    out_of_fold: OutOfFoldPredictions
    duplicate_of: Tensor  # [rows]: an earlier row, or -1
    test: "OpenSetOutput | None"
    test_predictions: dict[str, Tensor]  # [test] classes from each of "ds3l" and "supervised" that was fitted
    model_selection: ModelSelectionResult | None = None
    held_out_accuracy: HeldOutAccuracy | None = None  # set if the accuracy of `out_of_fold` would be biased
    baseline_confidence: Tensor | None = None  # [pool]: the supervised model's largest class probability
    cluster_features: Tensor | None = None  # [rows, any]: the space to cluster in, if not `embedding`
    subjects: Tensor | None = None  # [rows]: equal for frames of one subject, and -1 where unknown
    resumed_from_step: int = 0
    compile_seconds: float = 0.0


class Solver(Protocol):
    """Fits an open-set classifier to a split. `registry.get_solver` returns the one that the settings name."""

    # An estimate of the pool's accuracy is at best as precise as a sample of this size, because of calibration error.
    max_check_count: int

    def describe_run(self, settings: Settings, device: torch.device) -> str:
        """Return the method, the model and the workload in a few words, for the first line of the log."""

    def fit(self, context: FitContext) -> FitResult | None:
        """Fit a model. Every process calls this, and any but the main one may get None."""

    def build_empty_model(
        self, settings: Settings, metadata: dict[str, Any], tensors: dict[str, Tensor], module: nn.Module | None
    ) -> "OpenSetClassifier":
        """Return a model whose state dict has the keys and shapes of `tensors`, for loading them into.

        Args:
            settings: The run's settings.
            metadata: The metadata of model.safetensors.
            tensors: Its tensors.
            module: The caller's own network, if the run trained one.
        """
