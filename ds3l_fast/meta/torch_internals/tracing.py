"""Traces functions of tensors into graphs of ATen operators, and compiles those graphs."""

import logging
import operator
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from ds3l_fast.core.timing import measure_phase
from ds3l_fast.core.torch_compat import allow_input_release, list_tensors
from ds3l_fast.meta.torch_internals import rewrites
from ds3l_fast.meta.torch_internals.streams import launch_compiled

aten = torch.ops.aten

COMPILE_OPTIONS: dict[str, Any] = {
    # By default Inductor converts narrow convolutions back from channels-last.
    "force_layout_optimization": True,
    "shape_padding": False,  # Inductor decides it by benchmarking, on a GPU that may be busy
    "online_softmax": False,  # no gain with few classes, and it warns whenever a GPU splits the reduction
    "cpp.vec_isa_ok": True,  # skips a test build per instruction set. A compiler that lacks one fails anyway
}
INPUT_LIST_NAME = "inputs"
# Keyed by a graph's code and its inputs' layouts, so that a sweep compiles each graph once.
_COMPILED_FUNCTIONS: dict[tuple[str, ...], Callable] = {}


@measure_phase("compiling")
def trace_functional_graph(function: Callable, *inputs: Tensor, for_inductor: bool) -> fx.GraphModule:
    """Return the graph of `function(*inputs)` without in-place operators, so that it can be partitioned anywhere.

    `for_inductor` enables decompositions into small operators, which are free only if Inductor fuses them.
    """
    trace = partial(
        make_fx,
        decomposition_table=rewrites.COMMON_DECOMPOSITIONS | (rewrites.INDUCTOR_DECOMPOSITIONS if for_inductor else {}),
        tracing_mode="fake",
        _allow_non_fake_inputs=True,
    )
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # emitted by torch's forward mode
        traced = trace(function)(*inputs)
    rewrites.simplify_forward_mode(traced.graph)
    traced.recompile()
    targets = (node.target for node in traced.graph.nodes)
    if any(isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable for target in targets):
        return trace(torch.func.functionalize(traced))(*inputs)
    return traced


def find_ancestors(nodes: Iterable[fx.Node], stop: Iterable[fx.Node] = ()) -> set[fx.Node]:
    """Return `nodes` and their transitive inputs. The inputs of nodes in `stop` are not followed."""
    visited, stop, pending = set(), set(stop), list(nodes)
    while pending:
        if (node := pending.pop()) not in visited:
            visited.add(node)
            pending += [] if node in stop else node.all_input_nodes
    return visited


def is_tensor(node: fx.Node) -> bool:
    return node.op == "call_function" and isinstance(node.meta.get("val"), Tensor)


def is_view(node: fx.Node) -> bool:
    source = node.args[0] if node.target is operator.getitem else node
    return getattr(getattr(source, "target", None), "is_view", False)


def _is_unrelated_to_cuda(record: logging.LogRecord) -> bool:
    """A CUDA build of torch reports the missing GPU when it compiles for a CPU."""
    return "No CUDA runtime" not in record.getMessage()


class Compiler:
    """Compiles graphs with `torch.compile` if `enabled`, and accumulates the time in `compile_seconds`."""

    def __init__(self, enabled: bool) -> None:
        self.enabled, self.compile_seconds = enabled, 0.0
        self.saw_cpu_tensor = False

    def compile_and_run(self, module: fx.GraphModule, arguments: list[Any]) -> tuple[Callable, list[Tensor]]:
        """Return the function to use for later calls of `module`, and its results for `arguments`."""
        if not self.enabled:
            return module.forward, module(*arguments)
        logging.getLogger("torch.utils.cpp_extension").addFilter(_is_unrelated_to_cuda)
        start_time = time.perf_counter()
        layouts = [
            f"{tensor.shape}{tensor.stride()}{tensor.dtype}{tensor.device}" for tensor in list_tensors(arguments)
        ]
        key = (module.code, str(torch.get_num_threads()), *layouts)
        if key not in _COMPILED_FUNCTIONS:
            _COMPILED_FUNCTIONS[key] = torch.compile(
                module.forward, fullgraph=True, dynamic=False, options=dict(COMPILE_OPTIONS)
            )
        with warnings.catch_warnings(), measure_phase("compiling"):
            warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # they are off on purpose
            results = _COMPILED_FUNCTIONS[key](*arguments)
        self.compile_seconds += time.perf_counter() - start_time
        return _COMPILED_FUNCTIONS[key], results


class Subgraph:
    """A callable for the nodes of a traced graph between `inputs` and `outputs`.

    Args:
        traced: The whole graph.
        inputs: The nodes whose values a call receives.
        outputs: The nodes whose values a call returns.
        compiler: Compiles the subgraph on its first call.
        driving_inputs: Nodes that depend on none of these are deferred to their first use, to reduce peak memory.
        minimize_memory: A call clears its list of inputs, and releases each of them after its last use.
    """

    @measure_phase("compiling")
    def __init__(
        self,
        traced: fx.GraphModule,
        inputs: Sequence[fx.Node],
        outputs: Sequence[fx.Node],
        compiler: Compiler,
        driving_inputs: Sequence[fx.Node] = (),
        minimize_memory: bool = False,
    ) -> None:
        mutations = [node for node in traced.graph.nodes if node.target is aten.copy_.default]
        required = find_ancestors([*outputs, *mutations], stop=inputs)
        nodes = [node for node in traced.graph.nodes if node in required]
        values = (node.meta.get("val") for node in nodes)
        compiler.saw_cpu_tensor |= any(isinstance(value, Tensor) and value.is_cpu for value in values)
        # Constants become inputs: runs that differ only in their values then share compiled code.
        constants = [node for node in nodes if node.op == "get_attr"]
        self._constants = [operator.attrgetter(str(node.target))(traced) for node in constants]
        self._used_input_indices = [index for index, node in enumerate(inputs) if node in required]
        arguments = [*(inputs[index] for index in self._used_input_indices), *constants]
        graph = fx.Graph()
        copies = dict(zip(arguments, _add_placeholders(graph, len(arguments), minimize_memory), strict=True))

        def copy_node(node: fx.Node) -> fx.Node:
            if node not in copies:
                copies[node] = graph.node_copy(node, copy_node)
                copies[node].meta = {}
                if node.target in (aten.view.default, aten._unsafe_view.default):
                    copies[node].target = aten.reshape.default  # a kernel may choose a layout other than the traced one
            return copies[node]

        dependents = set(driving_inputs)
        for node in nodes:
            if not driving_inputs or dependents.intersection(node.all_input_nodes):
                dependents.add(node)
                copy_node(node)
        graph.output([copy_node(node) for node in outputs])
        self._module = fx.GraphModule(torch.nn.Module(), graph)
        if minimize_memory:
            allow_input_release(self._module, INPUT_LIST_NAME)
        self._minimize_memory = minimize_memory
        self._compiler, self._mutates, self._node_count = compiler, bool(mutations), len(nodes)
        self._compiled_function: Callable | None = None

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        arguments: list[Any] = [*(inputs[index] for index in self._used_input_indices), *self._constants]
        if self._minimize_memory:
            inputs.clear()
            arguments = [arguments]
        with torch.no_grad():
            if self._compiled_function is None:
                self._compiled_function, results = self._compiler.compile_and_run(self._module, arguments)
                return results
            if self._compiler.enabled:
                return launch_compiled(self._compiled_function, arguments, self._mutates, self._node_count)
            return self._compiled_function(*arguments)


def _add_placeholders(graph: fx.Graph, count: int, as_list: bool) -> list[fx.Node]:
    """Return the nodes of `count` inputs. With `as_list` they are passed as one list, which `graph` clears."""
    if not as_list:
        return [graph.placeholder(f"input_{index}") for index in range(count)]
    inputs = graph.placeholder(INPUT_LIST_NAME)
    items = [graph.call_function(operator.getitem, (inputs, index)) for index in range(count)]
    graph.call_method("clear", (inputs,))
    return items


class TracedFunction:
    """Runs `function`, whose arguments and results are nests of tensors, as one graph per number of input tensors."""

    def __init__(self, function: Callable, compiler: Compiler) -> None:
        self._function, self._compiler = function, compiler
        self._subgraphs: dict[int, tuple[Subgraph, pytree.TreeSpec]] = {}  # by the number of tensors

    def __call__(self, *arguments: Any) -> Any:
        inputs = pytree.tree_leaves(arguments)
        if len(inputs) not in self._subgraphs:
            self._subgraphs[len(inputs)] = self._trace_function(inputs, pytree.tree_structure(arguments))
        subgraph, structure = self._subgraphs[len(inputs)]
        return pytree.tree_unflatten(subgraph(inputs), structure)

    def _trace_function(self, inputs: list[Tensor], structure: pytree.TreeSpec) -> tuple[Subgraph, pytree.TreeSpec]:
        structures = []

        def call_with_leaves(*inputs: Tensor) -> list[Tensor]:
            results = self._function(*pytree.tree_unflatten(inputs, structure))
            structures.append(pytree.tree_structure(results))
            return pytree.tree_leaves(results)

        distinct = [tensor.detach() for tensor in inputs]  # or a tensor passed twice would be traced as one input
        traced = trace_functional_graph(call_with_leaves, *distinct, for_inductor=self._compiler.enabled)
        return Subgraph(traced, *get_inputs_and_outputs(traced), self._compiler), structures[0]


def get_inputs_and_outputs(traced: fx.GraphModule) -> tuple[list[fx.Node], list[fx.Node]]:
    """Return the placeholder nodes and the output nodes of `traced`."""
    nodes = list(traced.graph.nodes)
    return [node for node in nodes if node.op == "placeholder"], list(nodes[-1].args[0])
