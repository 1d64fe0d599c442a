"""Time `train` on a directory of photos, against the baseline script.

Usage: python -m ds3l_fast.bench.studies.speed.commands COLLECTION
"""

import argparse
import os
import random
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

SEEN_CLASS_FRACTION, LABELS_PER_CLASS = 0.6, 10
PYTHON = shlex.quote(sys.executable)
DS3L = f"{PYTHON} -m ds3l_fast"
TORCHRUN = f"{PYTHON} -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node"
GROUPS = "script", "train", "ranks"
BASELINE_SCRIPT = shlex.quote(str(Path(__file__).parents[2] / "baseline_script.py"))


def write_photo_directory(collection: Path, count: int, width: int | None, output_directory: Path) -> None:
    """Write `count` photos of `collection` as a source directory. With `width`, enlarge them and add noise."""
    files = random.Random(0).sample(sorted(collection.glob("*/*")), count)
    classes = sorted({file.parent.name for file in files})
    remaining_labels = dict.fromkeys(classes[: round(SEEN_CLASS_FRACTION * len(classes))], LABELS_PER_CLASS)
    sensor_noise = np.random.default_rng(0).integers(0, 12, (width * 3 // 4, width, 1), np.uint8) if width else None
    for index, file in enumerate(files):
        name = file.parent.name
        remaining_labels[name] = remaining_labels.get(name, 0) - 1
        (directory := output_directory / (f"labeled/{name}" if remaining_labels[name] >= 0 else "unlabeled")).mkdir(
            parents=True, exist_ok=True
        )
        if sensor_noise is None:
            shutil.copyfile(file, directory / f"{index}{file.suffix}")
        else:
            pixels = np.asarray(Image.open(file).convert("RGB").resize(sensor_noise.shape[1::-1]))
            Image.fromarray(np.minimum(pixels, 243) + sensor_noise).save(directory / f"{index}.jpg", quality=90)


def generate_commands(groups: list[str], other_command: str | None) -> Iterator[tuple[str, str, str]]:
    """Yield (title, cache name, command line). Commands with the same cache name share a cache."""
    if "script" in groups:
        yield "Baseline script", "", f"{PYTHON} -P {BASELINE_SCRIPT} photos out.csv"
    if other_command:
        yield "The other ds3l: first `train`", "other", f"{other_command} train photos --out out/other-1"
        yield "The other ds3l: `train` again", "other", f"{other_command} train photos --out out/other-2"
    if "train" in groups:
        yield "First `train`", "ours", f"{DS3L} train photos --out out/1"
        yield "`train` again", "ours", f"{DS3L} train photos --out out/2"
    for rank_count in (1, 2) if "ranks" in groups else ():
        name = f"ranks-{rank_count}"
        train_command = f"{TORCHRUN} {rank_count} -m ds3l_fast train photos --set threads=1 --out out/{name}"
        yield f"First `train`, {rank_count} x one thread", name, train_command


def get_child_cpu_seconds() -> float:
    """Return the CPU time of this process's finished children."""
    return os.times().children_user + os.times().children_system


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("collection", type=Path)
    parser.add_argument("--photos", type=int, default=2000)
    parser.add_argument("--side", type=int, help="enlarge the photos to this width")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--other", help="also time this ds3l command, such as another version's")
    arguments, seconds, cpu_seconds = parser.parse_args(), defaultdict(list), defaultdict(list)
    with tempfile.TemporaryDirectory() as name:
        work_directory = Path(name)
        write_photo_directory(arguments.collection, arguments.photos, arguments.side, work_directory / "photos")
        for _ in range(arguments.rounds):
            (work_directory / "out").mkdir()
            for title, cache_name, command_line in generate_commands(arguments.groups, arguments.other):
                environment = os.environ | {"DS3L_CACHE": str(work_directory / "out/cache" / cache_name)}
                start_time, start_cpu_seconds = time.perf_counter(), get_child_cpu_seconds()
                process = subprocess.run(
                    shlex.split(command_line), cwd=work_directory, env=environment, capture_output=True, text=True
                )
                if process.returncode:
                    raise SystemExit(f"{command_line} failed:\n{process.stderr}")
                seconds[title].append(time.perf_counter() - start_time)
                cpu_seconds[title].append(get_child_cpu_seconds() - start_cpu_seconds)
            shutil.rmtree(work_directory / "out")
    print("| | Median seconds | Range | Median CPU seconds |\n|---|---|---|---|")
    for title, times in seconds.items():
        cells = f"{statistics.median(times):.1f} | {min(times):.1f} to {max(times):.1f}"
        print(f"| {title} | {cells} | {statistics.median(cpu_seconds[title]):.1f} |")


if __name__ == "__main__":
    main()
