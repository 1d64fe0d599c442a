"""Detects the Python state that a trace treats as constant, since a traced module's Python code runs only once."""

import random
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ds3l_fast.core.torch_compat import has_gradient_hooks, has_module_hooks, pytree

SCALAR_TYPES = (bool, int, float, str, type(None), np.generic)
MAX_ATTRIBUTE_DEPTH = 3
MAX_CONTAINER_LENGTH = 256  # of a longer container, such as a vocabulary, only the length is compared
MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}


def compute_input_signature(inputs: Any) -> Hashable:
    """Return a key that differs between `inputs` that need different traces."""
    leaves, structure = pytree.tree_flatten(inputs)
    return (
        repr(structure),
        *((leaf.shape, leaf.dtype, leaf.device) if isinstance(leaf, Tensor) else repr(leaf) for leaf in leaves),
    )


def compute_module_signature(module: nn.Module, parameters: list[Tensor]) -> Hashable:
    """Return a key that changes whenever a trace of `module` on the same inputs would."""
    device_type = parameters[0].device.type
    return (
        torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type),
        *((tensor.data_ptr(), tensor.requires_grad) for tensor in (*module.parameters(), *module.buffers())),
        *map(id, parameters),
        _has_hooks(module),
        *_describe_attributes(module),
    )


def snapshot_python_state(module: nn.Module) -> tuple[object, ...]:
    numpy_state: Any = np.random.get_state()
    buffer_ids = [id(buffer) for buffer in module.buffers()]
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2], list(_describe_attributes(module)), buffer_ids


def check_traceable(module: nn.Module, inputs: Any, outputs: Any, state_before_call: tuple[object, ...]) -> str:
    """Return why a trace would not reproduce calls like the one that returned `outputs`, or ""."""
    if _has_hooks(module):
        return "the module or one of its parameters has a hook"
    if snapshot_python_state(module) != state_before_call:
        return "the module's forward() assigns an attribute, or draws from Python's or NumPy's random generator"
    for leaf in pytree.tree_leaves((inputs, outputs)):
        if not isinstance(leaf, (Tensor, *SCALAR_TYPES)):
            return f"the module's inputs or outputs contain a {type(leaf).__name__}; use a tuple, list or dict"
    return ""


def _has_hooks(module: nn.Module) -> bool:
    return any(map(has_module_hooks, module.modules())) or any(map(has_gradient_hooks, module.parameters()))


def _describe_attributes(module: nn.Module) -> Iterator[object]:
    for layer in module.modules():
        yield type(layer)
        for name, value in vars(layer).items():
            if name not in MODULE_INTERNALS:
                yield from _describe_value(value, MAX_ATTRIBUTE_DEPTH)


def _describe_value(value: Any, depth: int) -> Iterator[object]:
    """Yield the scalars and the tensors' identities in `value`, through containers and configuration objects."""
    if isinstance(value, SCALAR_TYPES):
        yield value
    elif isinstance(value, (Tensor, np.ndarray)):
        yield id(value)
    elif depth and not isinstance(value, (nn.Module, type)):
        container = value if isinstance(value, (Mapping, list, tuple)) else getattr(value, "__dict__", ())
        yield len(container)
        if len(container) <= MAX_CONTAINER_LENGTH:
            for item in container.values() if isinstance(container, Mapping) else container:
                yield from _describe_value(item, depth - 1)
