"""GPU check jobs that time whole commands, from an empty cache. A run that disables an optimization fails."""

import os
import shlex
import struct
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image

import ds3l_fast
from ds3l_fast.bench.gpu.scheduler import report_result, request_exclusive_use
from ds3l_fast.bench.workload import make_synthetic_split
from ds3l_fast.data.builtin import CIFAR_RECORDS
from ds3l_fast.standalone.errors import Ds3lError

SHORT_SWEEP = "sweep mnist --ratios 0,0.6 --seeds 0 --steps 20 --methods supervised,pi --jobs 2"
SMOKE_COMMANDS = (
    "train digits --steps 40 --device {device}",
    "train photos --out runs/photos --init random --frozen --device {device}",
    "predict runs/photos photos/unlabeled --out labels.csv --device {device}",
    "suggest runs/photos --count 5 --out next.csv",
    "sort runs/photos --out sorted",
    SHORT_SWEEP + " --out runs/sweep --device {device}",
    "eval-ood runs/sweep",
)


def time_command(command_line: str, directory: Path, data_directory: Path | None) -> None:
    """Report the wall time of `ds3l command_line`, and its runs' phases. Accuracy is reported on real data only."""
    if data_directory is None:
        write_synthetic_data(directory)
    with request_exclusive_use():
        seconds, stdout = run_command(command_line, directory, data_directory or directory)
    results = [run.result for run in _open_runs(directory)]
    phase_seconds: dict[str, float] = defaultdict(float)
    for name, duration in (item for result in results for item in result["phase_seconds"].items()):
        phase_seconds[name] += duration
    if len(results) == 1:  # what `train` cannot time itself
        phase_seconds["import"] = seconds - results[0]["seconds"]
        phase_seconds["other"] = seconds - sum(phase_seconds.values())
    report_result(command=command_line, seconds=seconds, run_count=len(results), phase_seconds=phase_seconds)
    if data_directory and len(results) == 1:
        report_result(test_accuracy=results[0]["test_accuracy"], auc=results[0]["auc"])
    elif data_directory:
        report_result(table=stdout)


def run_smoke_commands(device: str, directory: Path) -> None:
    """Run the README's other commands briefly, on synthetic data concurrently with other jobs."""
    write_synthetic_data(directory)
    for command_line in SMOKE_COMMANDS:
        run_command(command_line.format(device=device), directory, directory)
    report_result(run_count=len(_open_runs(directory)))


def run_command(command_line: str, directory: Path, data_directory: Path) -> tuple[float, str]:
    """Return the seconds and the standard output of `ds3l command_line`."""
    paths = [str(Path(ds3l_fast.__file__).parent.parent), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "DS3L_DEBUG": "1"}
    environment["DS3L_DATA"] = str(data_directory)
    for name in "DS3L_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR":
        environment[name] = str(directory / name.lower())
    start_time, command = time.monotonic(), [sys.executable, "-m", "ds3l_fast", *shlex.split(command_line)]
    process = subprocess.run(command, cwd=directory, env=environment, stdout=subprocess.PIPE, text=True)
    if process.returncode:
        raise Ds3lError(f"`ds3l {command_line}` failed with exit status {process.returncode}.")
    return time.monotonic() - start_time, process.stdout


def _open_runs(directory: Path) -> list[ds3l_fast.Run]:
    runs = [ds3l_fast.Run(config.parent) for config in directory.glob("runs/**/config.json")]
    for run in runs:
        if run.dropped:
            raise Ds3lError(f"{run.path.name} disabled an optimization: {run.dropped}")
    return runs


def write_synthetic_data(directory: Path) -> None:
    """Write random images in the official MNIST and CIFAR-10 formats, and as a directory of photos."""
    images = make_synthetic_split((3, 32, 32), 10, CIFAR_RECORDS).pool.read_batch().numpy()
    labels = np.arange(CIFAR_RECORDS, dtype=np.uint8) % 10
    for name in "cifar-10-batches-bin", "MNIST/raw":
        (directory / name).mkdir(parents=True)
    records = np.column_stack([labels, images.reshape(len(labels), -1)])
    for name in "test_batch", *(f"data_batch_{number}" for number in range(1, 6)):
        records.tofile(directory / f"cifar-10-batches-bin/{name}.bin")
    for subset, repeats in ("train", 6), ("t10k", 1):
        count, pixels = repeats * len(labels), images[:, 0, :28, :28].tobytes()
        image_header, label_header = struct.pack(">4I", 2051, count, 28, 28), struct.pack(">2I", 2049, count)
        (directory / f"MNIST/raw/{subset}-images-idx3-ubyte").write_bytes(image_header + repeats * pixels)
        (directory / f"MNIST/raw/{subset}-labels-idx1-ubyte").write_bytes(label_header + repeats * labels.tobytes())
    for index, image in enumerate(images[:60]):
        image_directory = directory / "photos" / (f"labeled/{index % 3}" if index < 12 else "unlabeled")
        image_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.transpose(1, 2, 0)).save(image_directory / f"{index}.png")
