"""Limits on the number of classes and images, and the memory check that precedes a run. Does not import torch."""

import os
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ds3l_fast.core.settings import SOLVER_TRAITS
from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.resource_limits import read_cgroup_memory_limit

MAX_CLASSES = 10_000
MAX_IMAGES = 10_000_000
# Slightly below the measured peaks, per image and class, by subset.
BYTES_PER_CLASS = {"labeled": 12, "pool": 36, "val": 32, "test": 12}


def check_class_count(num_classes: int) -> None:
    if num_classes > MAX_CLASSES:
        raise InputError(f"There are {num_classes:,} classes; the limit is {MAX_CLASSES:,}.")


def check_classes(classes: Sequence[str], label_counts: Sequence[int]) -> None:
    """Raise InputError unless `classes` are up to MAX_CLASSES distinct names, and all `label_counts` are positive."""
    check_class_count(len(classes))
    if duplicates := [name for name, count in Counter(classes).items() if count > 1]:
        raise InputError(f"Two classes have the same name, {duplicates[0]!r}.")
    for name, label_count in zip(classes, label_counts, strict=True):
        if not label_count:
            raise InputError(f"Class {name!r} has no labeled images. Add some, or remove the class.")


def get_memory_limit() -> int:
    """Return the physical memory in bytes, or the limit of the process or its container if that is lower."""
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) > 0:
        with suppress(OSError):  # torch's libraries already map gigabytes
            address_space -= os.sysconf("SC_PAGE_SIZE") * int(Path("/proc/self/statm").read_text().split()[0])
        limits.append(address_space)
    if cgroup_limit := read_cgroup_memory_limit():
        limits.append(cgroup_limit)
    return min(limits)


def check_memory(num_classes: int, image_counts: Mapping[str, int], solver: str = "steps") -> None:
    """Raise InputError if the [images, `num_classes`] tables of `solver` do not fit. `image_counts` is by subset."""
    required_bytes = sum(
        count * (SOLVER_TRAITS[solver].bytes_per_image + num_classes * BYTES_PER_CLASS[subset])
        for subset, count in image_counts.items()
    )
    if required_bytes > (limit := get_memory_limit()):
        raise InputError(
            f"{sum(image_counts.values()):,} images of {num_classes:,} classes need about {required_bytes / 1e9:,.1f} "
            f"GB of memory, and the limit is {limit / 1e9:,.1f} GB. Use fewer classes, or train on a subset of the "
            "pool and predict the rest."
        )
