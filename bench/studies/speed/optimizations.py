"""Measure the CPU time that each manual optimization saves, on one thread.

Usage: python -m ds3l_fast.bench.studies.speed.optimizations
"""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F

from ds3l_fast.bench import workload
from ds3l_fast.core.device import disable_malloc_trim
from ds3l_fast.core.settings import Settings
from ds3l_fast.meta.torch_internals import layers, rewrites
from ds3l_fast.ood import knn_search
from ds3l_fast.reports.table import Table
from ds3l_fast.solvers import presets

Function = Callable[[], object]


def make_step_cycle(settings: Settings, patch: AbstractContextManager) -> Function:
    """Return a function that runs one meta-step cycle, compiled while `patch` is active."""
    shape = (1, 28, 28) if settings.source == "mnist" else (3, 32, 32)
    with patch:
        trainer = workload.make_trainer(settings, workload.make_synthetic_split(shape, 6), torch.device("cpu"))

        def run_cycle() -> object:
            return [trainer.train_step() for _ in range(settings.meta_every)]

        run_cycle()
    return run_cycle


def run_knn_search(patch: AbstractContextManager) -> None:
    """Run a search of the size that `ds3l train mnist` runs four times, while `patch` is active."""
    with patch:
        knn_search.search_knn(points := torch.randn(30_000, 96), points, 15)


def measure_cpu_seconds(function: Function) -> float:
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


def generate_comparisons() -> Iterator[tuple[str, Function, Function, int]]:
    """Yield (name, optimized function, unoptimized function, number of timing rounds) for each optimization."""

    def apply_max_pool(x: torch.Tensor, *window: Any) -> torch.Tensor:
        return F.max_pool2d(x, *window)

    cnn, wrn = (workload.make_paper_settings(model, "pi", compile="on") for model in ("cnn", "wrn-10-2"))
    cifar = presets.resolve_settings({"source": "cifar10", "compile": "on", "start": 0.0})
    make_optimized_cycle = cache(partial(make_step_cycle, patch=nullcontext()))
    for name, settings, patch, round_count in (
        ("ATen's max-pooling", cnn, mock.patch.object(layers.MaxPoolFunction, "apply", apply_max_pool), 150),
        ("Decomposed BatchNorm", cifar, mock.patch.dict(rewrites.INDUCTOR_DECOMPOSITIONS, clear=True), 9),
        ("Merged convolutions", wrn, mock.patch.object(rewrites, "merge_convolutions"), 15),
    ):
        yield name, make_optimized_cycle(settings), make_step_cycle(settings, patch), round_count
    plain_search_patch = mock.patch.multiple(
        knn_search, compute_similarities=lambda rows, others: rows @ others.T, select_top_k=torch.topk
    )
    yield "Blocked kNN search", partial(run_knn_search, nullcontext()), partial(run_knn_search, plain_search_patch), 3


def main() -> None:
    torch.set_num_threads(1)
    disable_malloc_trim()
    rows = []
    for name, optimized, unoptimized, round_count in generate_comparisons():
        times = [(measure_cpu_seconds(optimized), measure_cpu_seconds(unoptimized)) for _ in range(round_count)]
        optimized_seconds, unoptimized_seconds = map(statistics.median, zip(*times, strict=True))
        rows.append(
            {
                "optimization": name,
                "with": f"{optimized_seconds:.3f}",
                "without": f"{unoptimized_seconds:.3f}",
                "saves": f"{1 - optimized_seconds / unoptimized_seconds:.0%}",
            }
        )
    print(Table("Median CPU seconds", rows))


if __name__ == "__main__":
    main()
