"""Fakes that reproduce CUDA's dtypes, memory use, streams and graphs on a CPU."""

import contextlib
import graphlib
import weakref
from unittest.mock import MagicMock

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from ds3l_fast.bench import workload
from ds3l_fast.meta import cuda_graph
from ds3l_fast.meta.inputs import StepFlags
from ds3l_fast.solvers import presets

aten = torch.ops.aten
# Each norm's backward operator, with the index of the weight among its arguments.
NORM_BACKWARD_WEIGHT_INDICES = {aten.native_batch_norm_backward.default: 2, aten.native_layer_norm_backward.default: 5}
NORMS = aten.native_batch_norm.default, aten.native_layer_norm.default


class CudaDtypes(TorchDispatchMode):
    """Under bfloat16, CUDA keeps a norm's statistics in float32 where a CPU does not."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in NORM_BACKWARD_WEIGHT_INDICES and args[1].dtype == torch.bfloat16:
            input_grad, *parameter_grads = func(*pytree.tree_map_only(torch.Tensor, torch.Tensor.float, args))
            weight = args[NORM_BACKWARD_WEIGHT_INDICES[func]]
            return input_grad if input_grad is None else input_grad.bfloat16(), *(
                grad if grad is None else grad.to(weight) for grad in parameter_grads
            )
        result = func(*args, **kwargs or {})
        if func in NORMS and result[0].dtype == torch.bfloat16:
            return result[0], result[1].float(), result[2].float()
        return result


class PeakMemory(TorchDispatchMode):
    """Tracks the peak size of the tensors that are allocated inside the mode, also on the meta device."""

    def __init__(self):
        super().__init__()
        self.peak_bytes, self._live_bytes = 0, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        input_ids = {id(storage) for storage in _list_storages((args, kwargs))}
        for storage in _list_storages(result):
            if id(storage) not in input_ids and id(storage) not in self._live_bytes:
                self._live_bytes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._live_bytes.pop, id(storage))
        self.peak_bytes = max(self.peak_bytes, sum(self._live_bytes.values()))
        return result


def _list_storages(nest):
    return [leaf.untyped_storage() for leaf in pytree.tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


class FakeStream:
    """Tracks the recorded calls that the next call on this stream must follow."""

    current = None

    def __init__(self):
        self.predecessors = frozenset()

    def record_event(self):
        return self.predecessors

    def wait_event(self, event):
        self.predecessors |= event

    def wait_stream(self, stream):
        self.predecessors |= stream.predecessors


@contextlib.contextmanager
def use_stream(stream):
    previous, FakeStream.current = FakeStream.current, stream
    try:
        yield
    finally:
        FakeStream.current = previous


class FakeGraph(TorchDispatchMode):
    """Replays recorded operators on their original tensors, the latest first wherever the streams allow it."""

    def __init__(self):
        super().__init__()
        self.calls, self._predecessors, self._last_random = [], [], set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        if func.is_view:
            return func(*args, **kwargs or {})
        stream, index = FakeStream.current, len(self.calls)
        predecessors = {earlier for graph, earlier in stream.predecessors if graph is self}
        if torch.Tag.nondeterministic_seeded in func.tags:  # CUDA fixes each one's offset during the capture
            predecessors, self._last_random = predecessors | self._last_random, {index}
            with torch.random.fork_rng([]):
                result = func(*args, **kwargs or {})
        else:
            result = args[0] if func._schema.is_mutable else func(*args, **kwargs or {})  # a capture changes no state
        self.calls.append((func, args, kwargs or {}, result))
        self._predecessors.append(predecessors)
        stream.predecessors = frozenset({(self, index)})
        return result

    @torch.no_grad()
    def replay(self):
        sorter, ready = graphlib.TopologicalSorter(dict(enumerate(self._predecessors[: len(self.calls)]))), []
        sorter.prepare()
        while ready := sorted([*ready, *sorter.get_ready()]):
            sorter.done(index := ready.pop())
            func, args, kwargs, result = self.calls[index]
            pytree.tree_map(lambda old, new: old is None or old.copy_(new), result, func(*args, **kwargs))

    def compute_depth(self):
        depths = []
        for predecessors in self._predecessors:
            depths.append(1 + max((depths[index] for index in predecessors), default=0))
        return max(depths)

    def pool(self):
        return None


def install_fake_cuda_graphs(monkeypatch):
    monkeypatch.setattr(cuda_graph, "supports_graphs", lambda device: True)
    monkeypatch.setattr(cuda_graph, "end_failed_capture", MagicMock())
    monkeypatch.setattr(FakeStream, "current", FakeStream())
    for name, fake in {
        "CUDAGraph": FakeGraph,
        "graph": lambda graph, *_, **__: graph,
        "graph_pool_handle": MagicMock(),
        "stream": use_stream,
        "Stream": FakeStream,
        "current_stream": lambda: FakeStream.current,
        "memory_stats": dict,
        "mem_get_info": lambda: (2**30, 2**30),
    }.items():
        monkeypatch.setattr(torch.cuda, name, fake)


def make_meta_device_step(options, shape):
    """Return a trainer, and the state, inputs and flags of its meta-step on the meta device."""
    settings = presets.resolve_settings({"compile": "off"} | options)
    split = workload.make_synthetic_split(shape, 6, 8)
    trainer = workload.make_trainer(settings, split, torch.device("cpu"))
    flags = StepFlags(auxiliary=settings.rotation > 0, unlabeled=True, meta=True)
    state, inputs, network = trainer.state, trainer.sample_step_inputs(0, flags)[0], trainer.objective.network
    trainer.classifier.to("meta")
    state, inputs, network.frozen_tensors = pytree.tree_map_only(
        torch.Tensor, lambda x: x.to("meta"), (state, inputs, network.frozen_tensors)
    )
    return trainer, state, inputs, flags
