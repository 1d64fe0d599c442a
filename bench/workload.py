"""Trainers on synthetic images, for timing and comparing the engines without a dataset."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ds3l_fast.core.distributed import SINGLE_PROCESS, DistributedContext
from ds3l_fast.core.fallbacks import FallbackLog
from ds3l_fast.core.settings import Settings
from ds3l_fast.data.split import Split
from ds3l_fast.models.architectures import is_builtin_architecture
from ds3l_fast.models.classifier import NeuralClassifier
from ds3l_fast.solvers import presets
from ds3l_fast.solvers.iterative import methods
from ds3l_fast.solvers.iterative.trainer import Trainer


def make_paper_settings(model: str, base: str, **options: Any) -> Settings:
    """Return the paper's preset with `options`, no pseudo-label threshold, and no ramp-up of the unsupervised loss."""
    methods.import_method(base)
    base_options = {"source": "mnist" if model.startswith(("cnn", "strided")) else "cifar10", "preset": "paper"}
    base_options |= {"model": model, "base": base}
    overrides: dict[str, Any] = {"threshold": 0.0, "ramp": 0.0, "zca": False, "steps": 10**9, "lr_schedule": "constant"}
    if not is_builtin_architecture(model):
        overrides |= {"init": "random", "lr": 1e-4}
    return presets.resolve_settings(base_options | overrides | options)


def make_synthetic_split(shape: tuple[int, int, int], num_classes: int, pool_size: int = 1024) -> Split:
    """Return smooth random images of `shape` (channels, height, width). The pool mirrors the labeled images."""
    generator = torch.Generator().manual_seed(0)
    low_resolution = torch.rand(max(pool_size, num_classes), shape[0], 6, 6, generator=generator)
    images = (255 * F.interpolate(low_resolution, shape[1:], mode="bilinear")).byte()
    return Split.from_tensors((images, torch.arange(len(images)) % num_classes), images[:pool_size].flip(3))


def make_trainer(
    settings: Settings,
    split: Split,
    device: torch.device,
    module: nn.Module | None = None,
    distributed: DistributedContext = SINGLE_PROCESS,
    fallbacks: FallbackLog | None = None,
) -> Trainer:
    """Return a trainer on `split` with a random pool state. Without `fallbacks`, a failed optimization raises."""
    torch.manual_seed(settings.seed)
    classifier = NeuralClassifier(settings, split.classes, split.labeled.shape, module).to(device)
    split = split.replace_subsets({name: subset.move_to_device(device) for name, subset in split.subsets.items()})
    trainer = Trainer(settings, classifier, split, fallbacks or FallbackLog(), distributed)
    randomize_pool_state(trainer)
    return trainer


def randomize_pool_state(trainer: Trainer) -> None:
    """Fill the per-image tables of `trainer`, so that no loss starts at zero and no step rebuilds the graph."""
    trainer.graph_refresh_steps.clear()
    probabilities = (2 * torch.randn(len(trainer.pool), len(trainer.classifier.classes))).softmax(1)
    trainer.pool_state.update_tables(
        {"seen_score": torch.randn(len(trainer.pool)), "graph_target": probabilities, "ensemble": probabilities}
    )
