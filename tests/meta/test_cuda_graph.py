"""CUDA graph capture and stream scheduling, on a fake that replays in an adversarial order."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ds3l_fast.meta.cuda_graph import WARMUP_STEPS
from ds3l_fast.meta.torch_internals import streams
from ds3l_fast.meta.torch_internals.tracing import Compiler
from tests.support.fake_cuda import FakeGraph, FakeStream, install_fake_cuda_graphs
from tests.support.trainers import make_small_network, make_small_trainer

OPTIONS = {"base": "temporal-ensembling", "meta_every": 2, "lr_schedule": "trapezoid", "ramp": 0.1, "rotation": 1.0}


def run_steps(trainer, step_count=7):
    trainer.reset(trainer.labeled, uses_pool=True)
    for _ in range(step_count):
        trainer.train_step()
    return trainer.state_dict()


def build_trainer(**options):
    return make_small_trainer(
        make_small_network(batch_norm=True, dropout=True, num_outputs=8), cuda_streams=16, **OPTIONS | options
    )


@pytest.fixture(scope="module")
def expected_tensors():
    return run_steps(build_trainer())


def test_replayed_steps_equal_eager_steps(monkeypatch, expected_tensors):
    install_fake_cuda_graphs(monkeypatch)
    trainer = build_trainer()
    for _ in range(2):  # the second run has its own state
        torch.testing.assert_close(run_steps(trainer), expected_tensors, rtol=0, atol=0)
    assert trainer.graph_runner.replay_count == 14 - 2 * WARMUP_STEPS
    for captured in trainer.graph_runner.captures.values():
        assert captured.graph.compute_depth() < len(captured.graph.calls) / 2


def test_streamed_images_give_same_steps(monkeypatch, expected_tensors):
    install_fake_cuda_graphs(monkeypatch)
    trainer = build_trainer()
    trainer.reset(trainer.labeled, uses_pool=True)
    trainer._sampler.is_resident = False
    for _ in range(7):
        trainer.train_step()
    torch.testing.assert_close(trainer.state_dict(), expected_tensors, rtol=0, atol=0)


def test_compiled_subgraphs_are_scheduled_as_units(monkeypatch):
    monkeypatch.setattr(Compiler, "compile_and_run", lambda _, module, arguments: (module, module(*arguments)))
    expected = run_steps(build_trainer(compile="on"))
    install_fake_cuda_graphs(monkeypatch)
    torch.testing.assert_close(run_steps(build_trainer(compile="on")), expected, rtol=0, atol=0)


def test_fake_graph_exposes_missing_event_waits(monkeypatch, expected_tensors):
    install_fake_cuda_graphs(monkeypatch)
    monkeypatch.setattr(FakeStream, "wait_event", lambda *_: None)
    with pytest.raises((AssertionError, IndexError)):
        torch.testing.assert_close(run_steps(build_trainer()), expected_tensors, rtol=0, atol=0)


def test_write_waits_for_earlier_reads(monkeypatch):
    install_fake_cuda_graphs(monkeypatch)
    source = torch.ones(2)
    with FakeGraph() as graph, streams.StreamScheduler([FakeStream() for _ in range(4)]):
        doubled = 2 * source
        source[:1].add_(1)
    graph.replay()
    assert doubled.tolist() == [2, 2] and source.tolist() == [2, 1]


class OperatorLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.operators.append(func)
        return func(*args, **kwargs or {})


def test_step_is_one_copy_and_one_replay(monkeypatch):
    install_fake_cuda_graphs(monkeypatch)
    trainer = build_trainer()
    run_steps(trainer)
    for captured in trainer.graph_runner.captures.values():
        captured.graph.calls.clear()
    replay_count = trainer.graph_runner.replay_count
    with OperatorLog() as operator_log:
        for _ in range(20):
            trainer.train_step()
    assert operator_log.operators == [torch.ops.aten._foreach_copy_.default] * 20
    assert all(len(captured.inputs) == 1 for captured in trainer.graph_runner.captures.values())
    assert trainer.graph_runner.replay_count == replay_count + 20


def test_captures_are_freed_while_other_step_flags_warm_up(monkeypatch):
    install_fake_cuda_graphs(monkeypatch)
    trainer, capture_counts = make_small_trainer(make_small_network(), start=0.005), []
    for _ in range(8):
        trainer.train_step()
        capture_counts.append(len(trainer.graph_runner.captures))
    assert capture_counts == [0, 0, 1, 1, 1, 0, 0, 1]
