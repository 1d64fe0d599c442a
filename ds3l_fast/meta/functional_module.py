"""An `nn.Module` as a pure function of one flat parameter vector and explicit dropout noise."""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from ds3l_fast.core.torch_compat import BatchNorm

CHANNEL_DROPOUTS = (F.dropout1d, F.dropout2d, F.dropout3d)


class FlatParameterLayout:
    """Maps named tensors to consecutive segments of a flat vector.

    Args:
        tensors: Provide the names, the order and the shapes.
        channels_last: Store 4-D tensors in channels-last order.
    """

    def __init__(self, tensors: dict[str, Tensor], channels_last: bool = False) -> None:
        self.shapes = {name: tensor.shape for name, tensor in tensors.items()}
        self._permuted_names = {name for name, shape in self.shapes.items() if channels_last and len(shape) == 4}

    def flatten_each(self, tensors: dict[str, Tensor]) -> list[Tensor]:
        """Return the 1-D segments of `tensors` in layout order."""
        return [
            (tensors[name].permute(0, 2, 3, 1) if name in self._permuted_names else tensors[name]).reshape(-1)
            for name in self.shapes
        ]

    def flatten(self, tensors: dict[str, Tensor]) -> Tensor:
        """Return `tensors` as one vector [P]."""
        return torch.cat(self.flatten_each(tensors)) if self.shapes else torch.empty(0)

    def unflatten(self, flat: Tensor) -> dict[str, Tensor]:
        """Return views of `flat` [P] by name, in their original shapes."""
        return {
            name: segment.view(shape[0], shape[2], shape[3], shape[1]).permute(0, 3, 1, 2)
            if name in self._permuted_names
            else segment.view(shape)
            for (name, shape), segment in zip(self.shapes.items(), self._split_segments(flat), strict=True)
        }

    def split_matrices(self, flat: Tensor) -> list[Tensor]:
        """Return views of `flat` [P]: convolution weights as matrices with one row per filter, other tensors 1-D."""
        pairs = zip(self._split_segments(flat), self.shapes.values(), strict=True)
        return [segment.view(shape[0], -1) if len(shape) == 4 else segment for segment, shape in pairs]

    def convert_from(self, source: Self, flat: Tensor) -> Tensor:
        """Return `flat` [P], whose order is that of `source`, in this layout's order."""
        return self.flatten(source.unflatten(flat))

    def _split_segments(self, flat: Tensor) -> tuple[Tensor, ...]:
        return flat.split([shape.numel() for shape in self.shapes.values()]) if self.shapes else ()


class DeterministicDropout(TorchFunctionMode):
    """Derives every dropout mask from `noise`, so that two passes can use the same masks.

    Args:
        noise: [N, draws], uniform in [0, 1). With None, dropout is skipped and only `draw_count` is updated.
    """

    def __init__(self, noise: Tensor | None) -> None:
        super().__init__()
        self._noise = noise
        self.draw_count = 0  # for the whole batch

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.dropout or func in CHANNEL_DROPOUTS:
            return self._apply_dropout(func in CHANNEL_DROPOUTS, *args, **kwargs)
        return func(*args, **(kwargs or {}))

    def _apply_dropout(self, per_channel: bool, x: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
        if not training or p == 0:
            return x
        shape = torch.Size([*x.shape[:2], *[1] * (x.ndim - 2)]) if per_channel else x.shape
        start, self.draw_count = self.draw_count, self.draw_count + shape.numel()
        if self._noise is None:
            return x
        batch_size = len(self._noise)
        mask = self._noise[:, start // batch_size : self.draw_count // batch_size].reshape(shape) >= p
        return x * mask / (1 - p)


class FunctionalModule:
    """Calls a module in training mode with explicit parameters.

    Args:
        module: The wrapped module. Its parameters and buffers are never written.
        example_input: At least two inputs. Their dtype is that of every tensor outside the module.
        precision: The dtype in which the module computes.
        channels_last: Use that memory format for 4-D inputs and parameters.

    Attributes:
        parameter_layout: Of the trainable parameters, whose flat vector is called `theta`.
        stats_layout: Of the running statistics of the BatchNorm layers that are not frozen.
        dropout_draws: The number of uniform random numbers that dropout needs per example.
    """

    def __init__(self, module: nn.Module, example_input: Tensor, precision: torch.dtype, channels_last: bool) -> None:
        self.module, self.precision, self.channels_last = module.train(), precision, channels_last
        self.example_input, self.dtype = example_input, example_input.dtype
        # A BatchNorm that stays in eval mode after `train()` is frozen.
        norms = {name: norm for name, norm in module.named_modules() if isinstance(norm, BatchNorm) and norm.training}
        for norm in norms.values():
            norm.momentum = norm.momentum or 0.1
        buffers = dict(module.named_buffers())
        norm_buffers = {name: buffer for name, buffer in buffers.items() if name.rpartition(".")[0] in norms}
        trainable = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
        self.parameter_layout = FlatParameterLayout(dict(trainable), channels_last)
        self.stats_layout = FlatParameterLayout(
            {name: buffer for name, buffer in norm_buffers.items() if buffer.is_floating_point()}
        )
        self.frozen_tensors: dict[str, Any] = {
            name: tensor.detach().to(precision) if tensor.is_floating_point() else tensor
            for name, tensor in (*module.named_parameters(), *buffers.items())
            if name not in trainable
        } | dict.fromkeys(norm_buffers)
        with torch.no_grad(), DeterministicDropout(None) as dropout:
            parameters = self.parameter_layout.unflatten(self.read_flat_state()[0])
            self.example_logits = self._call_module(parameters, example_input[:2], None)
        self.dropout_draws = dropout.draw_count // 2

    def read_flat_state(self) -> tuple[Tensor, Tensor]:
        """Return the wrapped module's `theta` [P] and flat running statistics."""
        theta = self.parameter_layout.flatten(dict(self.module.named_parameters())).detach()
        return theta, self.stats_layout.flatten(dict(self.module.named_buffers())).to(theta)

    def write_flat_state(self, module_copy: nn.Module, theta: Tensor, running_stats: Tensor) -> None:
        """Load `theta` [P] and `running_stats` into `module_copy`, a copy of the wrapped module."""
        tensors = self.parameter_layout.unflatten(theta) | self.stats_layout.unflatten(running_stats)
        module_copy.load_state_dict(tensors, strict=False)

    def __call__(
        self, parameters: dict[str, Tensor], x: Tensor, noise: Tensor, running_stats: dict[str, Tensor] | None = None
    ) -> Tensor:
        """Return the logits [N, outputs]. BatchNorm normalizes with the batch's statistics.

        Args:
            parameters: The trainable parameters by name.
            x: [N, ...].
            noise: [N, dropout_draws], uniform in [0, 1).
            running_stats: If given, BatchNorm updates these tensors in place.
        """
        if not self.dropout_draws:
            return self._call_module(parameters, x, running_stats)
        with DeterministicDropout(noise):
            return self._call_module(parameters, x, running_stats)

    def _call_module(self, parameters: dict[str, Tensor], x: Tensor, running_stats: dict[str, Tensor] | None) -> Tensor:
        if not self.module.training:
            self.module.train()
        x = x.to(self.precision)
        if self.channels_last and x.ndim == 4:
            x = x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
        tensors = self.frozen_tensors | {name: parameter.to(self.precision) for name, parameter in parameters.items()}
        with sdpa_kernel(SDPBackend.MATH):  # fused attention supports neither forward mode nor double backward
            return torch.func.functional_call(self.module, tensors | (running_stats or {}), x).to(self.dtype)
