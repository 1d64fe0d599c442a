"""Device selection, and the torch flags that training sets and restores."""

import json
import sys

import pytest
import torch

from ds3l_fast import InputError
from ds3l_fast.core import device
from ds3l_fast.core.device import describe_environment, find_missing_build_tool, resolve_device
from tests.support.processes import run_python

CUDA = torch.device("cuda", 0)
FLAGS_SCRIPT = """
import json, sys, torch, ds3l_fast
from ds3l_fast.core import device
from ds3l_fast.solvers.iterative.trainer import Trainer

cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul

def get_flags():
    flags = [cudnn.enabled, cudnn.deterministic, cudnn.benchmark, cudnn.conv.fp32_precision, matmul.fp32_precision]
    return flags + [cudnn.rnn.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision]

def record_flags(self, train_step=Trainer.train_step):
    training_flags[:] = get_flags()[:5] + [cudnn.allow_tf32]
    return train_step(self)

Trainer.train_step = record_flags
device.ctypes = None  # a library call must not call mallopt
for index, (setup_code, precision) in enumerate(json.loads(sys.argv[1])):
    exec(setup_code)
    initial_flags, training_flags = get_flags(), []
    ds3l_fast.train("digits", steps=1, precision=precision, out=f"run-{index}", quiet=True, device="cpu")
    assert get_flags() == initial_flags, (setup_code, initial_flags, get_flags())
    print(json.dumps(training_flags))
"""


@pytest.fixture
def gpu_errors(monkeypatch):
    """The launch error of each simulated GPU, or "" if it works. The first GPU is unusable."""
    errors = ["no kernel image is available"]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(errors))
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(device, "_probe_gpu", errors.__getitem__)
    return errors


def test_auto_falls_back_to_cpu_if_no_gpu_works(gpu_errors, capsys):
    assert resolve_device("auto").type == "cpu"
    assert "no kernel image" in capsys.readouterr().err


def test_cuda_is_rejected_if_no_gpu_works(gpu_errors):
    with pytest.raises(InputError, match="no kernel image.*--device cpu"):
        resolve_device("cuda")


def test_auto_skips_unusable_gpu(gpu_errors):
    gpu_errors.append("")
    assert resolve_device("auto") == torch.device("cuda", 1)


def test_rank_does_not_fall_back_from_its_gpu(gpu_errors, monkeypatch):
    gpu_errors.append("")
    monkeypatch.setenv("LOCAL_RANK", "0")
    with pytest.raises(InputError, match="GPU 0"):
        resolve_device("auto")


def test_mps_is_rejected_if_unavailable(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(InputError, match="no Apple GPU"):
        resolve_device("mps")


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is a dependency only on Linux")
def test_triton_requires_c_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert find_missing_build_tool(CUDA) is None
    monkeypatch.setenv("CC", "no-such-compiler")
    assert find_missing_build_tool(CUDA) == "C compiler"


def test_training_respects_and_restores_caller_flags(tmp_path):
    cases = [
        ("", "mixed"),
        ("torch.set_float32_matmul_precision('medium')", "float32"),
        ("cudnn.deterministic, cudnn.enabled, cudnn.conv.fp32_precision = True, False, 'ieee'", "mixed"),
    ]
    result = run_python("-c", FLAGS_SCRIPT, json.dumps(cases), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert [json.loads(line) for line in result.stdout.splitlines()] == [
        [True, False, True, "ieee", "ieee", False],
        [True, False, True, "ieee", "ieee", False],
        [False, True, False, "ieee", "ieee", False],
    ]


def test_alternative_triton_distribution_is_recorded(tmp_path, monkeypatch):
    (metadata_directory := tmp_path / "triton_windows-3.6.0.dist-info").mkdir()
    (metadata_directory / "METADATA").write_text("Name: triton-windows\nVersion: 3.6.0\n")
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    versions = describe_environment(torch.device("cpu"))["versions"]
    assert versions["triton-windows"] == "3.6.0" and "triton" not in versions
