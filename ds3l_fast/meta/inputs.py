"""The inputs of one training step.

Shapes in this package use N for the batch size, C for the number of classes and P for the number of parameters.
"""

from typing import Any, NamedTuple

from torch import Tensor

type TensorTree = Any  # a nest of tensors that the engines pass to the objective without reading it


class ScheduleValues(NamedTuple):
    """The hyperparameters that vary by step. They are scalar tensors, so a new value causes no recompilation."""

    lr: Tensor
    coefficient: Tensor  # of the unsupervised loss
    ema_decay: Tensor
    threshold: Tensor  # the minimum confidence of a pseudo-label


class ModelInput(NamedTuple):
    """A batch that is ready for the forward pass."""

    x: Tensor  # [N, ...]
    noise: Tensor  # [N, dropout_draws], uniform: the source of the dropout masks
    target: Tensor  # labels [N] or class probabilities [N, C]


class StepInput(NamedTuple):
    """The data of one step. A field is None if the step's `StepFlags` disable the term that reads it."""

    schedule: ScheduleValues
    labeled: TensorTree  # the outer batch, which is also the next step's supervised batch
    labels: Tensor  # [N]
    auxiliary: TensorTree = None
    unlabeled: TensorTree = None  # this rank's shard
    weight_inputs: TensorTree = None  # for the unlabeled examples of all ranks
    outer: tuple[TensorTree, Tensor] | None = None  # a batch and its labels, which replace `labeled` in the outer loss


class StepFlags(NamedTuple):
    """The terms that a step computes in addition to the supervised loss."""

    auxiliary: bool = False  # an unweighted self-supervised loss
    unlabeled: bool = False  # the weighted unsupervised loss
    meta: bool = False  # the meta-gradient and the weight net's update
