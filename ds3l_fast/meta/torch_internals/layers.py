"""Derivative formulas that are cheaper than autograd's, for the layers that dominate the time of a JVP."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.modules.utils import _pair
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from ds3l_fast.core.torch_compat import list_tensors
from ds3l_fast.meta.torch_internals import transformer_layers

aten = torch.ops.aten
# On CUDA these keep float32 statistics, and would give a bfloat16 result a float32 tangent.
FLOAT32_STATISTIC_NORMS = (F.layer_norm, F.group_norm, F.rms_norm)


class BatchNormFunction(torch.autograd.Function):
    """Training-mode BatchNorm. Its Jacobian is symmetric, so one formula serves backward and tangent."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
        y, mean, inverse_std = torch.native_batch_norm(x, weight, bias, None, None, True, 0.0, eps)
        ctx.saved, ctx.eps = (x.detach(), weight.detach(), mean.to(weight), inverse_std.to(weight)), eps
        mean, inverse_std = ctx.saved[2:]
        ctx.mark_non_differentiable(mean, inverse_std)
        return y, mean, inverse_std

    @staticmethod
    def _multiply_by_jacobian(ctx: Any, vector: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight, mean, inverse_std = ctx.saved
        return aten.native_batch_norm_backward(
            vector, x, weight, None, None, mean, inverse_std, True, ctx.eps, [True] * 3
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return *BatchNormFunction._multiply_by_jacobian(ctx, grads[0]), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Any:
        x, _, mean, inverse_std = ctx.saved
        dx, dweight, dbias, _ = tangents
        shape = (-1, *[1] * (x.ndim - 2))
        scale = inverse_std * dweight
        affine_tangent = torch.addcmul((dbias - mean * scale).view(shape), x, scale.view(shape))
        return (BatchNormFunction._multiply_by_jacobian(ctx, dx)[0] + affine_tangent).to(x.dtype), None, None


def _compute_max_pool(x: Tensor, size: list[int], stride: list[int], padding: list[int]) -> tuple[Tensor, Tensor]:
    return aten.max_pool2d_with_indices(x, size, stride, padding)


def _compute_max_pool_backward(
    grad: Tensor, indices: Tensor, shape: list[int], size: list[int], stride: list[int], padding: list[int]
) -> Tensor:
    input_placeholder = torch.empty(shape, dtype=grad.dtype, device=grad.device, memory_format=torch.channels_last)
    return aten.max_pool2d_with_indices_backward(grad, input_placeholder, size, stride, padding, [1, 1], False, indices)


def _register_opaque_operator(name: str, function: Callable) -> Callable:
    """Register `function` as the operator `name`, which Inductor calls without generating code for it."""
    operator = torch.library.custom_op(f"ds3l::{name}", function, mutates_args=())
    operator.register_fake(function)
    return operator


max_pool = _register_opaque_operator("max_pool", _compute_max_pool)
max_pool_backward = _register_opaque_operator("max_pool_backward", _compute_max_pool_backward)


class MaxPoolFunction(torch.autograd.Function):
    """Max-pooling on a CPU, where ATen's channels-last kernels are several times faster than Inductor's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *window: list[int]) -> Tensor:
        y, ctx.indices = max_pool(x, *window)
        ctx.shape, ctx.window = list(x.shape), window
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return max_pool_backward(grads[0], ctx.indices, ctx.shape, *ctx.window), None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        pixels, indices = tangents[0].permute(0, 2, 3, 1), ctx.indices.permute(0, 2, 3, 1)
        return pixels.flatten(1, 2).gather(1, indices.flatten(1, 2)).view(indices.shape).permute(0, 3, 1, 2)


def _apply_frozen_batch_norm(
    x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, **_: Any
) -> Tensor:
    """ATen's operator cannot be traced in forward mode when its parameters have no tangent."""
    scale, shape = (variance + eps).rsqrt() * (1 if weight is None else weight), (-1, *[1] * (x.ndim - 2))
    return (x - mean.view(shape)) * scale.view(shape) + (0 if bias is None else bias.view(shape))


def _has_tangent(tensor: Tensor | None) -> bool:
    return tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None


def _remove_tangent(tensor: Tensor) -> Tensor:
    return tensor.detach() if _has_tangent(tensor) else tensor


def _ensure_tangent(tensor: Tensor) -> Tensor:
    """Add a zero tangent: the one that a normalization creates for a frozen weight is traced on the wrong device."""
    return tensor if _has_tangent(tensor) else forward_ad.make_dual(tensor, torch.zeros_like(tensor))


def _has_only_input_tangent(x: Tensor, weight: Tensor, bias: Tensor | None = None, *_: Any) -> bool:
    return _has_tangent(x) and not (_has_tangent(weight) or _has_tangent(bias))


def _supports_explicit_derivatives(tensors: list[Tensor]) -> bool:
    """The formulas of `transformer_layers` need every tangent, and lack ATen's upcasts of 16-bit inputs.

    Their speed has been measured only on a CPU.
    """
    if not tensors[0].is_cpu or torch.is_autocast_enabled("cpu"):
        return False
    return all(_has_tangent(tensor) and tensor.dtype in (torch.float32, torch.float64) for tensor in tensors)


def _apply_with_constant_weights(
    layer: Callable, x: Tensor, weight: Tensor, bias: Tensor | None = None, *options: Any
) -> Tensor:
    """Apply `layer` to the primal and the tangent. Forward mode would also multiply by the weight's zero tangent."""
    primal, tangent = forward_ad.unpack_dual(x)
    return forward_ad.make_dual(layer(primal, weight, bias, *options), layer(tangent, weight, None, *options))


class EfficientDerivativesMode(TorchFunctionMode):
    """Substitutes this module's formulas, and collects BatchNorm's updated statistics instead of writing them."""

    def __init__(self) -> None:
        super().__init__()
        self._updated_stats: dict[int, Tensor] = {}

    def get_updated_stats(self, running_stats: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the values that `running_stats` would have after the calls in this mode."""
        return {name: self._updated_stats.get(id(tensor), tensor) for name, tensor in running_stats.items()}

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.is_grad_enabled():  # no_grad() stops gradients but not tangents, and the two must agree
            args, kwargs = pytree.tree_map_only(Tensor, _remove_tangent, (args, kwargs))
        if func is F.batch_norm:
            return (self._apply_batch_norm if kwargs["training"] else _apply_frozen_batch_norm)(*args, **kwargs)
        if func in (F.linear, F.conv2d) and not kwargs and _has_only_input_tangent(*args):
            return _apply_with_constant_weights(func, *args)
        if func is F.max_pool2d and args[0].requires_grad and args[0].is_cpu and args[0].ndim == 4:
            stride, padding = kwargs.get("stride") or args[1], kwargs.get("padding", 0)
            if kwargs.get("dilation", 1) == 1 and not kwargs.get("ceil_mode"):
                return MaxPoolFunction.apply(args[0], *(list(_pair(value)) for value in (args[1], stride, padding)))
        if func in FLOAT32_STATISTIC_NORMS and _has_tangent(args[0]):
            args, kwargs = pytree.tree_map_only(Tensor, _ensure_tangent, (args, kwargs))
        if func in FLOAT32_STATISTIC_NORMS and args[0].dtype == torch.bfloat16:
            float32_args, float32_kwargs = pytree.tree_map_only(Tensor, Tensor.float, (args, kwargs))
            return func(*float32_args, **float32_kwargs).bfloat16()
        if func in transformer_layers.FUNCTIONS and _supports_explicit_derivatives(list_tensors((args, kwargs))):
            return transformer_layers.apply_function(func, args, kwargs)
        if func is F.adaptive_avg_pool2d and args[1] in (1, (1, 1)):
            return args[0].mean((-2, -1), keepdim=True)
        if kwargs.get("inplace") and func is not F.leaky_relu:  # out of place, it would also save its input
            kwargs = kwargs | {"inplace": False}
        return func(*args, **kwargs)

    def _apply_batch_norm(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        ones = x.new_ones(x.shape[1], dtype=torch.promote_types(x.dtype, torch.float32))
        weight, bias = ones if weight is None else weight.to(ones), 0 * ones if bias is None else bias.to(ones)
        y, mean, inverse_std = BatchNormFunction.apply(x, weight, bias, eps)
        if running_mean is not None and running_var is not None:
            sample_count = x.numel() // x.shape[1]
            variance = (inverse_std**-2 - eps).clamp(min=0) * sample_count / (sample_count - 1)
            for statistic, batch_statistic in (running_mean, mean), (running_var, variance):
                previous = self._updated_stats.get(id(statistic), statistic)
                self._updated_stats[id(statistic)] = previous.lerp(batch_statistic, momentum)
        return y
