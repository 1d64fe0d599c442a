"""Non-finite steps, warnings and metric logs."""

import math

import pytest

from ds3l_fast import Ds3lError, train
from ds3l_fast.core.tensor_io import load_tensors
from ds3l_fast.solvers.iterative import monitoring, trainer
from tests.support.images import SMALL_RUN, SMALL_TENSOR_RUN
from tests.support.interruption import interrupt_training


def inject_nan_schedule(patch, step_numbers, compute_schedule=trainer.compute_schedule):
    """Give the steps in `step_numbers`, counted from 1, a learning rate of NaN."""
    patch.setattr(
        trainer,
        "compute_schedule",
        lambda settings, step: [math.nan] * 4 if step + 1 in step_numbers else compute_schedule(settings, step),
    )


def test_divergence_stops_run_and_is_never_saved(tmp_path):
    options = SMALL_TENSOR_RUN | {"steps": 200, "model": "cnn", "checkpoint_every": 4, "optimizer": "sgd", "lr": 1e12}
    with pytest.raises(Ds3lError, match="not finite.*learning rate"):
        train("digits", out=tmp_path, **options)
    tensors, _ = load_tensors(tmp_path / "checkpoints/main.safetensors")
    assert all(tensor.isfinite().all() for tensor in tensors.values())


def test_consecutive_dropped_steps_are_counted_across_logging_and_resume(tmp_path, monkeypatch):
    inject_nan_schedule(monkeypatch, range(41, 61))
    interrupt_training("digits", tmp_path, at_step=55, **SMALL_TENSOR_RUN | {"steps": 1000, "compile": "off"})
    with pytest.raises(Ds3lError, match="not finite for 20 consecutive steps"):
        train(out=tmp_path, resume=True, quiet=True)


def test_dropped_steps_below_limit_give_warning(tmp_path, monkeypatch):
    inject_nan_schedule(monkeypatch, range(2, 21))
    run = train("digits", out=tmp_path, **SMALL_TENSOR_RUN | {"steps": 24})
    assert run.result["warnings"][-1].startswith("19 of 24 steps were dropped")


def test_flat_weights_and_zero_loss_give_warnings(tmp_path):
    run = train(
        "digits", out=tmp_path, threshold=1.0, gate_slope=0.0, graph_targets=0.0, **SMALL_TENSOR_RUN | {"steps": 40}
    )
    flat_weights, zero_loss = run.result["warnings"]
    assert flat_weights.startswith("The weights are flat")
    assert zero_loss.startswith("The unsupervised loss stays at zero")


def test_warnings_come_from_main_fit_after_resume(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(monitoring, "find_current_warnings", lambda history, _: [repr(history[0])])
    interrupt_training(photos, tmp_path / "run", at_step=6, **SMALL_RUN | {"steps": 4})
    run = train(out=tmp_path / "run", resume=True, quiet=True)
    assert run.result["warnings"] == [repr(run.read_metrics()[0])]
