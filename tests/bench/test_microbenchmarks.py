"""`pytest tests/bench --benchmark-enable` times these. Otherwise each runs once, uncompiled."""

import pytest
import torch

from ds3l_fast.bench import workload
from ds3l_fast.bench.measurement import synchronize_device
from ds3l_fast.core.device import resolve_device
from ds3l_fast.kernels import ops
from ds3l_fast.kernels.reference import LOSS_KINDS

DEVICE = resolve_device("auto")


def call_synchronously(function, *arguments):
    result = function(*arguments)
    synchronize_device(DEVICE)
    return result


@pytest.mark.parametrize("num_classes", [6, 1000])
@pytest.mark.parametrize("kind", LOSS_KINDS)
def test_weighted_loss(benchmark, kind, num_classes):
    logits, target = torch.randn(2, 50, num_classes, device=DEVICE)
    arguments = logits, target.softmax(1), torch.ones(50, device=DEVICE), kind, target.new_zeros(()), 0.0
    assert (benchmark(call_synchronously, ops.weighted_loss, *arguments)[0] > 0).all()


@pytest.mark.parametrize("num_classes", [6, 1000])
def test_weight_backward(benchmark, num_classes):
    ones = torch.ones(50, num_classes, device=DEVICE)
    assert (benchmark(call_synchronously, ops.weight_backward, ones, ones, ones[0, 0]) == num_classes).all()


@pytest.mark.parametrize("weights", ["learned", "uniform"])
@pytest.mark.parametrize("engine", ["fused", "reference"])
def test_train_step(benchmark, engine, weights):
    compile_mode = "on" if benchmark.enabled else "off"
    settings = workload.make_paper_settings("cnn", "pi", engine=engine, weights=weights, compile=compile_mode)
    trainer = workload.make_trainer(settings, workload.make_synthetic_split((1, 28, 28), 6), DEVICE)
    trainer.train_step()
    assert (benchmark(call_synchronously, trainer.train_step).meta_grad is not None) == (weights == "learned")
