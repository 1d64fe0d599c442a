"""The tensors that a training step updates, and the only function that writes them."""

from operator import attrgetter
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ds3l_fast.core.torch_compat import pytree
from ds3l_fast.meta.inputs import ModelInput, ScheduleValues
from ds3l_fast.meta.optimizers import OptimizerState

METRIC_SUM_NAMES = ("steps", "labeled_loss", "unlabeled_loss", "weight_mean", "weight_spread")
UNLABELED_METRIC_COUNT = 3  # the last entries of METRIC_SUM_NAMES
# Maps each key in a checkpoint file to its attribute of `TrainingState`. Changing a key requires a migration.
CHECKPOINT_KEYS = {
    "model.theta": "model.theta",
    "model.momentum": "model.momentum",
    "model.second_moment": "model.second_moment",
    "model.steps": "model.step_count",
    "weight_net.theta": "weight_net.theta",
    "weight_net.momentum": "weight_net.momentum",
    "weight_net.second_moment": "weight_net.second_moment",
    "weight_net.steps": "weight_net.step_count",
    "average": "ema_parameters",
    "running": "running_stats",
    "carried": "cached_gradient",
    "totals": "metric_sums",
}


class TrainingState(NamedTuple):
    """Flat tensors that are updated in place, so that a CUDA graph can keep their addresses."""

    model: OptimizerState
    weight_net: OptimizerState
    ema_parameters: Tensor  # [P], the exponential moving average of `model.theta`
    running_stats: Tensor  # BatchNorm's running means and variances
    cached_gradient: Tensor  # [P], the next step's supervised gradient (fused engine only)
    metric_sums: Tensor  # the sums of METRIC_SUM_NAMES since the last logging step

    @classmethod
    def from_parameters(cls, theta: Tensor, running_stats: Tensor, alpha: Tensor) -> Self:
        """Return the state at step 0, from copies of the model's tensors and the weight net's parameters `alpha`."""
        return cls(
            model=OptimizerState.from_parameters(theta),
            weight_net=OptimizerState.from_parameters(alpha.to(theta)),
            ema_parameters=theta.clone(),
            running_stats=running_stats.clone(),
            cached_gradient=torch.zeros_like(theta),
            metric_sums=theta.new_zeros(len(METRIC_SUM_NAMES)),
        )

    @property
    def finite_step_count(self) -> Tensor:
        """A view of the number of committed steps since the last logging step."""
        return self.metric_sums[METRIC_SUM_NAMES.index("steps")]

    def state_dict(self) -> dict[str, Tensor]:
        """Return the tensors, not copies, by checkpoint key."""
        return {key: attrgetter(attribute)(self) for key, attribute in CHECKPOINT_KEYS.items()}

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        """Copy `tensors`, which must have every key of CHECKPOINT_KEYS, into the state."""
        for key, tensor in self.state_dict().items():
            tensor.copy_(tensors[key])


class StepOutput(NamedTuple):
    """A step's results for its unlabeled batch. The next step may overwrite the tensors."""

    probabilities: Tensor | None = None  # [N, C]
    unlabeled_input: ModelInput | None = None  # the trained input and its final target
    unlabeled_gradient: Tensor | None = None  # [P], of the weighted unsupervised loss
    meta_grad: Tensor | None = None  # [N], the outer loss's gradient with respect to the weights


def stack_unlabeled_metrics(losses: Tensor, raw_weights: Tensor) -> Tensor:
    """Return the unlabeled metrics [3] from the terms `losses` [N] of the loss and the `raw_weights` [N]."""
    return torch.stack([losses.sum(), raw_weights.mean(), raw_weights.std()])


def commit_state(
    state: TrainingState,
    updates: dict[str, Any],
    labeled_loss: Tensor,
    unlabeled_metrics: Tensor,
    schedule: ScheduleValues,
) -> tuple[()]:
    """Write a step's results into `state`, or nothing if any value is not finite.

    Args:
        state: Updated in place.
        updates: New values by field name of `TrainingState`. It must contain "model".
        labeled_loss: [], added to the metric sums.
        unlabeled_metrics: [3], added to the metric sums.
        schedule: Provides the EMA decay.
    """
    ema_parameters = updates["model"].theta.lerp(state.ema_parameters, schedule.ema_decay)
    metrics = torch.cat([torch.ones_like(labeled_loss[None]), labeled_loss[None], unlabeled_metrics])
    updates = updates | {"ema_parameters": ema_parameters, "metric_sums": state.metric_sums + metrics}
    values = pytree.tree_leaves(updates)
    destinations = pytree.tree_leaves({name: getattr(state, name) for name in updates})
    is_finite = torch.stack([value.sum() for value in values]).isfinite().all()
    for destination, value in zip(destinations, values, strict=True):
        destination.copy_(torch.where(is_finite, value, destination))
    return ()  # a traced function must return a nest of tensors
