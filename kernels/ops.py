"""Dispatches each kernel to Triton on CUDA, and to its PyTorch reference on other devices."""

import os
from importlib.util import find_spec

import torch
from torch import Tensor

from ds3l_fast.kernels import reference


def uses_triton(device: torch.device) -> bool:
    is_supported = device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"
    return is_supported and find_spec("triton") is not None


def weighted_loss(
    logits: Tensor, target: Tensor, weights: Tensor, kind: str, threshold: Tensor, smoothing: float
) -> tuple[Tensor, Tensor, Tensor]:
    """See `reference.weighted_loss`."""
    kernel = _weighted_loss if uses_triton(logits.device) else reference.weighted_loss
    return kernel(logits, target, weights, kind, threshold, smoothing)


def weight_backward(logit_grad: Tensor, tangent: Tensor, scale: Tensor) -> Tensor:
    """See `reference.weight_backward`."""
    kernel = _weight_backward if uses_triton(logit_grad.device) else reference.weight_backward
    return kernel(logit_grad, tangent, scale)


@torch.library.custom_op("ds3l::weighted_loss", mutates_args=())
def _weighted_loss(
    logits: Tensor, target: Tensor, weights: Tensor, kind: str, threshold: Tensor, smoothing: float
) -> tuple[Tensor, Tensor, Tensor]:
    from ds3l_fast.kernels.weighted_loss import launch_kernel

    outputs = _allocate_weighted_loss_outputs(logits, target, weights, kind, threshold, smoothing)
    launch_kernel(logits.contiguous(), target.contiguous(), weights.contiguous(), outputs, kind, threshold, smoothing)
    return outputs


def _allocate_weighted_loss_outputs(
    logits: Tensor, target: Tensor, weights: Tensor, kind: str, threshold: Tensor, smoothing: float
) -> tuple[Tensor, Tensor, Tensor]:
    return weights.new_empty(weights.shape), weights.new_empty(logits.shape), weights.new_empty(logits.shape)


@torch.library.custom_op("ds3l::weight_backward", mutates_args=())
def _weight_backward(logit_grad: Tensor, tangent: Tensor, scale: Tensor) -> Tensor:
    from ds3l_fast.kernels.weight_backward import launch_kernel

    output = _allocate_weight_backward_output(logit_grad, tangent, scale)
    launch_kernel(logit_grad.contiguous(), tangent.contiguous(), scale, output)
    return output


def _allocate_weight_backward_output(logit_grad: Tensor, tangent: Tensor, scale: Tensor) -> Tensor:
    return scale.new_empty(logit_grad.shape[0])


_weighted_loss.register_fake(_allocate_weighted_loss_outputs)
_weight_backward.register_fake(_allocate_weight_backward_output)
