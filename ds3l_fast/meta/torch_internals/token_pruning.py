"""Skips the tokens that a transformer computes after its last attention, if it then reads only `x[:, 0]`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ds3l_fast.core.torch_compat import get_mutation_count, list_tensors
from ds3l_fast.meta.torch_internals.transformer_layers import is_unmasked_attention

ELEMENTWISE_FUNCTIONS = (Tensor.add, torch.add, Tensor.mul, torch.mul, Tensor.contiguous, F.gelu, F.relu, F.silu)
RESHAPE_FUNCTIONS = (Tensor.reshape, Tensor.view)
METADATA_TYPES = (int, torch.Size, torch.dtype, torch.device)


class RecordedCall(NamedTuple):
    function: Callable
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Tensor


class TokenPruningMode(TorchFunctionMode):
    """Evaluates `x[:, 0]` and `x[:, -1]` by repeating, on that token alone, the calls that computed `x` [N, S, E].

    A trace then drops the original calls unless something else reads them. Only an uninterrupted sequence of calls
    that treat tokens independently is repeated: any other call, which may mutate a tensor, clears the record.

    Raises:
        RuntimeError: On exit, if `x` or the token was mutated later, because the token is not a view of `x`.
    """

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self._device_type, self._autocast_state = device_type, (False, torch.float32)
        self._calls: dict[int, RecordedCall] = {}  # by the result's id
        self._mutation_counts: list[tuple[Tensor, int]] = []

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        if any(get_mutation_count(tensor) != count for tensor, count in self._mutation_counts):
            raise RuntimeError("the module modifies x or x[:, index] in place after indexing")

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if isinstance(result, METADATA_TYPES):
            return result
        autocast_state = torch.is_autocast_enabled(self._device_type), torch.get_autocast_dtype(self._device_type)
        if autocast_state != self._autocast_state or not torch.is_grad_enabled():
            self._calls, self._autocast_state = {}, autocast_state
        if func is Tensor.__getitem__ and id(args[0]) in self._calls and _selects_end_token(*args):
            result = self._compute_slice(args[0], 1, args[1][1], {}).squeeze(1)
            self._mutation_counts += [(tensor, get_mutation_count(tensor)) for tensor in (args[0], result)]
        is_repeatable = torch.is_grad_enabled() and _is_repeatable(func, args, kwargs, result)
        if not is_repeatable or func is F.scaled_dot_product_attention:  # which needs every token's key and value
            self._calls = {}
        if is_repeatable and result is not args[0]:
            self._calls[id(result)] = RecordedCall(func, args, kwargs, result)
        return result

    def _compute_slice(self, tensor: Tensor, dim: int, index: int, cache: dict[tuple[int, int], Tensor]) -> Tensor:
        """Return the value of `tensor.narrow(dim, index, 1)`."""
        if (id(tensor), dim) not in cache:
            call = self._calls.get(id(tensor))
            if call is None or not (argument_dims := _find_argument_dims(call, dim)):
                return tensor.narrow(dim, index, 1)
            args = [
                self._compute_slice(value, argument_dims[position], index, cache)
                if position in argument_dims
                else value
                for position, value in enumerate(call.args)
            ]
            if call.function in RESHAPE_FUNCTIONS:
                cache[id(tensor), dim] = args[0].reshape(*tensor.shape[:dim], 1, *tensor.shape[dim + 1 :])
            else:
                cache[id(tensor), dim] = call.function(*args, **call.kwargs)
        return cache[id(tensor), dim]


def _selects_end_token(x: Tensor, index: Any) -> bool:
    """Other indices are excluded, because a loop over the tokens would replace each large product by small ones."""
    if x.ndim != 3 or not isinstance(index, tuple) or len(index) < 2 or type(index[1]) is not int:
        return False
    return index[1] in (0, -1) and all(
        isinstance(item, slice) and item == slice(None) for item in (index[0], *index[2:])
    )


def _is_repeatable(function: Callable, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> bool:
    """Return whether the call is deterministic, has no side effect, and is known to `_find_argument_dims`."""
    if not args or kwargs.get("inplace") or "out" in kwargs:
        return False
    if function is F.dropout:
        return not (kwargs["training"] and kwargs["p"])
    if function is F.scaled_dot_product_attention:
        return is_unmasked_attention(args, kwargs)
    if function in RESHAPE_FUNCTIONS:
        return result.dtype == args[0].dtype
    if function in ELEMENTWISE_FUNCTIONS:
        return not list_tensors(kwargs)
    return function in (F.linear, F.layer_norm) or (function is Tensor.transpose and not kwargs)


def _find_argument_dims(call: RecordedCall, dim: int) -> dict[int, int]:
    """Return the dimension to slice in each argument, by position, for a slice of the result in `dim`, or {}."""
    function, args, _, result = call
    if function is Tensor.transpose:
        first, second = (value % result.ndim for value in args[1:])
        return {0: {first: second, second: first}.get(dim, dim)}
    if function in RESHAPE_FUNCTIONS:
        is_independent = args[0].shape[: dim + 1] == result.shape[: dim + 1]
    elif function is F.layer_norm:
        is_independent = dim < result.ndim - len(args[1])
    elif function is F.linear:
        is_independent = dim < result.ndim - 1 and all(x.ndim < 2 for x in list_tensors((args[2:], call.kwargs)))
    elif function is F.scaled_dot_product_attention:
        is_independent = dim == result.ndim - 2
    else:  # elementwise: an argument that is broadcast along `dim` is not sliced
        dims = {i: dim - result.ndim + value.ndim for i, value in enumerate(args) if isinstance(value, Tensor)}
        return {i: value for i, value in dims.items() if value >= 0 and args[i].shape[value] == result.shape[dim]}
    return {0: dim} if is_independent else {}
