"""The entry point: start-up, error messages and closed streams."""

import os
import subprocess
import sys

import pytest
import torch

from ds3l_fast import __version__
from ds3l_fast.cli import app
from tests.support.cli import run_cli
from tests.support.processes import run_python


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("train", "SOURCE"),
        ("train nowhere", "nowhere"),
        ("train digits --ratio 2", "ratio must be between 0 and 1, got 2"),
        ("train digits --ratio nan", "ratio must be between 0 and 1, got nan"),
        ("train digits --base fix", "base must be one of"),
        ("train digits --steps 0", "steps must be at least 1, got 0"),
        ("train digits --device cuda:99", "--device cpu"),
        ("train digits --model wrn-11-2", "depth"),
        ("train digits --model resnt18", "Did you mean resnet18"),
        ("train digits --model resnet18 --init none.pth", "none.pth"),
        ("train digits --set treshold=1", "Did you mean threshold"),
        ("train digits --set lr=fast", "lr must be a number, got 'fast'"),
        ("train digits --resume", "--out"),
        ("train --resume --out runs/none", "No run"),
        ("train digits --config none.json", "Cannot read"),
        ("train . --weights oracle", "built-in"),
        ("train . --ratio 0.6", "built-in"),
        ("eval-ood", "ds3l sweep"),
        ("predict . . --out a.csv", "not a run"),
        ("export . --out a.zip", ".onnx"),
        ("sweep digits --ratios some", "--ratios"),
        ("bench --base supervised", "supervised"),
    ],
)
def test_invalid_usage_prints_error_and_writes_nothing(command_line, expected_message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run_cli(*command_line.split())
    assert result.status == 2 and not result.stdout
    assert expected_message in result.stderr.splitlines()[-1]
    assert not list(tmp_path.glob("runs/*"))


def test_out_of_memory_error_suggests_smaller_model():
    with pytest.raises(RuntimeError) as error_info:
        torch.empty(2**60, dtype=torch.uint8)
    assert "smaller --model" in app.format_error(error_info.value)


def test_version_is_printed():
    assert run_cli("--version") == (0, f"ds3l {__version__}\n", "")


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"]])
def test_help_avoids_slow_imports(arguments):
    result = run_python("-X", "importtime", "-m", "ds3l_fast", *arguments)
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and result.stdout.startswith("Usage: ds3l")
    assert "typer" in imported_modules and not imported_modules & {"torch", "numpy", "ds3l_fast.standalone.files"}


def make_train_arguments(run_directory):
    options = ["--model", "strided-4", "--steps", "4", "--device", "cpu", "--out", run_directory]
    return ["-m", "ds3l_fast", "train", "digits", *options]


def test_training_continues_after_broken_pipe(tmp_path):
    read_end, write_end = os.pipe()
    os.close(read_end)
    result = subprocess.run([sys.executable, *make_train_arguments(tmp_path)], stdout=write_end, stderr=write_end)
    os.close(write_end)
    assert result.returncode == 0 and (tmp_path / "result.json").exists()


def test_training_continues_with_closed_stderr(tmp_path):
    result = run_python(*make_train_arguments(tmp_path), preexec_fn=lambda: os.close(2))
    assert result.returncode == 0 and result.stdout.startswith("Test accuracy")
