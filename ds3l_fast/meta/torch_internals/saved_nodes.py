"""Selects which results of a forward pass are saved for its derivatives, and which are recomputed."""

from typing import Any

import torch
from torch import fx

from ds3l_fast.meta.torch_internals.rewrites import is_pointwise
from ds3l_fast.meta.torch_internals.tracing import find_ancestors, is_tensor, is_view

aten = torch.ops.aten
MAX_RECOMPUTED_FAN_IN = 27  # three channels and 3 x 3 taps


def select_saved_nodes(
    graph: fx.Graph,
    inputs: list[fx.Node],
    forward_outputs: list[fx.Node],
    derivatives: list[fx.Node],
    is_compiled: bool,
    minimize_memory: bool,
) -> list[fx.Node]:
    """Return the intermediate results of the forward pass that `derivatives` read.

    Views are recomputed, and on a CPU so are channels-last copies of `inputs`. With `is_compiled`, so is a pointwise
    function of one saved feature map. With `minimize_memory` too, so are those of several, and convolutions with a
    fan-in of at most `MAX_RECOMPUTED_FAN_IN`.
    """
    available = {node for node in find_ancestors(forward_outputs) if is_tensor(node) and not is_view(node)}
    available = set(inputs) | {node for node in available if not _is_converted_cpu_input(node)}
    available |= {node for node in graph.nodes if _is_sibling_output(node, available) or _is_gelu_derivative(node)}
    candidates = available & find_ancestors(derivatives, stop=available)
    if is_compiled:
        available -= _find_recomputed_nodes(graph, candidates, max_operand_count=2 if minimize_memory else 1)
    if is_compiled and minimize_memory:
        available -= {node for node in candidates if _is_low_fan_in_convolution(node)}
    required = find_ancestors(derivatives, stop=available)
    return [node for node in graph.nodes if node in required and node in available and node not in inputs]


def _is_converted_cpu_input(node: fx.Node) -> bool:
    is_conversion = node.target is aten.clone.default and node.kwargs.get("memory_format") == torch.channels_last
    return bool(is_conversion) and node.all_input_nodes[0].op == "placeholder" and node.meta["val"].is_cpu


def _is_low_fan_in_convolution(node: fx.Node) -> bool:
    """Return whether `node` expands a feature map with at most `MAX_RECOMPUTED_FAN_IN` products per element."""
    if node.target is not aten.convolution.default or node.args[-1] != 1:  # groups
        return False
    operands: tuple[Any, ...] = node.args[:2]
    x, weight = (operand.meta["val"] for operand in operands)
    return weight.shape[1:].numel() <= MAX_RECOMPUTED_FAN_IN and x.numel() < node.meta["val"].numel()


def _is_gelu_derivative(node: fx.Node) -> bool:
    """Return whether `node` is the tensor that `GeluFunction` saves, which no output of the forward pass reads."""
    return node.target is aten.gelu_backward.default and node.all_input_nodes[0].target is aten.ones_like.default


def _is_sibling_output(node: fx.Node, available: set[fx.Node]) -> bool:
    """Return whether `node` is another output of an operator in the forward pass, such as max-pooling's indices."""
    sources = [source for source in node.all_input_nodes if isinstance(source.meta.get("val"), (tuple, list))]
    return is_tensor(node) and any(user in available for source in sources for user in source.users)


def _find_recomputed_nodes(graph: fx.Graph, candidates: set[fx.Node], max_operand_count: int) -> set[fx.Node]:
    """Return the feature maps in `candidates` that can be recomputed from others, and the nodes in between."""
    required_nodes: dict[fx.Node, set[fx.Node]] = {}  # the nodes that compute the key from `candidates`
    for node in graph.nodes:
        if is_tensor(node) and (is_view(node) or is_pointwise(node)):
            size = node.meta["val"].numel()
            operands = {x for x in node.all_input_nodes if is_tensor(x) and x.meta["val"].numel() == size}
            intermediates = operands - candidates
            if 0 < len(operands) <= max_operand_count and all(operand in required_nodes for operand in intermediates):
                required_nodes[node] = {node}.union(*(required_nodes[operand] for operand in intermediates))
    return set().union(
        *(required_nodes[node] for node in candidates & required_nodes.keys() if node.meta["val"].ndim > 2)
    )
