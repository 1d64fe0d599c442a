"""Issues independent operators on separate CUDA streams, so that a captured graph runs them concurrently.

A small network's kernels each fill a fraction of a GPU, and on one stream a step takes the sum of their latencies.
With the data dependencies as the graph's edges, it takes the length of the critical path.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, _pop_mode_temporarily


class OperatorLaunch(NamedTuple):
    """One operator or compiled subgraph, after it was issued."""

    stream_index: int
    finish_time: int  # estimated, in operators since the start of the capture
    event: torch.cuda.Event


class StreamScheduler(TorchDispatchMode):
    """Greedy list scheduling over `streams`, with dependencies tracked per storage.

    Every tensor stays referenced until the context exits. The allocator orders reuse within one stream only, so
    it could otherwise reuse a block that another stream still reads.
    """

    def __init__(self, streams: Sequence[torch.cuda.Stream]) -> None:
        super().__init__()
        self._streams = streams
        self._finish_times = [0] * len(streams)
        self._awaited_times: dict[tuple[int, int], int] = defaultdict(int)  # by waiting and awaited stream
        self._writers: dict[int, OperatorLaunch] = {}  # by storage address
        self._readers: dict[int, list[OperatorLaunch]] = defaultdict(list)  # since the last write
        self._retained: list[Any] = []

    def __enter__(self) -> Self:
        for stream in self._streams:
            stream.wait_stream(torch.cuda.current_stream())
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        for stream in self._streams:
            torch.cuda.current_stream().wait_stream(stream)
        self._retained.clear()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        parameters = func._schema.arguments
        values = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
        mutated = [values.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
        return self.launch(lambda: func(*args, **kwargs), values, mutated, cost=1)

    def launch[T](self, function: Callable[[], T], inputs: Any, mutated: Any, cost: int) -> T:
        """Call `function` on a stream, after the last write to `inputs` and every access to `mutated`."""
        reads, writes = _collect_addresses(inputs), _collect_addresses(mutated)
        dependencies = [self._writers[address] for address in reads if address in self._writers]
        dependencies += [reader for address in writes for reader in self._readers.pop(address, ())]
        index = self._select_stream(dependencies)
        stream = self._streams[index]
        for dependency in sorted(dependencies, key=lambda launch: -launch.finish_time):
            pair = index, dependency.stream_index
            if dependency.stream_index != index and dependency.finish_time > self._awaited_times[pair]:
                stream.wait_event(dependency.event)
                self._awaited_times[pair] = dependency.finish_time
        with torch.cuda.stream(stream):
            outputs = function()
        start_time = max([self._finish_times[index], *(dependency.finish_time for dependency in dependencies)])
        self._finish_times[index] = start_time + cost
        launch = OperatorLaunch(index, start_time + cost, stream.record_event())
        for address in reads:
            self._readers[address].append(launch)
        self._writers |= dict.fromkeys(writes | (_collect_addresses(outputs) - reads), launch)
        self._retained += pytree.tree_leaves((inputs, outputs))
        return outputs

    def _select_stream(self, dependencies: list[OperatorLaunch]) -> int:
        """Continue a dependency's stream if possible, or else take the stream that fits the start time best."""
        ready_time = max((dependency.finish_time for dependency in dependencies), default=0)
        times = self._finish_times
        tails = [d.stream_index for d in dependencies if d.finish_time == times[d.stream_index]]
        idle = tails or [index for index, time in enumerate(times) if time <= ready_time]
        return max(idle, key=times.__getitem__) if idle else times.index(min(times))


def launch_compiled[T](function: Callable[..., T], arguments: list[Tensor], mutates: bool, cost: int) -> T:
    """Call a compiled `function`. Its kernels bypass the dispatcher, so an active scheduler launches it as a unit."""
    scheduler = _get_current_dispatch_mode()
    if not isinstance(scheduler, StreamScheduler):
        return function(*arguments)
    with _pop_mode_temporarily():
        return scheduler.launch(lambda: function(*arguments), arguments, arguments if mutates else [], cost)


def _collect_addresses(tensors: Any) -> set[int]:
    leaves = pytree.tree_leaves(tensors)
    return {leaf.untyped_storage().data_ptr() for leaf in leaves if isinstance(leaf, Tensor) and leaf.numel()}
