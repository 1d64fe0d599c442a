import pytest
import torch
from torch import nn

from ds3l_fast import Ds3lError
from ds3l_fast.bench import reweighting, reweighting_loops

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def register_small_model(monkeypatch):
    layers = nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 10)
    monkeypatch.setitem(reweighting.MODEL_BUILDERS, "small", lambda: nn.Sequential(*layers))


def test_every_loop_computes_the_same_meta_gradient():
    rows = reweighting.compare_loops("small", CPU, (4, 4), 0, includes_compiled=False)
    assert [row["loop"] for row in rows] == ["double-backward", "higher", "torchopt", "meta-step"]
    assert max(row["meta_grad_error"] for row in rows) < 1e-8
    assert "1.00x" in reweighting.build_table(rows).render()


def test_loop_with_a_wrong_meta_gradient_fails_the_benchmark(monkeypatch):
    compute_loss = reweighting_loops.HigherLoop.compute_outer_loss
    monkeypatch.setattr(reweighting_loops.HigherLoop, "compute_outer_loss", lambda *args: 2 * compute_loss(*args))
    with pytest.raises(Ds3lError, match="meta-gradient of higher differs"):
        reweighting.compare_loops("small", CPU, (4, 4), 0, includes_compiled=False)
