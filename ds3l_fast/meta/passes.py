"""A module's forward, backward and JVP passes. The last two share the activations of the first."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ds3l_fast.meta.functional_module import FunctionalModule
from ds3l_fast.meta.torch_internals import rewrites
from ds3l_fast.meta.torch_internals.layers import EfficientDerivativesMode
from ds3l_fast.meta.torch_internals.saved_nodes import select_saved_nodes
from ds3l_fast.meta.torch_internals.tracing import (
    Compiler,
    Subgraph,
    get_inputs_and_outputs,
    trace_functional_graph,
)

# (inputs, cotangents, directions) -> (outputs, gradients, tangents). Gradients are linear in the cotangents,
# tangents are linear in the directions, and outputs depend on neither.
JointPass = Callable[[list[Tensor], list[Tensor], list[Tensor]], tuple[list[Tensor], list[Tensor], list[Tensor]]]


class PartitionedPasses:
    """Traces a joint forward-mode and reverse-mode graph, and partitions it into three subgraphs.

    The JVP's direction is known only after the optimizer step. The partition lets the JVP run then without a second
    forward pass.

    Args:
        joint_pass: The function to trace.
        examples: Its inputs, cotangents and directions, with the shapes, strides and dtypes to trace.
        compiler: Compiles each subgraph on its first call.
        minimize_memory: `backward` and `jvp` clear their `saved` list, and release each tensor after its last use.
            Compiled, they also recompute more of the forward pass.
    """

    def __init__(
        self, joint_pass: JointPass, examples: Sequence[list[Tensor]], compiler: Compiler, minimize_memory: bool = False
    ) -> None:
        result_groups: list[list[Tensor]] = []

        def run_flat_pass(*tensors: Tensor) -> list[Tensor]:
            result_groups[:] = joint_pass(*_split_like(tensors, examples))
            return [tensor for group in result_groups for tensor in group]

        flat_examples = [tensor for group in examples for tensor in group]
        traced = trace_functional_graph(run_flat_pass, *flat_examples, for_inductor=compiler.enabled)
        if compiler.enabled:
            rewrites.merge_convolutions(traced.graph)
        placeholders, results = get_inputs_and_outputs(traced)
        inputs, cotangents, directions = _split_like(placeholders, examples)
        outputs, gradients, tangents = _split_like(results, result_groups)
        derivatives = [*gradients, *tangents]
        saved = select_saved_nodes(traced.graph, inputs, outputs, derivatives, compiler.enabled, minimize_memory)
        self._output_count, self._minimize_memory = len(outputs), minimize_memory
        self._forward = Subgraph(traced, inputs, [*outputs, *saved], compiler)
        self._backward = Subgraph(
            traced, [*inputs, *saved, *cotangents], gradients, compiler, cotangents, minimize_memory
        )
        self._jvp = Subgraph(traced, [*inputs, *saved, *directions], tangents, compiler, directions, minimize_memory)

    def forward(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Return the outputs, and the tensors saved for the other passes."""
        results = self._forward(list(inputs))
        return list(results[: self._output_count]), [*inputs, *results[self._output_count :]]

    def backward(self, saved: list[Tensor], cotangents: Sequence[Tensor]) -> list[Tensor]:
        return self._backward(self._join_inputs(saved, cotangents))

    def jvp(self, saved: list[Tensor], directions: Sequence[Tensor]) -> list[Tensor]:
        return self._jvp(self._join_inputs(saved, directions))

    def _join_inputs(self, saved: list[Tensor], vectors: Sequence[Tensor]) -> list[Tensor]:
        inputs = [*saved, *vectors]
        if self._minimize_memory:
            saved.clear()
        return inputs


class TracedPasses:
    """The passes of a `FunctionalModule`, on flat parameter vectors.

    Flat vectors are cast and concatenated outside the compiled code, which would otherwise launch one kernel per
    parameter.

    Args:
        network: The module to trace.
        x: [N, ...], an input of the shape to trace.
        noise: [N, dropout_draws].
        with_tangent: Also trace the JVP. Otherwise `jvp` must not be called.
        compiler: Compiles each subgraph on its first call.
    """

    def __init__(
        self, network: FunctionalModule, x: Tensor, noise: Tensor, with_tangent: bool, compiler: Compiler
    ) -> None:
        self._network, self._with_tangent = network, with_tangent
        theta, running_stats = network.read_flat_state()
        logit_grad, theta = theta.new_empty(len(x), network.example_logits.shape[1]), theta.to(network.precision)
        examples = [theta, running_stats, x, noise], [logit_grad], [torch.empty_like(theta)]
        self._passes = PartitionedPasses(self._run_joint_pass, examples, compiler)

    def forward(
        self, theta: Tensor, running_stats: Tensor, x: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Return the logits [N, outputs], the updated `running_stats`, and the tensors saved for the other passes."""
        inputs = theta.to(self._network.precision), running_stats, x, noise
        (logits, updated_stats), saved = self._passes.forward(inputs)
        return logits, updated_stats, saved

    def backward(self, saved: list[Tensor], logit_grad: Tensor) -> Tensor:
        """Return the parameter gradient [P] for `logit_grad` [N, outputs], from the tensors `saved` by `forward`."""
        return torch.cat(self._passes.backward(saved, [logit_grad])).to(logit_grad.dtype)

    def jvp(self, saved: list[Tensor], direction: Tensor) -> Tensor:
        """Return the logits' derivative [N, outputs] along `direction` [P], from the tensors `saved` by `forward`."""
        return self._passes.jvp(saved, [direction.to(self._network.precision)])[0]

    def _run_joint_pass(
        self, inputs: list[Tensor], cotangents: list[Tensor], directions: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        network, (theta, running_stats, x, noise) = self._network, inputs
        parameter_layout, stats_layout = network.parameter_layout, network.stats_layout
        parameters = {name: view.detach().requires_grad_() for name, view in parameter_layout.unflatten(theta).items()}
        stats, tangents = stats_layout.unflatten(running_stats), parameter_layout.unflatten(directions[0])
        with torch.enable_grad(), forward_ad.dual_level(), EfficientDerivativesMode() as mode:
            duals = {
                name: forward_ad.make_dual(parameter, tangents[name]) if self._with_tangent else parameter
                for name, parameter in parameters.items()
            }
            logits, tangent = forward_ad.unpack_dual(network(duals, x, noise, stats))
        gradients = torch.autograd.grad(logits, list(parameters.values()), cotangents, materialize_grads=True)
        updated_stats = stats_layout.flatten(mode.get_updated_stats(stats)) if stats else running_stats.clone()
        flat_gradients = parameter_layout.flatten_each(dict(zip(parameters, gradients, strict=True)))
        return [logits, updated_stats], flat_gradients, [] if tangent is None else [tangent]


def _split_like[T](items: Sequence[T], groups: Sequence[Sequence[object]]) -> list[list[T]]:
    """Return consecutive slices of `items` with the lengths of `groups`."""
    iterator = iter(items)
    return [[next(iterator) for _ in group] for group in groups]
