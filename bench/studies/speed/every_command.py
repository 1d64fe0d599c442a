"""Time each command on a run of SIZE images, through the CLI and through Python, each in a new process.

The images are synthetic 64 px JPEG files, and their synthetic features are put into a temporary cache first. So only
`predict` on a new image runs the backbone. `speed.commands` times feature extraction.

Usage: python -m ds3l_fast.bench.studies.speed.every_command [SIZE...]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from PIL import Image

from ds3l_fast.api.suggest import suggest
from ds3l_fast.api.train import train
from ds3l_fast.bench.studies.open_set.features import build_extractor
from ds3l_fast.bench.studies.speed.commands import get_child_cpu_seconds
from ds3l_fast.bench.studies.speed.first_screen import time_first_screen
from ds3l_fast.core.settings import DEFAULT_BACKBONE
from ds3l_fast.inference.onnx_classifier import load_classifier_model
from ds3l_fast.models.feature_extractor import FeatureExtractor
from ds3l_fast.models.onnx_backend import FEATURE_SHAPE
from ds3l_fast.standalone.files import write_csv
from ds3l_fast.standalone.listing import UNSEEN_LABEL

CLASS_COUNT, SEEN_CLASS_COUNT, LABEL_COUNT, AUDIT_SIZE = 10, 6, 60, 100
RED_STEP = 25  # an image's class is in the mean of its red channel
PEAK_MEMORY_SCRIPT = """
import os, subprocess, sys
process = subprocess.Popen([sys.executable, *sys.argv[1:]], stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(process.pid, 0)
print(usage.ru_maxrss)
sys.exit(status != 0)
"""  # A child inherits its parent's ru_maxrss, so the command needs a small parent process.


class Command(NamedTuple):
    """`OUT` in each field stands for a new path."""

    title: str
    arguments: str  # of the CLI
    call: str  # the same through the Python API


COMMANDS = (
    Command("`train`, with cached features", "train photos --out OUT", "train('photos', out='OUT')"),
    Command("`suggest`", "suggest run", "suggest('run')"),
    Command("`audit`", "audit run audit.csv", "audit('run', 'audit.csv')"),
    Command("`sort`", "sort run --out OUT", "sort('run', out='OUT')"),
    Command(
        "`sort --min-precision`", "sort run --min-precision 0.9 --out OUT", "sort('run', out='OUT', min_precision=0.9)"
    ),
    Command("`predict`, one new image", "predict run OUT.jpg", "predict('run', 'OUT.jpg')"),
    Command("`predict`, the pool", "predict run photos/unlabeled", "predict('run', 'photos/unlabeled')"),
    Command("`export`", "export run --out OUT/", "export('run', 'OUT/')"),
    Command("`cache`", "cache", "cache_info()"),
)
LOWER_BOUNDS = {
    "importing torch": "import torch",
    "importing NumPy": "import numpy",
    "copying the pool": "import shutil; shutil.copytree('photos/unlabeled', 'copies')",
}


def write_image(path: Path, class_index: int, rng: np.random.Generator) -> None:
    pixels = rng.integers(256, size=(8, 8, 3), dtype=np.uint8)
    pixels[..., 0] = RED_STEP * class_index + RED_STEP // 2
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).resize((64, 64)).save(path, quality=90)


def prepare_run(size: int, rng: np.random.Generator) -> None:
    """Write `photos`, `run` and `audit.csv` to the working directory, and fill the cache."""
    for index in range(size):
        class_index = index % (SEEN_CLASS_COUNT if index < LABEL_COUNT else CLASS_COUNT)
        directory = f"labeled/{class_index}" if index < LABEL_COUNT else f"unlabeled/{index // 1000}"
        write_image(Path("photos", directory, f"{index}.jpg"), class_index, rng)
    centers = 0.3 * rng.standard_normal((CLASS_COUNT, *FEATURE_SHAPE))

    def make_features(_: FeatureExtractor, pixels: np.ndarray) -> np.ndarray:
        class_indices = (pixels[:, 0, ::8, ::8].mean((1, 2)) // RED_STEP).astype(int)
        return centers[class_indices] + rng.standard_normal((len(pixels), *FEATURE_SHAPE), np.float32)

    build_extractor(DEFAULT_BACKBONE, "mixed").cache_onnx_models()
    load_classifier_model(FEATURE_SHAPE)
    with patch.object(FeatureExtractor, "_run_backbone", make_features):
        train("photos", out="run", quiet=True)
    class_by_id = {row.path: int(Path(row.path).stem) % CLASS_COUNT for row in suggest("run", AUDIT_SIZE, random=True)}
    rows = [(image_id, index if index < SEEN_CLASS_COUNT else UNSEEN_LABEL) for image_id, index in class_by_id.items()]
    write_csv(Path("audit.csv"), ("path", "label"), rows)


class Measurement(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_gigabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} ({self.cpu_seconds:.1f})"


def measure_process(*arguments: str) -> Measurement:
    """Run Python with `arguments`."""
    command = sys.executable, "-S", "-c", PEAK_MEMORY_SCRIPT, *arguments
    start_time, start_cpu_seconds = time.perf_counter(), get_child_cpu_seconds()
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(f"{arguments} failed:\n{process.stderr}")
    seconds, cpu_seconds = time.perf_counter() - start_time, get_child_cpu_seconds() - start_cpu_seconds
    return Measurement(seconds, cpu_seconds, int(process.stdout) / 2**20)


def print_times(size: int) -> None:
    prepare_run(size, rng := np.random.default_rng(size))
    print(f"\n| {size:,} images: wall (CPU) seconds | CLI | Python | Peak GB |\n|---|---|---|---|")
    for index, (title, arguments, call) in enumerate(COMMANDS):
        cli_name, python_name = f"cli-{index}", f"python-{index}"
        for name in cli_name, python_name:
            write_image(Path(f"{name}.jpg"), 0, rng)
        cli = measure_process("-m", "ds3l_fast", *arguments.replace("OUT", cli_name).split())
        python = measure_process("-c", f"import ds3l_fast; ds3l_fast.{call.replace('OUT', python_name)}")
        print(f"| {title} | {cli} | {python} | {cli.peak_gigabytes:.1f} |", flush=True)
    start_cpu_seconds, seconds = get_child_cpu_seconds(), time_first_screen(Path("run").absolute()).seconds
    print(f"| `review`, to its first screen | {seconds:.1f} ({get_child_cpu_seconds() - start_cpu_seconds:.1f}) | | |")
    for title, statement in LOWER_BOUNDS.items():
        print(f"| Lower bound: {title} | | {measure_process('-c', statement)} | |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[200, 20_000], metavar="SIZE")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        os.environ["DS3L_CACHE"] = str(root / "cache")
        for size in arguments.sizes:
            (root / str(size)).mkdir(parents=True)
            with chdir(root / str(size)):
                print_times(size)


if __name__ == "__main__":
    main()
