"""The derivative of a `torch.optim` step with respect to the gradient. It is diagonal for SGD, Adam and AdamW."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from ds3l_fast.standalone.errors import InputError

SUPPORTED_OPTIMIZERS = (SGD, Adam, AdamW)


def check_optimizer(optimizer: Optimizer) -> None:
    """Raise InputError unless `optimizer` has a supported type. A subclass may override the update, so it has not."""
    if type(optimizer) not in SUPPORTED_OPTIMIZERS:
        name = f"{type(optimizer).__module__}.{type(optimizer).__qualname__}"
        raise InputError(f"optimizer must be a torch.optim.SGD, Adam or AdamW, got {name}.")


class OptimizerStep:
    """Runs `optimizer.step()` on construction, and then provides products with that step's Jacobian."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._groups = {
            parameter: group
            for group in optimizer.param_groups
            for parameter in group["params"]
            if parameter.grad is not None
        }
        self._had_momentum = {
            parameter
            for parameter in self._groups
            if optimizer.state.get(parameter, {}).get("momentum_buffer") is not None
        }
        optimizer.step()

    @torch.no_grad()
    def multiply_by_jacobian(self, parameter: Tensor, vector: Tensor | None) -> Tensor | None:
        """Return d parameter / d gradient times `vector`, or None if that is zero."""
        if vector is None or (group := self._groups.get(parameter)) is None:
            return None
        lr = group["lr"] if group["maximize"] else -group["lr"]
        if isinstance(self._optimizer, SGD):
            return vector * (lr * _compute_sgd_factor(group, parameter in self._had_momentum))
        return _multiply_by_adam_jacobian(vector, lr, group, self._optimizer.state[parameter])


def _compute_sgd_factor(group: dict[str, Any], had_momentum: bool) -> float:
    factor = 1 - group["dampening"] if had_momentum and group["momentum"] else 1  # the first step is not dampened
    return 1 + group["momentum"] * factor if group["nesterov"] else factor


def _multiply_by_adam_jacobian(vector: Tensor, lr: float, group: dict[str, Any], state: dict[str, Tensor]) -> Tensor:
    """The second moment, which already includes this step's gradient, is held constant."""
    (beta1, beta2), step = group["betas"], state["step"].item() if state["step"].is_cpu else state["step"]
    second_moment = state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"]
    correction = (1 - beta2**step) ** 0.5
    denominator = second_moment.sqrt().add_(group["eps"] * correction)
    return torch.div(vector, denominator, out=denominator).mul_(lr * (1 - beta1) / (1 - beta1**step) * correction)
