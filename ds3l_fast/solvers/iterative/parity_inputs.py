"""Step inputs for a parity check: a small batch, and that batch repeated to the training batch size.

Repetition changes neither means nor BatchNorm's statistics. So the optimized step runs with the compiled code and the
memory use of training, while the reference step, which needs far more memory per image, runs on the small batch.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ds3l_fast.core.torch_compat import pytree
from ds3l_fast.meta.inputs import StepFlags, StepInput
from ds3l_fast.solvers.iterative.batches import unpack_schedule
from ds3l_fast.solvers.iterative.trainer import Trainer

MIN_BATCH_SIZE = 8
LARGE_IMAGE_MIN_BATCH_SIZE = 4
LARGE_IMAGE_ELEMENT_COUNT = 3 * 96 * 96


def make_small_inputs(trainer: Trainer, step: int, flags: StepFlags) -> StepInput:
    """Return a subsample of the images of `step`, with synthetic targets and schedule so that no loss term is 0."""
    settings, inputs = trainer.settings, trainer.sample_step_inputs(step, flags)[0]
    values = torch.tensor([settings.lr / 20, settings.coefficient, settings.average_decay, 0.0], dtype=torch.float64)
    inputs = inputs._replace(schedule=unpack_schedule(values, trainer.state.metric_sums))
    if inputs.unlabeled:
        targets = (2 * torch.randn_like(inputs.unlabeled.ensemble)).softmax(1)
        scores = 2 * torch.randn_like(inputs.weight_inputs.seen_score)
        inputs = inputs._replace(
            unlabeled=inputs.unlabeled._replace(graph_target=targets, ensemble=targets),
            weight_inputs=inputs.weight_inputs._replace(
                seen_score=scores,
                fixed_weight=scores.sigmoid(),
                features=torch.rand_like(inputs.weight_inputs.features),
            ),
        )
    return _resize_inputs(trainer, inputs, subsample_batch)


def expand_inputs(trainer: Trainer, inputs: StepInput) -> StepInput:
    """Return the small `inputs` repeated to the batch sizes of `trainer`."""
    return _resize_inputs(trainer, inputs, _repeat_batch)


def compute_repeat_count(trainer: Trainer, batch_size: int) -> int:
    """Return the number of small batches in `batch_size`. The small size is its first divisor from a minimum on."""
    is_large = math.prod(trainer.pool.shape) > LARGE_IMAGE_ELEMENT_COUNT
    min_size = min(LARGE_IMAGE_MIN_BATCH_SIZE if is_large else MIN_BATCH_SIZE, batch_size)
    return batch_size // next(size for size in range(min_size, batch_size + 1) if batch_size % size == 0)


def subsample_batch[T](tensors: T, stride: int) -> T:
    """Return a copy of every `stride`-th row of each tensor in the nest `tensors`."""
    return pytree.tree_map_only(Tensor, lambda rows: rows[::stride].clone(), tensors)


def _repeat_batch[T](tensors: T, repeat_count: int) -> T:
    return pytree.tree_map_only(Tensor, lambda rows: rows.repeat_interleave(repeat_count, 0), tensors)


def _resize_inputs(trainer: Trainer, inputs: StepInput, resize: Callable) -> StepInput:
    labeled_factor = compute_repeat_count(trainer, trainer.settings.labeled_batch)
    unlabeled_factor = compute_repeat_count(trainer, trainer.settings.unlabeled_batch)
    labeled, labels, auxiliary, outer = resize(
        (inputs.labeled, inputs.labels, inputs.auxiliary, inputs.outer), labeled_factor
    )
    unlabeled, weight_inputs = resize((inputs.unlabeled, inputs.weight_inputs), unlabeled_factor)
    return StepInput(inputs.schedule, labeled, labels, auxiliary, unlabeled, weight_inputs, outer)
