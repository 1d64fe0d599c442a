"""A transformer's layers with explicit derivatives. Both softmax and normalization have a symmetric Jacobian."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

aten = torch.ops.aten
FUNCTIONS = (F.linear, F.gelu, F.layer_norm, F.scaled_dot_product_attention)


def apply_function(function: Callable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Call one of `FUNCTIONS`, whose tensor arguments all have a tangent, with this module's formula if it has one."""
    if function is F.linear and len(args) == 3 and args[0].ndim > 2 and args[2] is not None:
        return _apply_linear(*args)
    if function is F.gelu and args:
        return GeluFunction.apply(args[0], kwargs.get("approximate", "none"))
    if function is F.layer_norm and kwargs["weight"] is not None and kwargs["bias"] is not None:
        return LayerNormFunction.apply(args[0], kwargs["weight"], kwargs["bias"], kwargs["eps"])
    if function is F.scaled_dot_product_attention and is_unmasked_attention(args, kwargs):
        return _apply_attention(*args, **kwargs)
    return function(*args, **kwargs)


def _apply_linear(*duals: Tensor) -> Tensor:
    """Return `F.linear(x, weight, bias)` for x [N, S, E], with separate additions that fuse into the next kernel.

    `addmm`, which would otherwise compute each of them, first copies its addend into the output.
    """
    (x, dx), (weight, dweight), (bias, dbias) = map(forward_ad.unpack_dual, duals)
    assert dx is not None and dweight is not None and dbias is not None
    return forward_ad.make_dual(F.linear(x, weight) + bias, F.linear(dx, weight) + F.linear(x, dweight) + dbias)


def is_unmasked_attention(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether `scaled_dot_product_attention(*args, **kwargs)` has no mask, dropout or broadcasting."""
    options = [value for name, value in kwargs.items() if name != "scale"]
    if len(args) != 3 or any(isinstance(value, Tensor) or value for value in options):
        return False
    return args[0].ndim > 2 and len({tensor.shape[:-2] for tensor in args}) == 1


def _apply_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None = None, **_: Any) -> Tensor:
    """Return unmasked attention [..., L, Ev] of `query` [..., L, E] over `key` [..., S, E] and `value` [..., S, Ev]."""
    scaled_query = query * (query.shape[-1] ** -0.5 if scale is None else scale)
    output = AttentionFunction.apply(*(tensor.flatten(0, -3) for tensor in (scaled_query, key, value)))
    return output.unflatten(0, query.shape[:-2])


class AttentionFunction(torch.autograd.Function):
    """Saves only the probabilities. Forward mode's own formula also saves the scores, and repeats the softmax."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        probabilities = query.bmm(key.mT).softmax(-1)
        ctx.saved = query.detach(), key.detach(), value.detach(), probabilities
        return probabilities.bmm(value)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        query, key, value, probabilities = ctx.saved
        score_grad = aten._softmax_backward_data(grads[0].bmm(value.mT), probabilities, -1, probabilities.dtype)
        return score_grad.bmm(key), score_grad.mT.bmm(query), probabilities.mT.bmm(grads[0])

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        (query, key, value, probabilities), (dquery, dkey, dvalue) = ctx.saved, tangents
        dscores = dquery.bmm(key.mT) + query.bmm(dkey.mT)
        dprobabilities = aten._softmax_backward_data(dscores, probabilities, -1, probabilities.dtype)
        return dprobabilities.bmm(value) + probabilities.bmm(dvalue)


class GeluFunction(torch.autograd.Function):
    """Saves the derivative in place of the input, so that `erf` is evaluated only in the forward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, approximate: str) -> Tensor:
        ctx.derivative = aten.gelu_backward(torch.ones_like(x), x, approximate=approximate)
        return F.gelu(x, approximate=approximate)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return grads[0] * ctx.derivative, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return tangents[0] * ctx.derivative


class LayerNormFunction(torch.autograd.Function):
    """Computes the tangent with the backward kernel, in a quarter of the operators of forward mode's own formula."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        y, mean, inverse_std = torch.native_layer_norm(x, weight.shape, weight, bias, eps)
        ctx.saved = x.detach(), weight.shape, mean, inverse_std, weight.detach(), bias.detach()
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return *aten.native_layer_norm_backward(grads[0], *ctx.saved, [True] * 3), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        (x, shape, mean, inverse_std, weight, _), (dx, dweight, dbias, _) = ctx.saved, tangents
        dnormalized = aten.native_layer_norm_backward(dx, x, shape, mean, inverse_std, None, None, [True, False, False])
        return dbias.addcmul((x - mean) * inverse_std, dweight).addcmul(dnormalized[0], weight)
