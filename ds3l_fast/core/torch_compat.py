"""Wrappers for functions and classes that torch provides only under private names."""

from contextlib import suppress
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.utils import _pytree as pytree

__all__ = ["BatchNorm", "pytree"]


def cpu_has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def copy_tensors(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def list_tensors(nest: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


def get_mutation_count(tensor: torch.Tensor) -> int:
    return tensor._version


def unwrap_compiled(module: torch.nn.Module) -> torch.nn.Module:
    """Return the module that was passed to `torch.compile`, or `module` itself."""
    return getattr(module, "_orig_mod", module)


def has_module_hooks(module: torch.nn.Module) -> bool:
    return any((module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks))


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)


def allow_input_release(module: torch.fx.GraphModule, argument_name: str) -> None:
    """Let compiled code clear the list `argument_name`, instead of referencing its tensors until it returns."""
    module.meta["locals_to_steal"] = [argument_name]


def is_device_assertion(node: torch.fx.Node) -> bool:
    return node.target is torch.ops.aten._assert_tensor_metadata.default


def end_failed_capture(pool: tuple[int, int]) -> None:
    """Reset the allocator of `pool` and the random generator, which stay in capture mode after a failed capture."""
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.zeros(1, device="cuda")
