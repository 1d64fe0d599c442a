"""One step of example reweighting (Shu et al., 2019), written with `MetaStep` and with each of its peers.

Every loop trains with SGD and momentum, and learns a weight from each example's loss. A library's loop takes a
virtual step, backpropagates the outer loss through it, and then takes the real step.
"""

import copy
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ds3l_fast.meta.custom_loop.meta_step import MetaStep
from ds3l_fast.standalone.errors import Ds3lError

LEARNING_RATE, MOMENTUM = 0.01, 0.9
Batch = tuple[Tensor, Tensor]
compute_losses = partial(F.cross_entropy, reduction="none")


class ReweightingLoop:
    """Trains copies of `model` and `weight_net`. A subclass updates the model and fills the weight net's `.grad`."""

    def __init__(self, model: nn.Module, weight_net: nn.Module, inner_batch: Batch, outer_batch: Batch) -> None:
        self.model, self.weight_net = copy.deepcopy(model), copy.deepcopy(weight_net)
        self.inner_batch, self.outer_batch = inner_batch, outer_batch
        self.optimizer = torch.optim.SGD(self.model.parameters(), LEARNING_RATE, MOMENTUM)
        self.weight_optimizer = torch.optim.Adam(self.weight_net.parameters())

    def run_step(self) -> None:
        self.optimizer.zero_grad()
        self.weight_optimizer.zero_grad()
        self.update_model()
        self.weight_optimizer.step()

    def update_model(self) -> None:
        raise NotImplementedError

    def compute_weights(self, losses: Tensor) -> Tensor:
        return self.weight_net(losses.detach()[:, None])[:, 0]

    def compute_inner_loss(self, model: Callable[[Tensor], Tensor]) -> Tensor:
        with sdpa_kernel(SDPBackend.MATH):  # fused attention has no second derivative
            losses = compute_losses(model(self.inner_batch[0]), self.inner_batch[1])
        return (self.compute_weights(losses) * losses).mean()

    def compute_outer_loss(self, model: Callable[[Tensor], Tensor]) -> Tensor:
        return F.cross_entropy(model(self.outer_batch[0]), self.outer_batch[1])

    def take_real_step(self) -> None:
        self.optimizer.zero_grad()
        losses = compute_losses(self.model(self.inner_batch[0]), self.inner_batch[1])
        (self.compute_weights(losses).detach() * losses).mean().backward()
        self.optimizer.step()


class MetaStepLoop(ReweightingLoop):
    def __init__(
        self, model: nn.Module, weight_net: nn.Module, inner_batch: Batch, outer_batch: Batch, **options: bool
    ) -> None:
        super().__init__(model, weight_net, inner_batch, outer_batch)
        self._meta_step = MetaStep(self.model, self.optimizer, compute_losses, F.cross_entropy, **options)

    def update_model(self) -> None:
        self._meta_step(self.inner_batch, self.outer_batch, lambda _, losses: self.compute_weights(losses))
        if self._meta_step.dropped:
            raise Ds3lError(f"MetaStep dropped an optimization, so its time is not valid: {self._meta_step.dropped}")


class DoubleBackwardLoop(ReweightingLoop):
    """Hand-tuned: channels-last, one step that is also the real one, and a double backward to the weight net only."""

    def __init__(self, model: nn.Module, weight_net: nn.Module, inner_batch: Batch, outer_batch: Batch) -> None:
        super().__init__(model, weight_net, inner_batch, outer_batch)
        self.model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def update_model(self) -> None:
        parameters = dict(self.model.named_parameters())
        copies = {name: parameter.detach().clone().requires_grad_() for name, parameter in parameters.items()}
        inner_loss = self.compute_inner_loss(partial(torch.func.functional_call, self.model, copies))
        gradients = torch.autograd.grad(inner_loss, list(copies.values()), create_graph=True)
        for parameter, gradient in zip(parameters.values(), gradients, strict=True):
            parameter.grad = gradient.detach()
        self.optimizer.step()
        outer_gradients = torch.autograd.grad(self.compute_outer_loss(self.model), list(parameters.values()))
        directions = [gradient.mul_(-LEARNING_RATE) for gradient in outer_gradients]
        torch.autograd.backward(gradients, directions, inputs=list(self.weight_net.parameters()))


class HigherLoop(ReweightingLoop):
    def update_model(self) -> None:
        import higher

        with higher.innerloop_ctx(self.model, self.optimizer) as (virtual_model, virtual_optimizer):
            virtual_optimizer.step(self.compute_inner_loss(virtual_model))
            self.compute_outer_loss(virtual_model).backward()
        self.take_real_step()


class TorchOptLoop(ReweightingLoop):
    def update_model(self) -> None:
        import torchopt

        state = torchopt.extract_state_dict(self.model)
        torchopt.MetaSGD(self.model, LEARNING_RATE).step(self.compute_inner_loss(self.model))
        self.compute_outer_loss(self.model).backward()
        torchopt.recover_state_dict(self.model, state)
        self.take_real_step()
