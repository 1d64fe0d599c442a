"""Shared by the studies of the iterative solver: trainers, validation images and table rows."""

from typing import Any

import numpy as np
import torch
from torch import nn

from ds3l_fast.core.device import resolve_device
from ds3l_fast.core.fallbacks import FallbackLog
from ds3l_fast.core.settings import Settings
from ds3l_fast.data.builtin import load_official_subset
from ds3l_fast.data.split import ImageDataset, Split
from ds3l_fast.models import scoring
from ds3l_fast.models.classifier import NeuralClassifier
from ds3l_fast.models.feature_extractor import FeatureExtractor
from ds3l_fast.solvers.iterative.preparation import prepare_training
from ds3l_fast.solvers.iterative.trainer import Trainer


def get_unused_images(settings: Settings, split: Split) -> ImageDataset:
    """Return the seen-class training images of `settings.source` that `split` does not contain."""
    images = load_official_subset(settings.source, True, settings.data_dir)
    is_used = torch.isin(images.rows, torch.cat([split.labeled.rows, split.pool.rows]))
    return images[(~is_used & (images.targets >= 0)).nonzero()[:, 0]]


def build_study_trainer(settings: Settings, split: Split, module: nn.Module | None = None) -> Trainer:
    device = resolve_device(settings.device)
    extractor = FeatureExtractor(settings, device, FallbackLog())
    return Trainer(settings, *prepare_training(settings, split, device, extractor, module), FallbackLog())


def compute_accuracy(model: NeuralClassifier, images: ImageDataset) -> float:
    return 100 * (scoring.predict_probabilities(model, images).argmax(1) == images.targets).double().mean().item()


def format_median_row(name: str, metrics_by_seed: list[Any]) -> str:
    """Return a Markdown row with the median and the range of each column of `metrics_by_seed` [seeds, metrics]."""
    cells = [
        f"{np.median(column):.1f} ({column.min():.1f} to {column.max():.1f})"
        for column in np.transpose(metrics_by_seed)
    ]
    return "| " + " | ".join([name, *cells]) + " |"
