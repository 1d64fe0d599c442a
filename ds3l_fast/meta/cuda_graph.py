"""Captures a whole training step as one CUDA graph, and replays it."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds3l_fast.core.torch_compat import copy_tensors, end_failed_capture, list_tensors, pytree
from ds3l_fast.meta.inputs import StepFlags
from ds3l_fast.meta.torch_internals.streams import StreamScheduler
from ds3l_fast.meta.torch_internals.tracing import Compiler

WARMUP_STEPS = 2  # real steps that compile, autotune and allocate before a step with given flags is captured
# On several streams no intermediate tensor is reused, so a step must fit in this fraction of free memory.
MAX_MEMORY_FRACTION = 0.1


class CapturedStep(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]  # static buffers
    outputs: Any


def supports_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


class GraphRunner:
    """Captures each step function once per `StepFlags` value. A function updates its state in place.

    Args:
        compiler: The fused engine's compiler, if that engine's step is captured.
        stream_count: Above 1, independent operators are captured on that many streams.
    """

    def __init__(self, compiler: Compiler | None = None, stream_count: int = 1) -> None:
        self._compiler, self._stream = compiler, torch.cuda.Stream()
        self._branch_streams = [torch.cuda.Stream() for _ in range(stream_count if stream_count > 1 else 0)]
        self._warmup_counts: Counter[StepFlags] = Counter()
        self._allocated_bytes: dict[StepFlags, int] = {}
        self.captures: dict[tuple[str, StepFlags], CapturedStep] = {}
        self.replay_count = 0

    def run_step[I, O](self, function: Callable[[I, StepFlags], O], inputs: I, flags: StepFlags) -> O:
        """Return `function(inputs, flags)`, whose tensors are valid until the next step."""
        if self._warmup_counts[flags] < WARMUP_STEPS:
            return self._warm_up(function, inputs, flags)
        key = function.__name__, flags
        if key not in self.captures:
            self.captures[key] = self._capture_step(function, inputs, flags)
        captured = self.captures[key]
        copy_tensors(captured.inputs, list_tensors(inputs))
        captured.graph.replay()
        self.replay_count += 1
        return captured.outputs

    def _warm_up[I, O](self, function: Callable[[I, StepFlags], O], inputs: I, flags: StepFlags) -> O:
        self.captures.clear()  # a capture's memory would be idle during the warm-up
        self._warmup_counts[flags] += 1
        bytes_before = _count_allocated_bytes()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            outputs = function(inputs, flags)
        torch.cuda.current_stream().wait_stream(self._stream)
        self._allocated_bytes[flags] = _count_allocated_bytes() - bytes_before
        return outputs

    def _capture_step(self, function: Callable, inputs: Any, flags: StepFlags) -> CapturedStep:
        static_inputs, graph = pytree.tree_map_only(Tensor, Tensor.clone, inputs), torch.cuda.CUDAGraph()
        if self._compiler and self._compiler.saw_cpu_tensor and list_tensors(inputs)[0].is_cuda:
            raise RuntimeError("the module keeps a tensor on the CPU, whose copy cannot be captured")
        is_parallel = self._branch_streams and self._allocated_bytes[flags] < MAX_MEMORY_FRACTION * _get_free_bytes()
        # Captured steps never overlap, and none reads another's outputs, so they share one memory pool.
        pool = next((captured.graph.pool() for captured in self.captures.values()), torch.cuda.graph_pool_handle())
        try:
            with (
                _pause_garbage_collection(),
                torch.cuda.stream(torch.cuda.current_stream()),  # torch does not restore it after a failed capture
                torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"),
                StreamScheduler(self._branch_streams) if is_parallel else nullcontext(),
            ):
                outputs = function(static_inputs, flags)
        except RuntimeError:
            end_failed_capture(pool)
            raise
        return CapturedStep(graph, list_tensors(static_inputs), outputs)


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Destroying an earlier run's graph during a capture would invalidate the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _count_allocated_bytes() -> int:
    """Return the sum of all allocations so far, including those that were freed."""
    return torch.cuda.memory_stats().get("allocated_bytes.all.allocated", 0)


def _get_free_bytes() -> int:
    return torch.cuda.mem_get_info()[0]
