"""Runs the programs in examples/ for a few steps, on synthetic data in place of the downloads."""

import runpy
from types import SimpleNamespace

import pytest
import torch
import torchvision

import ds3l_fast
from tests.support.paths import REPOSITORY_ROOT

STEP_COUNT = 3


def make_mnist(*_, **__):
    return SimpleNamespace(data=torch.randint(256, (120, 28, 28), dtype=torch.uint8), targets=torch.arange(120) % 10)


def make_cifar10(_, train, **__):
    count = 1100 if train else 20
    images = torch.randint(256, (count, 32, 32, 3), dtype=torch.uint8).numpy()
    return SimpleNamespace(data=images, targets=[index % 10 for index in range(count)])


@pytest.mark.parametrize("name", ["ds3l_plain_loop.py", "reweight_noisy_labels.py"])
def test_example_program_learns_weights_in_under_80_lines(name, monkeypatch, capsys):
    path, results, call = REPOSITORY_ROOT / "examples" / name, [], ds3l_fast.MetaStep.__call__
    monkeypatch.setattr(torchvision.datasets, "MNIST", make_mnist)
    monkeypatch.setattr(torchvision.datasets, "CIFAR10", make_cifar10)
    monkeypatch.setattr(ds3l_fast.MetaStep, "__call__", lambda *args: results.append(call(*args)))
    monkeypatch.setattr("sys.argv", [name, "data", str(STEP_COUNT)])
    runpy.run_path(str(path), run_name="__main__")
    output = capsys.readouterr()
    assert "Test accuracy" in output.out and "Continuing without" not in output.err
    assert len(results) == STEP_COUNT and results[-1].weight_gradient.abs().sum() > 0
    assert len(path.read_text().splitlines()) < 80
