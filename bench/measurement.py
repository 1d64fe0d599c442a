"""Measures time and peak memory."""

import os
import statistics
import time
from collections.abc import Callable
from itertools import accumulate

import torch


def synchronize_device(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def time_interleaved(
    functions: dict[str, Callable[[], object]], seconds: float, device: torch.device
) -> dict[str, float]:
    """Return the median milliseconds of each of `functions`, over at least `seconds` and three rounds.

    The functions alternate, so that load from other processes affects all equally.
    """

    def time_function(function: Callable[[], object], repeat_count: int) -> float:
        start_time = time.perf_counter()
        for _ in range(repeat_count):
            function()
        synchronize_device(device)
        return (time.perf_counter() - start_time) / repeat_count

    for function in functions.values():  # a first call may compile
        time_function(function, 1)
    repeat_counts = {name: max(int(0.1 / time_function(function, 1)), 1) for name, function in functions.items()}
    rounds: list[dict[str, float]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < 3 or time.perf_counter() < deadline:
        rounds.append({name: time_function(function, repeat_counts[name]) for name, function in functions.items()})
    return {name: 1e3 * statistics.median(times[name] for times in rounds) for name in functions}


def measure_peak_megabytes(function: Callable[[], object], device: torch.device) -> float:
    """Return the peak tensor memory that `function` allocates on `device`, excluding earlier allocations."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        allocated_before = torch.cuda.memory_allocated()
        function()
        return (torch.cuda.max_memory_allocated() - allocated_before) / 1e6
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        function()
    assert profile.kineto_results is not None
    allocations = sorted(
        (event.start_ns(), event.nbytes()) for event in profile.kineto_results.events() if event.name() == "[memory]"
    )
    return max(accumulate(size for _, size in allocations)) / 1e6
