"""The contents of a `StepInput`: image batches with their random numbers, and the schedule values.

Random numbers are drawn before the step, so that the step is a pure function that can be traced and compared.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ds3l_fast.core.settings import Settings
from ds3l_fast.data.split import copy_to_device
from ds3l_fast.meta.inputs import ScheduleValues


class RawBatch(NamedTuple):
    """Images in their storage dtype, with one row of random numbers for each."""

    images: Tensor  # [N, ...]. With augment="transform", [N, views, ...]: the weak views, then the strong ones
    uniform: Tensor  # [N, uniform_count]
    normal: Tensor  # [N, normal_count]


class UnlabeledBatch(NamedTuple):
    """This rank's unlabeled images, with their stored targets."""

    batch: RawBatch
    graph_target: Tensor  # [N, C], from label propagation on the neighbor graph
    ensemble: Tensor  # [N, C], the exponentially decayed sum of past predictions


class WeightInputs(NamedTuple):
    """The inputs of the weights, for the unlabeled images of all ranks."""

    seen_score: Tensor  # [N]
    importance: Tensor  # [N], corrects for non-uniform sampling probabilities
    fixed_weight: Tensor  # [N], used unless weights="learned"
    features: Tensor  # [N, any], the loss or the embedding if `gate_input` names one


class RandomBuffer:
    """Returns consecutive columns of `batch.uniform` and `batch.normal`. Each draw has the shape [N, *shape]."""

    def __init__(self, batch: RawBatch) -> None:
        self._batch = batch
        self.draw_counts = {"uniform": 0, "normal": 0, "weak_view": 0, "strong_view": 0}  # per image

    def draw_uniform(self, *shape: int) -> Tensor:
        return self._take_columns("uniform", shape)

    def draw_signed(self, *shape: int) -> Tensor:
        """Return uniform numbers in [-1, 1)."""
        return 2 * self.draw_uniform(*shape) - 1

    def draw_normal(self, *shape: int) -> Tensor:
        return self._take_columns("normal", shape)

    def draw_view(self, is_strong: bool) -> Tensor:
        """Return the next of the views that the caller's transforms generated. Strong ones are counted from the end."""
        kind = "strong_view" if is_strong else "weak_view"
        self.draw_counts[kind] += 1
        return self._select_view(-self.draw_counts[kind] if is_strong else self.draw_counts[kind] - 1)

    def _select_view(self, index: int) -> Tensor:
        return self._batch.images[:, index]

    def _take_columns(self, distribution: str, shape: Sequence[int]) -> Tensor:
        start, numbers = self.draw_counts[distribution], getattr(self._batch, distribution)
        self.draw_counts[distribution] += math.prod(shape)
        return numbers[:, start : self.draw_counts[distribution]].reshape(len(numbers), *shape)


class CountingRandomBuffer(RandomBuffer):
    """Returns constants, and counts in `draw_counts` how many numbers a step needs."""

    def _select_view(self, index: int) -> Tensor:
        return self._batch.images

    def _take_columns(self, distribution: str, shape: Sequence[int]) -> Tensor:
        self.draw_counts[distribution] += math.prod(shape)
        return self._batch.uniform.new_full((len(self._batch.images), *shape), 0.5)


def compute_schedule(settings: Settings, step: int) -> tuple[float, float, float, float]:
    """Return the values of the `ScheduleValues` fields at `step`."""
    progress = step / settings.steps
    lr_factor = {
        "constant": 1.0,
        "step": 1.0 if progress < 0.8 else 0.2,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "trapezoid": min((step + 1) / (0.05 * settings.steps), 1, (1 - progress) / 0.6 + 0.02),
    }[settings.lr_schedule]
    rampup = min(max(progress - settings.start, 0) / settings.ramp, 1) if settings.ramp else 1
    coefficient = settings.coefficient * math.exp(-5 * (1 - rampup) ** 2)
    ema_decay = min(settings.average_decay, (1 + step) / (10 + step))
    return settings.lr * lr_factor, coefficient, ema_decay, settings.threshold


def unpack_schedule(values: Tensor, like: Tensor) -> ScheduleValues:
    """Return `values` [4] as scalars with the device and dtype of `like`."""
    return ScheduleValues(*copy_to_device(values.to(like.dtype, copy=True), like.device))
