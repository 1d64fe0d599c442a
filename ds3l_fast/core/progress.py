"""Progress reporting on standard error: a progress bar on a terminal, and periodic log lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from ds3l_fast.core.logging import is_quiet, logger

LOG_INTERVAL_SECONDS = 10


class ProgressEstimator:
    """Estimates the rate and the remaining time. A phase is timed from its first update, which excludes compiling.

    Args:
        total: The number of items in all phases.
        unit: The plural name of an item.
        first_phase: The name and item count of an initial phase whose rate does not predict the rest.
    """

    def __init__(self, total: int, unit: str, first_phase: tuple[str, int] | None = None) -> None:
        self._total, self._unit = total, unit
        self._first_phase_name, self._first_phase_end = first_phase or ("", 0)
        self._phase_starts: dict[int, tuple[float, int]] = {}  # the first update of each phase, by the phase's end

    def format_status(self, completed_count: int, now: float) -> str:
        end = self._first_phase_end if completed_count <= self._first_phase_end else self._total
        start_time, start_count = self._phase_starts.setdefault(end, (now, completed_count))
        text = f"{completed_count:,}/{self._total:,}"
        if completed_count > start_count:
            rate = (completed_count - start_count) / max(now - start_time, 1e-9)
            scope = f" in the {self._first_phase_name}" if end < self._total else ""
            text += f"  {rate:,.1f} {self._unit}/s  {format_duration((end - completed_count) / rate)} left{scope}"
        return text


@contextmanager
def track_progress(
    label: str, total: int, unit: str, first_phase: tuple[str, int] | None = None
) -> Iterator[Callable[..., None]]:
    """Yield `update_progress(completed_count, detail="")`. `first_phase` is passed to `ProgressEstimator`."""
    from rich.console import Console  # imported late, because the fastest commands show no progress
    from rich.progress import BarColumn, Progress, TextColumn

    show_bar = not is_quiet() and _is_stderr_terminal()
    columns = (TextColumn(label, markup=False), BarColumn(20), TextColumn("{task.description}", markup=False))
    bar = Progress(*columns, console=Console(stderr=True), transient=True, disable=not show_bar)
    task = bar.add_task("starting", total=total)
    estimator, last_log_time = ProgressEstimator(total, unit, first_phase), time.monotonic()

    def update_progress(completed_count: int, detail: str = "") -> None:
        nonlocal last_log_time
        now = time.monotonic()
        text = estimator.format_status(completed_count, now)
        bar.update(task, completed=completed_count, description=f"{text}  {detail}")
        if not show_bar and now - last_log_time > LOG_INTERVAL_SECONDS:
            last_log_time = now
            logger.info(f"{label}  {text}  {detail}".rstrip())

    if show_bar:
        bar.start()
    try:
        yield update_progress
    finally:
        if show_bar:
            bar.stop()


def _is_stderr_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # sys.stderr is None or closed
        return False


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
