"""Measure the iterative solver's time and memory against the pool size.

Writes SIZE small PNG files under DIRECTORY, and trains on them as `ds3l train` does.

Usage: python -m ds3l_fast.bench.studies.speed.iterative_scaling DIRECTORY [SIZE...]
"""

import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from ds3l_fast.bench.measurement import time_interleaved
from ds3l_fast.core.device import disable_malloc_trim
from ds3l_fast.core.fallbacks import FallbackLog
from ds3l_fast.data.image_folder import load_directory_split
from ds3l_fast.models import scoring
from ds3l_fast.models.feature_extractor import FeatureExtractor
from ds3l_fast.reports.table import Table
from ds3l_fast.solvers import presets
from ds3l_fast.solvers.iterative.preparation import prepare_training
from ds3l_fast.solvers.iterative.trainer import Trainer


def write_images(source_directory: Path, size: int) -> None:
    if source_directory.exists():
        return
    names = [f"labeled/{n % 6}/{n}" for n in range(120)] + [f"unlabeled/{n // 1000}/{n}" for n in range(size)]
    rng = np.random.default_rng(0)
    for name in names:
        (path := source_directory / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(4, 4, 3), dtype=np.uint8)).resize((32, 32), 0).save(path)


def measure_pool(source_directory: Path) -> dict[str, Any]:
    disable_malloc_trim()
    row: dict[str, Any] = {}

    def time_phase(name: str, function: Callable[[], Any]) -> Any:
        start_time, result = time.perf_counter(), function()
        row[f"{name} s"] = round(time.perf_counter() - start_time, 1)
        return result

    options = {"source": str(source_directory), "model": "strided", "start": 0.0, "steps": 10_000, "compile": "off"}
    settings, device = presets.resolve_settings(options), torch.device("cpu")
    with tempfile.TemporaryDirectory() as os.environ["DS3L_CACHE"]:
        classifier, split = prepare_training(
            settings,
            time_phase("decoding", lambda: load_directory_split(settings)),
            device,
            FeatureExtractor(settings, device, FallbackLog()),
        )
        trainer = Trainer(settings, classifier, split, FallbackLog())
        trainer.graph_refresh_steps.clear()
        for _ in range(20):
            trainer.train_step()
        scores = time_phase(
            "graph and scoring", lambda: scoring.score_pool(trainer.build_classifier(), split.labeled, split.pool)
        )
        trainer.pool_state.update_tables({"seen_score": scores.seen_score, "graph_target": scores.graph_target})
        cycle_ms = time_interleaved({"": lambda: [trainer.train_step() for _ in range(trainer.log_every)]}, 4, device)[
            ""
        ]
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    return {
        "pool": len(split.pool),
        "ms/step": round(cycle_ms / trainer.log_every, 2),
        **row,
        "peak MB": peak_megabytes,
    }


def main(output_directory: Path, sizes: list[int]) -> None:
    for size in sizes:
        write_images(output_directory / str(size), size)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as processes:
        rows = processes.map(measure_pool, [output_directory.absolute() / str(size) for size in sizes], chunksize=1)
    print(Table("Peak memory includes the resident pages of the memory-mapped image file.", rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]), [int(size) for size in sys.argv[2:]] or [30_000, 300_000])
