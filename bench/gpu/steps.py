"""GPU check jobs that time single steps and kernels."""

import statistics
import time
from collections import Counter
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from ds3l_fast.bench import engines, parity, reweighting, workload
from ds3l_fast.bench.gpu.scheduler import report_result, request_exclusive_use
from ds3l_fast.bench.measurement import synchronize_device, time_interleaved
from ds3l_fast.core.device import configure_cuda_math
from ds3l_fast.kernels import ops, reference
from ds3l_fast.solvers import presets
from ds3l_fast.solvers.iterative import training_loop
from ds3l_fast.solvers.iterative.checkpoints import CheckpointManager
from ds3l_fast.solvers.iterative.monitoring import MetricsLog
from ds3l_fast.solvers.iterative.trainer import Trainer

LOOP_STEPS, TOP_KERNEL_COUNT = 600, 8


def time_engines(device: torch.device, model: str, compile_mode: str) -> None:
    """Report the rows of `ds3l bench`: first the times, then the parity errors."""
    rows = engines.benchmark_engines(
        [model],
        ["pi"],
        seconds=2,
        exclusive_use=request_exclusive_use,
        on_timed=lambda rows: report_result(rows=rows),
        device=str(device),
        compile=compile_mode,
    )
    report_result(rows=rows)
    parity.check_parity(rows)


def time_reweighting_loops(device: torch.device, model: str) -> None:
    """Report the rows of the second table of `ds3l bench --peer`."""
    report_result(rows=reweighting.compare_loops(model, device, (50, 50), 2, True, request_exclusive_use))


class TimestampedLog(MetricsLog):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.timestamps: list[float] = []

    def append_record(self, record: dict[str, Any]) -> None:
        self.timestamps.append(time.perf_counter())
        super().append_record(record)


def time_training_loop(device: torch.device, directory: Path, options: dict[str, Any]) -> None:
    """Report a step of the real training loop, with sampling and logging, against a bare replay of its graph."""
    settings = presets.resolve_settings({"steps": LOOP_STEPS, "start": 0.0} | options)
    shape = (1, 28, 28) if settings.source == "mnist" else (3, 32, 32)
    with configure_cuda_math():
        trainer = workload.make_trainer(settings, workload.make_synthetic_split(shape, 6, 20_000), device)
        for _ in range(3 * settings.meta_every):  # compiles and captures every phase
            trainer.train_step()
        log = TimestampedLog(directory / "metrics.jsonl")
        with request_exclusive_use():
            training_loop.run_training_loop(trainer, "", CheckpointManager(directory, "main"), log, log_warnings=False)
            interval = statistics.median(end - start for start, end in pairwise(log.timestamps))
            report_result(ms_per_step=1e3 * interval / trainer.log_every)
            if trainer.graph_runner:
                _report_bare_replay(trainer, device)


def _report_bare_replay(trainer: Trainer, device: torch.device) -> None:
    assert trainer.graph_runner
    graphs = {phase: captured.graph for (_, phase), captured in trainer.graph_runner.captures.items()}
    cycle = [graphs[trainer.get_step_flags(step)] for step in range(trainer.settings.meta_every)]

    def replay_cycle() -> None:
        for graph in cycle:
            graph.replay()

    report_result(ms_per_replay=time_interleaved({"replay": replay_cycle}, 0.5, device)["replay"] / len(cycle))
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        cycle[0].replay()
        synchronize_device(device)
    kernels = [event for event in profiler.events() if event.device_type == DeviceType.CUDA]
    microseconds: Counter[str] = Counter()
    for kernel in kernels:
        microseconds[kernel.name[:120]] += kernel.device_time
    report_result(kernel_count=len(kernels), top_kernel_microseconds=dict(microseconds.most_common(TOP_KERNEL_COUNT)))


def time_kernels(device: torch.device) -> None:
    """Report each Triton kernel against its torch reference, for each batch size and class count."""
    launches = {shape: _build_launches(shape, device) for shape in product((50, 512), (6, 1000))}
    with request_exclusive_use():
        for (image_count, class_count), functions in launches.items():
            if device.type == "cuda":  # as the engine runs them: without Python between the launches
                from triton.testing import do_bench_cudagraph

                milliseconds = {name: do_bench_cudagraph(function, rep=2) for name, function in functions.items()}
            else:
                milliseconds = time_interleaved(functions, 0, device)
            report_result(**{f"ms, {image_count} images, {class_count} classes": milliseconds})


def _build_launches(shape: tuple[int, int], device: torch.device) -> dict[str, Any]:
    logits, weights = torch.randn(shape, device=device), torch.rand(shape[0], device=device)
    target, scale = torch.randn_like(logits).softmax(1), weights[0]
    functions: dict[str, Any] = {}
    for name, module in ("triton", ops), ("torch", reference):
        for kind in reference.LOSS_KINDS:
            functions[f"{kind}/{name}"] = partial(module.weighted_loss, logits, target, weights, kind, scale, 0.0)
        functions[f"weight_backward/{name}"] = partial(module.weight_backward, logits, target, scale)
    for function in functions.values():
        function()  # compiles it
    return functions
