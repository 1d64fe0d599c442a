"""The CPU and memory limits of this process: its CPU affinity, and its cgroups, as under Slurm and Docker."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")


def get_cpu_limit() -> int | None:
    """Return the number of CPUs that this process may use, or None if it may use all of the machine's."""
    cpu_count = os.cpu_count() or 1
    affinity_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cpu_count
    limit = min(affinity_count, read_cgroup_cpu_limit() or cpu_count)
    return limit if limit < cpu_count else None


def limit_thread_count(thread_count: int) -> int:
    return min(thread_count, get_cpu_limit() or thread_count)


@cache
def read_cgroup_cpu_limit() -> int | None:
    """Return the lowest CPU quota, rounded up to whole CPUs."""
    limits = []
    for directory in _iter_cgroup_directories("cpu"):
        for names in ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"):
            with suppress(OSError, ValueError):  # another cgroup version, or "max"
                quota, period = (int(word) for name in names for word in (directory / name).read_text().split())
                limits += [math.ceil(quota / period)] if quota > 0 else []
    return min(limits, default=None)


def read_cgroup_memory_limit() -> int | None:
    """Return the lowest memory limit in bytes."""
    limits = []
    for directory in _iter_cgroup_directories("memory"):
        for name in "memory.max", "memory.limit_in_bytes":
            with suppress(OSError, ValueError):  # another cgroup version, or "max"
                limits.append(int((directory / name).read_text()))
    return min(limits, default=None)


def _iter_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors, in version 2 and in the version 1 hierarchy of `controller`."""
    lines = []
    with suppress(OSError):  # not Linux
        lines = CGROUP_MEMBERSHIP_FILE.read_text().splitlines()
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            cgroup = PurePosixPath(path.lstrip("/"))
            yield from (CGROUP_ROOT / (controllers and controller) / name for name in (cgroup, *cgroup.parents))
