"""Time the components around the training step, at two sizes each, against a lower bound.

Usage: python -m ds3l_fast.bench.studies.speed.components
"""

import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

import ds3l_fast
from ds3l_fast.bench import workload
from ds3l_fast.bench.measurement import time_interleaved
from ds3l_fast.core.device import disable_malloc_trim, resolve_precision
from ds3l_fast.data.preprocess import Preprocessor
from ds3l_fast.meta.torch_internals.tracing import Compiler, TracedFunction
from ds3l_fast.models import scoring
from ds3l_fast.models.classifier import NeuralClassifier
from ds3l_fast.ood.graph_score import GraphOptions, fit_graph
from ds3l_fast.reports.table import Table
from ds3l_fast.solvers import presets
from ds3l_fast.solvers.iterative import augmentation as augment
from ds3l_fast.solvers.iterative.batches import RandomBuffer, RawBatch
from ds3l_fast.standalone.decode import decode
from ds3l_fast.standalone.parallel import map_in_threads

CPU, SHAPE = torch.device("cpu"), (3, 32, 32)
SETTINGS = presets.resolve_settings({"source": "cifar10"})
Function = Callable[[], object]


class ComponentBenchmark(NamedTuple):
    name: str
    size: str
    function: Function
    baseline: Function
    baseline_repeats: float = 1


def make_peak_flops_baseline(function: Function, dtype: torch.dtype) -> tuple[Function, float]:
    """Return a convolution in `dtype` that runs at peak throughput, and the FLOPs of `function` in units of it."""
    x, filters = (
        torch.randn(n, 256, s, s).to(dtype, memory_format=torch.channels_last) for n, s in ((32, 16), (256, 3))
    )
    convolution, flop_counts = partial(F.conv2d, x, filters, padding=1), []
    for counted_function in function, convolution:
        with FlopCounterMode(display=False) as counter:
            counted_function()
        flop_counts.append(counter.get_total_flops())
    return convolution, flop_counts[0] / flop_counts[1]


def make_augmentation_benchmarks() -> Iterator[ComponentBenchmark]:
    preprocess = Preprocessor(SHAPE)

    def apply_strong_augmentation(batch: RawBatch) -> torch.Tensor:
        return augment.augment_batch(batch.images, 1.0, RandomBuffer(batch), preprocess, SETTINGS)

    for count in 16, 512:
        batch = RawBatch(torch.randint(256, (count, *SHAPE)).byte(), torch.rand(count, 64), torch.empty(count, 0))
        yield ComponentBenchmark(
            "augmentation",
            f"{count} images",
            partial(TracedFunction(apply_strong_augmentation, Compiler(True)), batch),
            batch.images.float,
        )


def make_zca_benchmarks() -> Iterator[ComponentBenchmark]:
    for count in 2000, 50_000:
        function = partial(
            Preprocessor(SHAPE, zca=True).compute_zca, workload.make_synthetic_split(SHAPE, 6, count).pool
        )
        yield ComponentBenchmark(
            "ZCA", f"{count:,} images", function, *make_peak_flops_baseline(function, torch.float32)
        )


def make_graph_benchmarks() -> Iterator[ComponentBenchmark]:
    options = GraphOptions(neighbor_count=30, alpha=0.9, whitening_exponent=0.25, purity_exponent=0.0)
    for node_count, num_classes in (2000, 6), (scoring.MAX_POOL_NODES, 6), (scoring.MAX_POOL_NODES, 1000):
        function = partial(
            fit_graph, torch.randn(node_count, 384), torch.arange(10 * num_classes) % num_classes, num_classes, options
        )
        yield ComponentBenchmark(
            "graph",
            f"{node_count:,} nodes, {num_classes:,} classes",
            function,
            *make_peak_flops_baseline(function, torch.float32),
        )


def make_inference_benchmarks(directory: Path) -> Iterator[ComponentBenchmark]:
    split = workload.make_synthetic_split(SHAPE, 6, 512)
    run = ds3l_fast.train(split, steps=10, guard=False, device="cpu", out=directory / "run", quiet=True)
    classifier, precision = run.load(), resolve_precision("mixed", CPU)
    assert isinstance(classifier, NeuralClassifier)
    for count in 200, 10_000:
        function: Function = partial(
            scoring.predict_probabilities, classifier, workload.make_synthetic_split(SHAPE, 6, count).pool
        )
        yield ComponentBenchmark(
            "evaluation", f"{count:,} images", function, *make_peak_flops_baseline(function, precision)
        )
    for count in 20, 5000:
        function = partial(ds3l_fast.predict, run, _write_photos(directory, 32, count), device="cpu", quiet=True)
        yield ComponentBenchmark(
            "predict", f"{count:,} files", function, *make_peak_flops_baseline(function, precision)
        )


def make_decoding_benchmarks(directory: Path) -> Iterator[ComponentBenchmark]:
    def map_over_files(function: Callable, files: list[Path]) -> Function:
        return lambda: list(map_in_threads(function, files))

    def read_with_pillow(path: Path) -> None:
        with Image.open(path) as image:
            image.draft(None, (336, 336))
            image.load()

    for side, count in (128, 2000), (3500, 64):
        files = _write_photos(directory, side, count)
        function = map_over_files(partial(decode, shape=(3, 168, 168)), files)
        yield ComponentBenchmark(
            "decoding", f"{count:,} JPEGs of {side:,} px", function, map_over_files(read_with_pillow, files)
        )


def _write_photos(directory: Path, side: int, count: int) -> list[Path]:
    path, pixels = directory / f"{side}.jpg", torch.randint(256, (side // 4, side // 4, 3)).byte().numpy()
    Image.fromarray(pixels).resize((side, side)).save(path)
    return [path] * count


def main() -> None:
    disable_malloc_trim()
    rows = []
    with tempfile.TemporaryDirectory() as os.environ["DS3L_CACHE"]:
        directory = Path(os.environ["DS3L_CACHE"])
        for benchmarks in (
            make_augmentation_benchmarks(),
            make_zca_benchmarks(),
            make_graph_benchmarks(),
            make_inference_benchmarks(directory),
            make_decoding_benchmarks(directory),
        ):
            for benchmark in benchmarks:
                benchmark.function()
                ms, baseline_ms = time_interleaved(
                    {"component": benchmark.function, "baseline": benchmark.baseline}, 1, CPU
                ).values()
                baseline_ms *= benchmark.baseline_repeats
                rows.append(
                    {
                        "component": benchmark.name,
                        "input": benchmark.size,
                        "ms": f"{ms:,.2f}",
                        "lower bound": f"{baseline_ms:,.2f}",
                    }
                )
    print(Table("The lower bound is the FLOPs at peak throughput, one pass over the pixels, or Pillow's read.", rows))


if __name__ == "__main__":
    main()
