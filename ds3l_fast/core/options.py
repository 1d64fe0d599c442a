"""The static type of the settings that `train` takes as keyword arguments."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

if TYPE_CHECKING:
    from torch.utils.data import DataLoader, Dataset

type TorchData = Dataset | DataLoader  # evaluated lazily, so that this module does not import torch


class TrainOptions(TypedDict, total=False):
    """The fields of `Settings` as optional keyword arguments, except `source` and `model`, which `train` declares."""

    labeled: str | Path | Sequence[str | Path] | TorchData
    sheets: Sequence[str | Path]
    keep_classes: str | Sequence[str]
    leaf_classes: bool
    unlabeled: str | Path | TorchData
    val: str | Path | TorchData
    test: str | Path | TorchData
    subject_pattern: str
    data_dir: str | Path
    ratio: float
    seen_classes: str | Sequence[str | int]
    labels_per_class: int
    pool_size: int
    protocol: str
    image_size: int
    channels: str | Sequence[int]
    white_level: int
    color_correction: bool
    base: str
    weights: str
    preset: str
    solver: str
    engine: str
    steps: int
    seed: int
    device: str
    precision: str
    compile: str
    kernels: bool
    cuda_graph: bool
    cuda_streams: int
    threads: int
    checkpoint_every: int
    guard: bool
    tensorboard: bool
    init: str | Path
    finetune: bool
    labeled_batch: int
    unlabeled_batch: int
    optimizer: str
    lr: float
    muon_pace: float
    lr_schedule: str
    momentum: float
    weight_decay: float
    label_smoothing: float
    average_decay: float
    averaged: bool
    mirrored: bool
    augment: str
    shift: float
    noise: float
    zca: bool
    labeled_strength: float
    student_strength: float
    coefficient: float
    start: float
    ramp: float
    threshold: float
    ensemble_decay: float
    vat_epsilon: float
    vat_sharpening: float
    rotation: float
    graph_targets: float
    meta_every: int
    outer_holdout: float
    outer_val: bool
    gate_input: str
    gate_model: str
    gate_hidden: int
    gate_slope: float
    gate_bias: float
    gate_lr: float
    gate_normalise: bool
    focus: float
    graph_refreshes: int
    graph_neighbours: int
    graph_keep: float
    graph_whitening: float
    graph_agreement: float
