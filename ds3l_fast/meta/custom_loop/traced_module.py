"""The caller's module as traced passes, for one structure and shape of inputs."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from ds3l_fast.core.torch_compat import copy_tensors, get_mutation_count, list_tensors, pytree
from ds3l_fast.meta.cuda_graph import GraphRunner
from ds3l_fast.meta.custom_loop.forward_pass import ForwardPass, Gradients, use_differentiable_kernels
from ds3l_fast.meta.inputs import StepFlags
from ds3l_fast.meta.passes import PartitionedPasses
from ds3l_fast.meta.torch_internals.layers import EfficientDerivativesMode
from ds3l_fast.meta.torch_internals.token_pruning import TokenPruningMode
from ds3l_fast.meta.torch_internals.tracing import Compiler


class TracedModule:
    """Reads the module's current parameters and buffers on every call.

    Args:
        module: Traced under the current autocast state.
        parameters: The tensors that gradients and directions refer to. Some may be outside `module`.
        inputs: An example of the module's argument.
        outputs: The result of an eager `module(inputs)`, with its autograd graph.
        channels_last: Compute with 4-D inputs and parameters in that memory format.
        compiler: Compiles each pass on its first call.
    """

    def __init__(
        self,
        module: nn.Module,
        parameters: list[Tensor],
        inputs: Any,
        outputs: Any,
        channels_last: bool,
        compiler: Compiler,
    ) -> None:
        self._module, self._channels_last, self._compiler = module, channels_last, compiler
        self._parameter_count, self._device_type = len(parameters), parameters[0].device.type
        self._is_cpu = self._device_type == "cpu"  # token pruning and `minimize_memory` are unmeasured elsewhere
        self._input_template, self._output_template = inputs, pytree.tree_map_only(Tensor, Tensor.detach, outputs)
        self._is_differentiable = [tensor.requires_grad for tensor in list_tensors(outputs)]
        boundary = [tensor for tensor in list_tensors(outputs) if tensor.requires_grad]
        indices = {parameter: index for index, parameter in enumerate(parameters)}
        self._reached_indices = [{indices[leaf] for leaf in _find_leaves(x) if leaf in indices} for x in boundary]
        self._trained_indices = sorted(set().union(*self._reached_indices))
        self._trained = [parameters[index] for index in self._trained_indices]
        trained = set(self._trained)
        self._frozen = [parameter for parameter in module.parameters() if parameter not in trained]
        self._buffers = list(module.buffers())
        self._updated_buffers: list[Tensor] = []
        self._graph_runners: dict[tuple[str, bool], GraphRunner] | None = None
        examples = (
            self._gather_inputs(list_tensors(inputs), copy_parameters=False),
            [tensor.new_empty(tensor.shape) for tensor in boundary],
            [self._convert_layout(torch.empty_like(parameter)) for parameter in self._trained],
        )
        self._passes = PartitionedPasses(self._run_joint_pass, examples, compiler, minimize_memory=self._is_cpu)

    def use_cuda_graphs(self, enabled: bool) -> None:
        """Replay each pass as a CUDA graph. The losses and the optimizer run eagerly between the passes."""
        self._graph_runners = {} if enabled else None

    def run_forward(self, inputs: Any, is_inner: bool) -> ForwardPass:
        """Return the pass on `inputs`. With `is_inner` it updates the buffers, and its JVP outlives the parameters."""

        def run_forward(tensors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            return self._passes.forward(self._gather_inputs(tensors, copy_parameters=is_inner))

        results, saved = self._run_pass("forward", is_inner, run_forward, list_tensors(inputs))
        output_count = len(self._is_differentiable)
        with torch.no_grad():
            copy_tensors(self._updated_buffers if is_inner else [], results[output_count:])
        # Cloned because the caller may keep an output, and a CUDA graph overwrites its own.
        outputs = [
            tensor.clone().requires_grad_(is_differentiable)
            for tensor, is_differentiable in zip(results, self._is_differentiable, strict=False)
        ]
        boundary = [tensor for tensor in outputs if tensor.requires_grad]
        if self._graph_runners is not None:  # the other passes clear the list, which a replay returns again
            saved = list(saved)
        return ForwardPass(
            _replace_tensors(self._output_template, [tensor.clone() for tensor in outputs]),  # a loss may mutate them
            boundary,
            partial(self._run_backward, list(saved) if is_inner else saved, boundary, is_inner),
            partial(self._run_jvp, saved),
        )

    def _run_backward(
        self, saved: list[Tensor], boundary: list[Tensor], is_inner: bool, cotangents: Gradients
    ) -> Gradients:
        tensors = [_fill_zeros(*pair).contiguous() for pair in zip(cotangents, boundary, strict=True)]
        results = self._run_pass("backward", is_inner, partial(self._passes.backward, saved), tensors)
        gradients = dict(zip(self._trained_indices, results, strict=True))
        pairs = zip(self._reached_indices, cotangents, strict=True)
        used_indices = {index for indices, cotangent in pairs if cotangent is not None for index in indices}
        return [gradients[index] if index in used_indices else None for index in range(self._parameter_count)]

    def _run_jvp(self, saved: list[Tensor], directions: Gradients) -> list[Tensor]:
        """Return the outputs' tangents. Mutates `directions`: its entries are converted to the traced layout."""
        tensors = []
        for index, parameter in zip(self._trained_indices, self._trained, strict=True):
            tensors.append(self._convert_layout(_fill_zeros(directions[index], parameter)))
            if directions[index] is not None:
                directions[index] = tensors[-1]  # releases a direction that had another layout
        return self._run_pass("jvp", True, partial(self._passes.jvp, saved), tensors)

    def _run_pass[T](
        self, name: str, is_inner: bool, function: Callable[[list[Tensor]], T], tensors: list[Tensor]
    ) -> T:
        with torch.no_grad(), torch.autocast(self._device_type, enabled=False):  # the trace contains the casts
            if self._graph_runners is None:
                return function(tensors)
            # A pass is never captured before its forward pass is, so the tensors that it reads are static.
            if (name, is_inner) not in self._graph_runners:
                self._graph_runners[name, is_inner] = GraphRunner(self._compiler)
            return self._graph_runners[name, is_inner].run_step(lambda x, _: function(x), tensors, StepFlags())

    def _gather_inputs(self, tensors: list[Tensor], copy_parameters: bool) -> list[Tensor]:
        """On a CPU, the passes convert each trained parameter's layout, so that no converted copy is saved."""
        parameters = self._trained if self._is_cpu else map(self._convert_layout, self._trained)
        trained = [parameter.detach().clone() if copy_parameters else parameter.detach() for parameter in parameters]
        return [*trained, *map(self._convert_layout, [*self._frozen, *tensors]), *self._buffers]

    def _convert_layout(self, tensor: Tensor) -> Tensor:
        layout = torch.channels_last if self._channels_last and tensor.ndim == 4 else torch.contiguous_format
        return tensor.contiguous(memory_format=layout).detach()

    def _run_joint_pass(
        self, inputs: list[Tensor], cotangents: list[Tensor], directions: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        names = {tensor: name for name, tensor in (*self._module.named_parameters(), *self._module.named_buffers())}
        remaining = iter(inputs)
        trained = {
            names[parameter]: self._convert_layout(next(remaining)).requires_grad_() for parameter in self._trained
        }
        frozen = {names[parameter]: next(remaining) for parameter in self._frozen}
        argument = pytree.tree_map_only(Tensor, lambda _: next(remaining).clone(), self._input_template)
        buffers = {names[buffer]: next(remaining).clone() for buffer in self._buffers}
        with forward_ad.dual_level(), use_differentiable_kernels(self._module), EfficientDerivativesMode() as mode:
            pairs = zip(trained.items(), directions, strict=True)
            duals = {name: forward_ad.make_dual(parameter, direction) for (name, parameter), direction in pairs}
            state = duals | frozen | buffers
            with TokenPruningMode(self._device_type) if self._is_cpu else nullcontext():
                results = list_tensors(torch.func.functional_call(self._module, state, (argument,)))
            outputs = [forward_ad.unpack_dual(result.contiguous()) for result in results]
        boundary = [pair for pair, keep in zip(outputs, self._is_differentiable, strict=True) if keep]
        with torch.autocast(self._device_type, enabled=False):
            gradients = torch.autograd.grad([pair.primal for pair in boundary], list(trained.values()), cotangents)
        updated = {
            name: tensor
            for name, tensor in mode.get_updated_stats({name: state[name] for name in buffers}).items()
            if tensor is not buffers[name] or get_mutation_count(tensor)
        }
        self._updated_buffers = [buffer for buffer in self._buffers if names[buffer] in updated]
        primals = [pair.primal for pair in outputs]
        return [*primals, *updated.values()], list(gradients), [pair.tangent for pair in boundary]


def _replace_tensors(nest: Any, tensors: list[Tensor]) -> Any:
    remaining = iter(tensors)
    return pytree.tree_map_only(Tensor, lambda _: next(remaining), nest)


def _fill_zeros(tensor: Tensor | None, like: Tensor) -> Tensor:
    return torch.zeros_like(like) if tensor is None else tensor


def _find_leaves(output: Tensor) -> list[Tensor]:
    """Return the leaf tensors of the autograd graph of `output`."""
    visited, pending = set(), [torch.autograd.graph.get_gradient_edge(output).node]
    while pending:
        if (node := pending.pop()) not in visited:
            visited.add(node)
            pending += [parent for parent, _ in node.next_functions if parent is not None]
    return [node.variable for node in visited if hasattr(node, "variable")]
