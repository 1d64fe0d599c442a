"""Training with two local ranks. torchrun executes this file with the name of a function to run on each rank."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch

from ds3l_fast import Run, sweep, train
from ds3l_fast.core.distributed import DistributedContext
from ds3l_fast.core.tensor_io import load_tensors
from ds3l_fast.meta.torch_internals.tracing import Compiler
from ds3l_fast.solvers.iterative.parity import compare_trajectories
from ds3l_fast.solvers.iterative.trainer import Trainer
from tests.support.processes import run_torchrun
from tests.support.trainers import CPU, make_small_network, make_small_trainer

pytestmark = pytest.mark.slow

OPTIONS = {"model": "cnn", "steps": 30, "precision": "float64", "checkpoint_every": 5, "quiet": True, "device": "cpu"}


def compare_steps_and_run_sweep(output_directory):
    with DistributedContext.join_process_group(CPU) as distributed:
        for engine, base in ("fused", "temporal-ensembling"), ("fused", "vat"), ("reference", "fixmatch"):
            options = {"engine": engine, "base": base, "rotation": 1.0, "gate_slope": 1.0}
            module = make_small_network(dropout=True, num_outputs=8)
            sharded = make_small_trainer(module, distributed=distributed, **options)
            single_process = make_small_trainer(module, **options)
            for _ in range(10):
                errors = compare_trajectories(sharded, single_process, 1).errors
                assert all(error <= 1e-8 for error in errors.values()), errors
    sweep("digits", [0.0], ["supervised"], [0, 1], out=output_directory, steps=4, device="cpu")


def kill_second_rank(output_directory):
    def train_step(self, original=Trainer.train_step):
        if self.step == 17 and self.distributed.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(self)

    Trainer.train_step = train_step
    train("digits", out=output_directory, **OPTIONS)


def raise_on_second_rank(output_directory):
    """Only rank 1 fails to compile, and later it raises. Under NCCL, `destroy_process_group` would then block."""

    def compile_and_run(self, module, arguments):
        if self.enabled and os.environ["RANK"] == "1":
            raise RuntimeError("injected compiler error")
        return module, module(*arguments)

    def train_step(self, original=Trainer.train_step):
        if self.step == 7 and self.distributed.rank == 1:
            raise RuntimeError("injected step error")
        return original(self)

    torch.distributed.destroy_process_group = lambda: print("destroyed the process group", file=sys.stderr)
    Compiler.compile_and_run, Trainer.train_step = compile_and_run, train_step
    train("digits", out=output_directory, compile="on", **OPTIONS)


def test_ranks_share_fallback_and_failed_rank_exits_without_blocking(tmp_path):
    stderr = run_torchrun(__file__, "raise_on_second_rank", tmp_path).stderr
    assert "injected step error" in stderr and "destroyed the process group" not in stderr, stderr
    assert Run(tmp_path).dropped == {"compile": "injected compiler error"}


def test_two_ranks_match_single_process_and_share_sweep(tmp_path):
    process = run_torchrun(__file__, "compare_steps_and_run_sweep", tmp_path)
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("] supervised-ratio0-seed") == 2 and (tmp_path / "methods.png").exists()


def test_run_with_killed_rank_resumes_to_single_process_result(tmp_path):
    assert run_torchrun(__file__, "kill_second_rank", tmp_path / "two").returncode != 0
    process = run_torchrun("-m", "ds3l_fast", "train", "digits", "--out", tmp_path / "two", "--resume")
    assert process.stdout.count("Test accuracy") == 1, process.stderr
    assert Run(tmp_path / "two").result["resumed_from_step"] == 15
    train("digits", out=tmp_path / "one", **OPTIONS)
    actual, expected = (load_tensors(tmp_path / name / "model.safetensors")[0] for name in ("two", "one"))
    for key in (key for key in expected if key.startswith("net.")):
        torch.testing.assert_close(actual[key], expected[key], rtol=1e-8, atol=1e-10)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
