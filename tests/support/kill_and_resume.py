"""Kills runs at random times, resumes them, and compares their files with those of uninterrupted runs.

For a longer test, run `python -m tests.support.kill_and_resume [KILL_COUNT]`.
"""

import multiprocessing
import random
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ds3l_fast.core.settings import BASE_METHODS

COMPARED_FILES = ("model.safetensors", "scores.csv", "metrics.jsonl")
# The fork server imports torch once, so each process starts quickly.
PROCESS_CONTEXT = multiprocessing.get_context("forkserver")
PROCESS_CONTEXT.set_forkserver_preload(["ds3l_fast.api.train", "torch._dynamo", "sklearn.datasets", "sklearn.metrics"])


def _train_digits(out: Path, options: dict[str, Any]) -> None:
    from ds3l_fast import train

    train(
        "digits", out=out, resume=True, quiet=True, checkpoint_every=3, start=0.04, threads=1, device="cpu", **options
    )


def kill_and_resume(directory: Path, delays: Sequence[float | None], **options: Any) -> tuple[int, int]:
    """Kill a run once for each of `delays`: that many seconds after its next checkpoint, or during a write for None.

    Returns the number of kills that hit a running process, and the number that left a partially written file.
    """
    interrupted_directory, expected_directory = directory / "interrupted", directory / "expected"
    checkpoint_path, partial_path = (
        interrupted_directory / "checkpoints" / name for name in ("main.safetensors", ".main.safetensors.partial")
    )
    kill_count = mid_write_count = 0
    for delay in delays:
        process, start_time_ns = (
            PROCESS_CONTEXT.Process(target=_train_digits, args=(interrupted_directory, options)),
            time.time_ns(),
        )
        process.start()
        while process.is_alive() and not _is_modified_since(checkpoint_path, start_time_ns):
            time.sleep(0.002)
        time.sleep(delay or 0)
        while delay is None and process.is_alive() and not partial_path.exists():
            pass
        kill_count += process.is_alive()
        process.kill()
        process.join()
        mid_write_count += partial_path.exists()
    for out in interrupted_directory, expected_directory:
        process = PROCESS_CONTEXT.Process(target=_train_digits, args=(out, options))
        process.start()
        process.join()
    for name in COMPARED_FILES:
        assert (interrupted_directory / name).read_bytes() == (expected_directory / name).read_bytes(), (
            f"{name} differs under {options}"
        )
    return kill_count, mid_write_count


def _is_modified_since(path: Path, time_ns: int) -> bool:
    try:
        return path.stat().st_mtime_ns > time_ns
    except FileNotFoundError:
        return False


def main(target_kill_count: int) -> None:
    rng, kill_count, mid_write_count = random.Random(0), 0, 0
    for base in BASE_METHODS:
        delays = [
            None if n % 3 == 0 else rng.uniform(0, 0.1) for n in range(-(-target_kill_count // len(BASE_METHODS)))
        ]
        with tempfile.TemporaryDirectory() as directory:
            counts = kill_and_resume(Path(directory), delays, base=base, model="strided-8", steps=150)
        kill_count, mid_write_count = kill_count + counts[0], mid_write_count + counts[1]
    print(f"{kill_count} kills over {len(BASE_METHODS)} bases, {mid_write_count} during a write: outputs identical.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 50)
