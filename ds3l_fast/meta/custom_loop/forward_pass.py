"""One forward pass of the caller's module, and the derivatives of a weighted loss on its outputs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ds3l_fast.core.torch_compat import copy_tensors

Gradients = list[Tensor | None]  # one entry per tensor; None is a zero that leaves `.grad` unset


class ForwardPass(NamedTuple):
    """A traced pass ends the autograd graph at `boundary`. An eager pass has no boundary: autograd covers it all."""

    outputs: Any
    boundary: Sequence[Tensor] = ()  # the differentiable tensors in `outputs`, as leaves
    backward: Callable[[Gradients], Gradients] | None = None  # from `boundary` to the parameters
    jvp: Callable[[Gradients], list[Tensor]] | None = None  # from the parameters to `boundary`


def run_eager_forward(module: nn.Module, inputs: Any) -> ForwardPass:
    """Return a pass that supports double backward."""
    with use_differentiable_kernels(module):
        return ForwardPass(module(inputs))


@contextmanager
def use_differentiable_kernels(module: nn.Module) -> Iterator[None]:
    """Fused attention and cuDNN's recurrent layers support neither forward mode nor double backward."""
    was_enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = was_enabled and not any(isinstance(layer, nn.RNNBase) for layer in module.modules())
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


@contextmanager
def copy_saved_parameters(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Make autograd save copies of `parameters`, so that the block's graph stays valid after `optimizer.step()`."""
    addresses = {parameter.untyped_storage().data_ptr() for parameter in parameters}

    def pack(tensor: Tensor) -> Tensor:
        is_parameter = tensor.layout == torch.strided and tensor.untyped_storage().data_ptr() in addresses
        return tensor.detach().clone() if is_parameter else tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        yield


@contextmanager
def restore_tensors(tensors: list[Tensor]) -> Iterator[None]:
    """Undo the block's in-place changes to `tensors`."""
    originals = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        with torch.no_grad():
            copy_tensors(tensors, originals)


@contextmanager
def restore_buffers(module: nn.Module) -> Iterator[None]:
    """Undo the block's changes to the buffers of `module`, whether in place or by assignment."""
    bindings = [(layer, *pair) for layer in module.modules() for pair in layer.named_buffers(recurse=False)]
    with restore_tensors([buffer for *_, buffer in bindings]):
        try:
            yield
        finally:
            for layer, name, buffer in bindings:
                if getattr(layer, name) is not buffer:
                    setattr(layer, name, buffer)


def compute_gradients(
    forward: ForwardPass, loss: Tensor, parameters: list[Tensor], create_graph: bool = False
) -> tuple[Gradients, Gradients]:
    """Return the gradients of `loss` [] for `parameters`, and autograd's for `forward.boundary` and `parameters`."""
    with torch.autocast(loss.device.type, enabled=False):
        partial_gradients: Gradients = list(
            torch.autograd.grad(loss, [*forward.boundary, *parameters], create_graph=create_graph, allow_unused=True)
        )
    detached = [None if gradient is None else gradient.detach() for gradient in partial_gradients]
    cotangents, gradients = detached[: len(forward.boundary)], detached[len(forward.boundary) :]
    if forward.backward:  # `gradients` are not None where the loss reads a parameter directly
        pairs = zip(gradients, forward.backward(cotangents), strict=True)
        gradients = [
            traced if direct is None else direct if traced is None else direct + traced for direct, traced in pairs
        ]
    return gradients, partial_gradients


class InnerLoss:
    """The derivatives of `mean(weights * losses)`, where `losses` [N] was computed from `forward.outputs`.

    After a traced pass, autograd differentiates only the loss twice, and the module's part is one JVP.
    """

    def __init__(self, forward: ForwardPass, losses: Tensor, weights: Tensor, parameters: list[Tensor]) -> None:
        self._forward, self._losses, self._parameters = forward, losses, parameters
        self._weights = weights.detach().to(losses.dtype).requires_grad_()
        self.value = (self._weights * losses).mean()
        self._partial_gradients: Gradients = []

    def compute_parameter_gradients(self) -> Gradients:
        gradients, self._partial_gradients = compute_gradients(self._forward, self.value, self._parameters, True)
        return gradients

    def compute_weight_gradient(self, directions: Gradients) -> Tensor:
        """Return the derivative [N] of <parameter gradients, `directions`> with respect to each weight.

        A traced pass may replace entries of `directions` by equal tensors in another memory format.
        """
        vectors = [*(self._forward.jvp(directions) if self._forward.jvp else ()), *directions]
        terms = [
            (source, gradient, vector)
            for source, gradient, vector in zip(
                [*self._forward.boundary, *self._parameters], self._partial_gradients, vectors, strict=True
            )
            if gradient is not None and vector is not None
        ]
        if not terms:
            return torch.zeros_like(self._weights)
        sources, gradients, tangents = zip(*terms, strict=True)
        with torch.autocast(self._losses.device.type, enabled=False):
            if all(gradient.requires_grad for gradient in gradients):
                with suppress(RuntimeError):  # an operator without a second derivative, such as the CTC loss
                    return torch.autograd.grad(gradients, self._weights, tangents, retain_graph=True)[0]
            products = [_compute_directional_derivative(loss, sources, tangents) for loss in self._losses]
        return torch.stack(products).to(self._weights) / len(products)


def _compute_directional_derivative(loss: Tensor, sources: Sequence[Tensor], tangents: Sequence[Tensor]) -> Tensor:
    gradients = torch.autograd.grad(loss, sources, retain_graph=True, materialize_grads=True)
    return torch.stack(
        [(gradient * tangent).sum() for gradient, tangent in zip(gradients, tangents, strict=True)]
    ).sum()
