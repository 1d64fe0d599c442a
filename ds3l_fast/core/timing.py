"""Attributes a run's wall time to its phases. Time in a nested phase counts only for that phase."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_PHASE_SECONDS: ContextVar[dict[str, float] | None] = ContextVar("phase_seconds", default=None)


@contextmanager
def record_phases() -> Iterator[dict[str, float]]:
    """Yield a dictionary in which `measure_phase` accumulates seconds by phase name."""
    phase_seconds: dict[str, float] = {}
    token = _PHASE_SECONDS.set(phase_seconds)
    try:
        yield phase_seconds
    finally:
        _PHASE_SECONDS.reset(token)


@contextmanager
def measure_phase(name: str) -> Iterator[None]:
    """Add the duration of a block, or of a decorated function, to phase `name`. A no-op outside `record_phases`."""
    if (phase_seconds := _PHASE_SECONDS.get()) is None:
        yield
        return
    start_time, recorded_before = time.perf_counter(), sum(phase_seconds.values())
    try:
        yield
    finally:
        nested_seconds = sum(phase_seconds.values()) - recorded_before
        phase_seconds[name] = phase_seconds.get(name, 0.0) + time.perf_counter() - start_time - nested_seconds
