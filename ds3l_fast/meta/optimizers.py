"""Differentiable SGD, AdamW and Muon on a flat parameter vector, with the Jacobian of each update."""

from collections import defaultdict
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ds3l_fast.meta.functional_module import FlatParameterLayout, FunctionalModule

ADAM_BETA2 = 0.99
EPSILON = 1e-8
NEWTON_SCHULZ_STEPS = 3

# The derivative of the updated parameters with respect to the gradient. A tensor ([] or [P]) is a diagonal. A list
# has one factor for each entry of `FlatParameterLayout.split_matrices`: a square matrix, or a diagonal.
OptimizerJacobian = Tensor | list[Tensor]


class OptimizerConfig(NamedTuple):
    name: str  # "sgd", "adam" or "muon"
    momentum: float  # also Adam's beta1
    weight_decay: float
    muon_lr_multiplier: float = 1.0


class OptimizerState(NamedTuple):
    """A flat parameter vector with its optimizer's buffers."""

    theta: Tensor  # [P]
    momentum: Tensor  # [P]
    second_moment: Tensor  # [P]
    step_count: Tensor  # []

    @classmethod
    def from_parameters(cls, theta: Tensor) -> Self:
        """Return a copy of `theta` [P] with zero buffers."""
        return cls(theta.clone(), torch.zeros_like(theta), torch.zeros_like(theta), theta.new_zeros(()))


def apply_optimizer(
    state: OptimizerState, gradient: Tensor, lr: Tensor, config: OptimizerConfig, network: FunctionalModule
) -> tuple[OptimizerState, OptimizerJacobian]:
    """Return the state after one update, and the update's Jacobian.

    Args:
        state: The current state, which is not modified.
        gradient: [P].
        lr: [], the learning rate.
        config: The optimizer and its hyperparameters.
        network: Provides the parameter layout and the compute dtype for Muon.
    """
    if config.name == "muon":
        return apply_muon(state, gradient, lr, config, network)
    apply_update = apply_adam if config.name == "adam" else apply_sgd
    return apply_update(state, gradient, lr, config.momentum, config.weight_decay)


def compute_optimizer_vjp(jacobian: OptimizerJacobian, vector: Tensor, layout: FlatParameterLayout) -> Tensor:
    """Return the transposed `jacobian` times `vector` [P], whose order is that of `layout`.

    This converts a gradient with respect to the updated parameters into one with respect to the inner gradient.
    """
    if isinstance(jacobian, Tensor):
        return jacobian * vector
    products = [
        (factor.T @ block.to(factor)).flatten().to(vector) if block.ndim == 2 else factor * block
        for factor, block in zip(jacobian, layout.split_matrices(vector), strict=True)
    ]
    return torch.cat(products)


def apply_sgd(
    state: OptimizerState, gradient: Tensor, lr: Tensor, beta: float, weight_decay: float
) -> tuple[OptimizerState, Tensor]:
    """Return the state after one SGD update with the momentum factor `beta`, and the Jacobian []."""
    momentum = beta * state.momentum + gradient + weight_decay * state.theta
    return OptimizerState(state.theta - lr * momentum, momentum, torch.zeros_like(momentum), state.step_count + 1), -lr


def apply_adam(
    state: OptimizerState, gradient: Tensor, lr: Tensor | float, beta: float, weight_decay: float
) -> tuple[OptimizerState, Tensor]:
    """Return the state after one AdamW update with beta1 = `beta`, and the Jacobian's diagonal [P].

    The second moment is treated as a constant, both in the Jacobian and by autograd.
    """
    step_count = state.step_count + 1
    momentum = state.momentum.lerp(gradient, 1 - beta)
    second_moment = state.second_moment.lerp(gradient.detach().square(), 1 - ADAM_BETA2)
    step_size = lr / (1 - beta**step_count) / ((second_moment * (1 / (1 - ADAM_BETA2**step_count))).sqrt() + EPSILON)
    theta = torch.addcmul(state.theta * (1 - lr * weight_decay), step_size, momentum, value=-1)
    return OptimizerState(theta, momentum, second_moment, step_count), (beta - 1) * step_size


def apply_muon(
    state: OptimizerState, gradient: Tensor, lr: Tensor, config: OptimizerConfig, network: FunctionalModule
) -> tuple[OptimizerState, OptimizerJacobian]:
    """Apply Muon (Jordan et al., 2024) to convolution weights and AdamW to the rest. See `apply_optimizer`.

    Muon's update is a whitening matrix times the Nesterov momentum. That matrix is treated as a constant, like
    Adam's second moment.
    """
    beta, layout = config.momentum, network.parameter_layout
    adam_state, adam_jacobian = apply_adam(state, gradient, lr, beta, config.weight_decay)
    lr = lr * config.muon_lr_multiplier
    parameters, jacobians = layout.split_matrices(adam_state.theta), layout.split_matrices(adam_jacobian)
    decayed = layout.split_matrices(state.theta * (1 - lr * config.weight_decay))
    nesterov = layout.split_matrices(gradient.lerp(adam_state.momentum, beta).to(network.precision))
    indices_by_width: dict[int, list[int]] = defaultdict(list)  # layers of equal width share batched products
    for index, parameter in enumerate(parameters):
        if parameter.ndim == 2:
            indices_by_width[len(parameter)].append(index)
    for indices in indices_by_width.values():
        grams = torch.stack([nesterov[index].detach() @ nesterov[index].detach().T for index in indices])
        scales = (lr * _compute_whitening_matrices(grams.to(lr))).to(grams)
        for index, scale, jacobian in zip(indices, scales, (beta**2 - 1) * scales, strict=True):
            parameters[index], jacobians[index] = decayed[index] - scale @ nesterov[index], jacobian
    return adam_state._replace(theta=torch.cat([parameter.flatten() for parameter in parameters])), jacobians


def _compute_whitening_matrices(grams: Tensor) -> Tensor:
    """For each Gram matrix M M^T in `grams` [K, F, F], return W such that W M has singular values near 1."""
    product = identity = torch.eye(grams.shape[1], dtype=grams.dtype, device=grams.device)
    frobenius_norm = (grams * identity).sum((1, 2), keepdim=True).sqrt() + EPSILON
    grams = grams / frobenius_norm / frobenius_norm
    for step in range(NEWTON_SCHULZ_STEPS):
        factor = 3.4445 * identity - 4.775 * grams + 2.0315 * (grams @ grams)
        product, grams = factor @ product if step else factor, factor @ grams @ factor
    return product / frobenius_norm
