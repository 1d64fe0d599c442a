"""Chooses between a traced and an eager pass for each call, and checks every trace against double backward."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ds3l_fast.core.fallbacks import OPTIMIZATIONS, FallbackLog
from ds3l_fast.core.torch_compat import list_tensors, pytree
from ds3l_fast.meta import cuda_graph
from ds3l_fast.meta.custom_loop.forward_pass import (
    ForwardPass,
    InnerLoss,
    copy_saved_parameters,
    restore_buffers,
    restore_tensors,
    run_eager_forward,
)
from ds3l_fast.meta.custom_loop.trace_guards import (
    check_traceable,
    compute_input_signature,
    compute_module_signature,
    snapshot_python_state,
)
from ds3l_fast.meta.custom_loop.traced_module import TracedModule
from ds3l_fast.meta.parity import Quantities, compare_means, get_trial_count
from ds3l_fast.meta.torch_internals.tracing import Compiler
from ds3l_fast.standalone.errors import summarize_error

# The first inner and outer signatures are traced at once. Tracing takes seconds, so any other signature, such as a
# last batch's, runs eagerly until it has occurred this often.
MIN_OCCURRENCES_TO_TRACE = 50
MAX_TRACE_COUNT = 8
PROBE_LOSS_COUNT = 64
FORWARD_MODE_TITLE = "forward mode (using double backward)"


class PassSelector:
    """Runs `module`, and records in `dropped` the reason for each optimization that it had to disable."""

    def __init__(self, module: nn.Module, use_compiler: bool, use_cuda_graphs: bool) -> None:
        self._module, self._use_compiler, self._use_cuda_graphs = module, use_compiler, use_cuda_graphs
        self._traces: dict[Hashable, TracedModule] = {}
        self._occurrences: Counter[int] = Counter()  # by the hash of a signature
        self._call_count = 0
        self._fallbacks = FallbackLog(strict=False)
        self.dropped = self._fallbacks.dropped

    def run_inner_forward(self, inputs: Any, parameters: list[Tensor]) -> ForwardPass:
        """Start a step. The pass stays valid after `parameters` change."""
        if trace := self._select_trace(inputs, parameters):
            return trace.run_forward(inputs, is_inner=True)
        with copy_saved_parameters([*parameters, *self._module.buffers()]):
            return run_eager_forward(self._module, inputs)

    @contextmanager
    def run_outer_forward(self, inputs: Any, parameters: list[Tensor]) -> Iterator[ForwardPass]:
        """Yield the step's second pass, which is valid inside the block and leaves the buffers unchanged."""
        trace = self._select_trace(inputs, parameters)
        with restore_buffers(self._module):  # also for a trace, because the outer loss may call the module
            yield trace.run_forward(inputs, is_inner=False) if trace else ForwardPass(self._module(inputs))

    def _select_trace(self, inputs: Any, parameters: list[Tensor]) -> TracedModule | None:
        self._call_count += 1
        if "forward_mode" in self.dropped:
            return None
        # Computed for each pass, because the caller's functions may change the module between the two.
        signature = compute_module_signature(self._module, parameters), compute_input_signature(inputs)
        if signature not in self._traces and self._should_trace(signature):
            self._add_trace(signature, inputs, parameters)
        return self._traces.get(signature)

    def _should_trace(self, signature: Hashable) -> bool:
        self._occurrences[hash(signature)] += 1
        is_frequent = self._occurrences[hash(signature)] >= MIN_OCCURRENCES_TO_TRACE
        return len(self._traces) < MAX_TRACE_COUNT and (self._call_count <= 2 or is_frequent)

    def _add_trace(self, signature: Hashable, inputs: Any, parameters: list[Tensor]) -> None:
        module, device = self._module, parameters[0].device
        with (
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            restore_buffers(module),
            restore_tensors(list_tensors(inputs)),
        ):
            python_state = snapshot_python_state(module)
            outputs = run_eager_forward(module, inputs).outputs
            if reason := check_traceable(module, inputs, outputs, python_state):
                self._fallbacks.record_fallback("forward_mode", FORWARD_MODE_TITLE, reason)
            elif trace := self._build_validated_trace(inputs, outputs, parameters):
                self._traces[signature] = trace

    def _build_validated_trace(self, inputs: Any, outputs: Any, parameters: list[Tensor]) -> TracedModule | None:
        """Return the fastest trace that passes the parity check, or None."""
        module = self._module
        layouts = [True, False] if any(isinstance(layer, nn.Conv2d) for layer in module.modules()) else [False]
        compile_error = ""
        for use_compiler in dict.fromkeys([self._use_compiler and "compile" not in self.dropped, False]):
            for channels_last in layouts:  # a module that calls view() on a feature map fails in channels-last
                try:
                    trace = TracedModule(module, parameters, inputs, outputs, channels_last, Compiler(use_compiler))
                    _check_parity(trace, module, inputs, parameters)
                except torch.OutOfMemoryError:
                    raise
                except Exception as exception:  # modules, tracers and compilers each raise their own types
                    error = summarize_error(getattr(exception, "inner_exception", exception))
                    continue
                if compile_error:
                    self._fallbacks.record_fallback("compile", OPTIMIZATIONS["compile"].title, compile_error)
                self._enable_cuda_graphs(trace, inputs, parameters)
                return trace
            compile_error = error
        self._fallbacks.record_fallback("forward_mode", FORWARD_MODE_TITLE, error)
        return None

    def _enable_cuda_graphs(self, trace: TracedModule, inputs: Any, parameters: list[Tensor]) -> None:
        if self._use_cuda_graphs and cuda_graph.supports_graphs(parameters[0].device):
            trace.use_cuda_graphs("cuda_graph" not in self.dropped)
            try:
                _check_parity(trace, self._module, inputs, parameters, cuda_graph.WARMUP_STEPS + 1)
            except RuntimeError as error:
                trace.use_cuda_graphs(False)
                self._fallbacks.record_fallback("cuda_graph", OPTIMIZATIONS["cuda_graph"].title, summarize_error(error))


def _check_parity(
    trace: TracedModule, module: nn.Module, inputs: Any, parameters: list[Tensor], warmup_count: int = 0
) -> None:
    """Raise RuntimeError unless the outputs and derivatives of `trace` match those of the eager module."""
    device = parameters[0].device
    is_autocast = torch.is_autocast_enabled(device.type)
    epsilon = torch.finfo(torch.get_autocast_dtype(device.type) if is_autocast else parameters[0].dtype).eps
    probe = _DerivativeProbe(parameters)
    run_traced = partial(trace.run_forward, is_inner=True)
    run_eager = partial(run_eager_forward, module)

    def measure_perturbed(*functions: Callable[[Any], ForwardPass]) -> Iterator[Quantities]:
        with restore_tensors(parameters):
            for parameter in parameters:
                parameter.detach().mul_(1 + 2 * epsilon * (torch.rand_like(parameter) - 0.5))
            torch.clear_autocast_cache()
            for function in functions:
                with restore_buffers(module):
                    quantities = probe.measure_pass(function(pytree.tree_map_only(Tensor, Tensor.clone, inputs)))
                yield quantities
        torch.clear_autocast_cache()

    def run_trial() -> Iterator[Quantities]:
        yield from list(measure_perturbed(run_traced, run_eager))
        yield from list(measure_perturbed(run_eager))

    for _ in range(warmup_count):  # captures on other inputs than the compared ones, to expose stale inputs
        with restore_buffers(module):
            probe.measure_pass(run_traced(pytree.tree_map_only(Tensor, torch.ones_like, inputs)))
    for result in compare_means(run_trial, get_trial_count(device)):
        if not result.passed:
            raise RuntimeError(str(result))


class _DerivativeProbe:
    """Measures a pass with fixed random losses and directions, so that the caller's losses are not called."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self._parameters = parameters
        self._directions = [torch.randn_like(parameter) for parameter in parameters]
        self._coefficients: Tensor | None = None

    def measure_pass(self, forward: ForwardPass) -> Quantities:
        outputs = torch.cat([tensor.flatten() for tensor in list_tensors(forward.outputs) if tensor.requires_grad])
        if self._coefficients is None:
            self._coefficients = torch.randn_like(outputs)
        losses = torch.stack([part.sum() for part in (outputs * self._coefficients).tensor_split(PROBE_LOSS_COUNT)])
        loss = InnerLoss(forward, losses, torch.ones_like(losses), self._parameters)
        gradients = [gradient.flatten() for gradient in loss.compute_parameter_gradients() if gradient is not None]
        meta_gradient = loss.compute_weight_gradient(list(self._directions))
        return {"output": outputs.detach(), "gradient": torch.cat(gradients), "meta-gradient": meta_gradient}
