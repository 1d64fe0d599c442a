"""Graph rewrites that preserve the results and reduce the computation."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

aten = torch.ops.aten
# From this many filters on, oneDNN's weight gradient takes up to three times as long as one matrix product.
MIN_FILTERS_FOR_PRODUCT = 256
MAX_PATCH_ELEMENTS = 2**22  # of that product's temporary operand


def is_pointwise(node: fx.Node) -> bool:
    return node.target is aten._to_copy.default or torch.Tag.pointwise in getattr(node.target, "tags", ())


def simplify_forward_mode(graph: fx.Graph) -> None:
    """Replace forward mode's private zeros operator in `graph`, and remove its convolutions of zero tangents."""
    for node in list(graph.nodes):
        if node.target is aten._new_zeros_with_same_feature_meta.default:
            value = node.meta["val"]
            node.target, node.args = aten.empty_strided.default, (list(value.shape), list(value.stride()))
            node.kwargs = {"dtype": value.dtype, "device": value.device}
            with graph.inserting_after(node):
                graph.call_function(aten.zero_.default, (node,))
        elif terms := _find_summed_convolutions(node):
            for term, other in terms, terms[::-1]:
                if term.args[2] is None and len(term.users) == 1 and _is_expanded_zero(term.all_input_nodes[0]):
                    node.replace_all_uses_with(other)


def merge_convolutions(graph: fx.Graph) -> None:
    """Replace each tangent conv(dx, w) + conv(x, dw) in `graph` by one convolution over concatenated channels."""
    for node in list(graph.nodes):
        terms = _find_summed_convolutions(node)
        if not terms or any(len(term.users) > 1 for term in terms):
            continue
        (dx, w, tangent_bias, *window), (x, dw, bias, *other_window) = (term.args for term in terms)
        *_, transposed, _, groups = window
        is_compatible = window == other_window and _have_same_shape(dx, x) and _have_same_shape(w, dw)
        is_mergeable = is_compatible and tangent_bias is None and groups == 1 and not transposed
        if is_mergeable and not _is_weight_concatenation_slower(x, w):
            with graph.inserting_before(node):
                feature_maps, filters = (
                    graph.call_function(aten.cat.default, (pair, 1)) for pair in ([dx, x], [w, dw])
                )
            node.target, node.args = aten.convolution.default, (feature_maps, filters, bias, *window)


def _is_weight_concatenation_slower(x: Any, weight: Any) -> bool:
    """Return whether a CPU would spend more on concatenating `weight` than it saves on the feature map `x`."""
    filters = weight.meta["val"]
    return filters.is_cpu and len(filters) >= MIN_FILTERS_FOR_PRODUCT and filters.numel() > x.meta["val"].numel()


def _find_summed_convolutions(node: fx.Node) -> list[fx.Node]:
    """Return the two terms if `node` adds two convolutions of equal shape, and otherwise an empty list."""
    terms = node.all_input_nodes if node.target is aten.add.Tensor and not node.kwargs else []
    are_convolutions = len(terms) == 2 and all(term.target is aten.convolution.default for term in terms)
    return terms if are_convolutions and _have_same_shape(*terms) else []


def _have_same_shape(first: Any, second: Any) -> bool:
    """Nodes that a rewrite created have no shape metadata, and never match."""
    return "val" in first.meta and "val" in second.meta and first.meta["val"].shape == second.meta["val"].shape


def _is_expanded_zero(node: fx.Node) -> bool:
    """Return whether `node` expands a zeros tensor that has no other user, and so cannot have been mutated."""
    if node.target is not aten.expand.default:
        return False
    source = node.all_input_nodes[0]
    return source.target is aten.zeros.default and len(source.users) == len(node.users) == 1


def _decompose_batch_norm(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor | None, _: None, training: bool, momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the statistics and then one multiply-add, which a later pass can recompute cheaply."""
    if not training or mean is not None or weight is None or bias is None:
        return NotImplemented
    upcast, reduced_dims, shape = x.to(weight.dtype), [0, *range(2, x.ndim)], (-1, *[1] * (x.ndim - 2))
    if x.dtype == weight.dtype and x.is_cuda:  # Triton 3.6 fails to compile some fusions of Welford's algorithm
        mean = upcast.mean(reduced_dims)
        variance = (upcast - mean.view(shape)).square().mean(reduced_dims)
    elif x.dtype == weight.dtype:
        variance, mean = torch.var_mean(upcast, reduced_dims, correction=0)
    else:  # faster than Welford's algorithm, and within bfloat16's rounding error while |mean| < 30 * std
        mean = upcast.mean(reduced_dims)
        variance = (upcast.square().mean(reduced_dims) - mean.square()).clamp(min=0)
    inverse_std = (variance + eps).rsqrt()
    scale = weight * inverse_std
    return torch.addcmul((bias - mean * scale).view(shape), x, scale.view(shape)).to(x.dtype), mean, inverse_std


def _decompose_layer_norm(
    x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """On a CPU, compute the statistics and then the result pointwise, so that a later pass can recompute it."""
    if weight is None or bias is None or not x.is_cpu or x.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    mean = x.mean(reduced_dims := list(range(-len(shape), 0)), keepdim=True)
    inverse_std = ((x - mean).square().mean(reduced_dims, keepdim=True) + eps).rsqrt()
    return ((x - mean) * inverse_std * weight + bias).contiguous(), mean, inverse_std


def _decompose_convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, *options: Any) -> tuple[Any, ...]:
    """On a CPU, compute the weight gradient of a wide convolution as one product with the patches of `x`."""
    *window, output_mask = options
    _, stride, padding, dilation, transposed, _, groups = window
    is_dense = x.ndim == 4 and groups == 1 and not transposed and set(dilation) == {1}
    if not (output_mask[1] and is_dense and x.is_cpu and x.dtype in (torch.float32, torch.float64)):
        return NotImplemented
    filter_count, channel_count, height, width = weight.shape
    patch_elements = grad.numel() // filter_count * channel_count * height * width
    if filter_count < MIN_FILTERS_FOR_PRODUCT or height * width == 1 or patch_elements > MAX_PATCH_ELEMENTS:
        return NotImplemented
    padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, padding[-1], padding[-1], padding[0], padding[0]))
    patches = padded.unfold(1, height, stride[0]).unfold(2, width, stride[-1]).permute(0, 1, 2, 4, 5, 3)
    product = grad.permute(0, 2, 3, 1).flatten(0, 2).T @ patches.reshape(-1, height * width * channel_count)
    weight_grad = product.view(filter_count, height, width, channel_count).permute(0, 3, 1, 2)
    x_grad, _, bias_grad = aten.convolution_backward(grad, x, weight, *window, [output_mask[0], False, output_mask[2]])
    return x_grad, weight_grad, bias_grad


COMMON_DECOMPOSITIONS: dict[Any, Callable] = {aten.convolution_backward.default: _decompose_convolution_backward}
INDUCTOR_DECOMPOSITIONS: dict[Any, Callable] = {
    aten.native_batch_norm.default: _decompose_batch_norm,
    aten.native_layer_norm.default: _decompose_layer_norm,
}
