"""Draws a class-mismatch benchmark from fully labeled data: a few labels, and a pool with unseen classes."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds3l_fast.core.settings import Settings, parse_class_names
from ds3l_fast.standalone.errors import InputError

PAPER_MAX_RATIO = 0.6  # a default pool is small enough for every ratio from 0 to this one


class BenchmarkOptions(NamedTuple):
    """The settings of the same names. An empty or zero value selects the dataset's default."""

    seen_classes: tuple[str, ...] = ()
    labels_per_class: int = 0
    pool_size: int = 0
    protocol: str = "fixed-pool"


class BenchmarkDefaults(NamedTuple):
    labels_per_class: int
    max_pool_size: int


DEFAULT_OPTIONS = BenchmarkOptions()


def get_benchmark_options(settings: Settings) -> BenchmarkOptions:
    seen_classes = parse_class_names(settings.seen_classes)
    return BenchmarkOptions(seen_classes, settings.labels_per_class, settings.pool_size, settings.protocol)


def draw_benchmark_indices(
    labels: Tensor, classes: list[str], ratio: float, seed: int, options: BenchmarkOptions, defaults: BenchmarkDefaults
) -> tuple[Tensor, Tensor]:
    """Return the indices of the labeled images, ordered by class, and the ascending indices of the pool.

    The labeled images do not depend on `ratio`. Of two pools with one `seed`, the one with more seen (or unseen)
    images contains all seen (or unseen) images of the other.

    Args:
        labels: [N] indices into `classes`, or -1 for an unseen class.
        classes: The names of the seen classes.
        ratio: The fraction of the pool that comes from unseen classes.
        seed: Determines the permutation from which both subsets are drawn.
        options: The requested sizes and the protocol.
        defaults: The sizes that `options` leaves unset.

    Raises:
        InputError: There are too few images.
    """
    labels_per_class = options.labels_per_class or defaults.labels_per_class
    class_sizes = labels[labels >= 0].bincount(minlength=len(classes))
    if (min_size := int(class_sizes.min())) < labels_per_class:
        raise InputError(
            f"labels_per_class={labels_per_class} exceeds the {min_size:,} training images of class "
            f"{classes[int(class_sizes.argmin())]!r}."
        )
    order = torch.from_numpy(np.random.default_rng(seed).permutation(len(labels)))
    labels = labels[order]
    labeled = torch.cat([order[labels == label][:labels_per_class] for label in range(len(classes))])
    seen, unseen = order[(labels >= 0) & ~torch.isin(order, labeled)], order[labels < 0]
    if ratio and not len(unseen):
        raise InputError(f"ratio={ratio} needs an unseen class, but seen_classes names every class. Set ratio=0.")
    if not (options.pool_size or len(seen)):
        raise InputError(f"labels_per_class={labels_per_class} leaves no image of a seen class for the pool.")
    pool_size = options.pool_size or _compute_default_pool_size(len(seen), len(unseen), options, defaults)
    seen_count, unseen_count = _compute_pool_counts(pool_size, ratio, options.protocol)
    if seen_count > len(seen):
        raise InputError(
            f"pool_size={pool_size} at ratio={ratio} needs {seen_count:,} unlabeled images of seen classes, but "
            f"only {len(seen):,} remain. Reduce pool_size or labels_per_class."
        )
    if unseen_count > len(unseen):
        max_size = pool_size + len(unseen) if options.protocol == "fixed-seen" else pool_size
        raise InputError(
            f"There are only {len(unseen):,} images of unseen classes, too few for ratio={ratio} with "
            f"pool_size={pool_size}; the maximum is {math.floor(1000 * len(unseen) / max_size) / 1000}."
        )
    return labeled, torch.cat([seen[:seen_count], unseen[:unseen_count]]).sort().values


def _compute_default_pool_size(
    seen_count: int, unseen_count: int, options: BenchmarkOptions, defaults: BenchmarkDefaults
) -> int:
    """Both protocols then give the same pool at PAPER_MAX_RATIO, up to rounding."""
    size = min(defaults.max_pool_size, seen_count, int(unseen_count / PAPER_MAX_RATIO) or seen_count)
    return max(int(size * (1 - PAPER_MAX_RATIO)), 1) if options.protocol == "fixed-seen" else size


def _compute_pool_counts(pool_size: int, ratio: float, protocol: str) -> tuple[int, int]:
    """Return the numbers of seen and of unseen images in the pool."""
    if protocol == "fixed-pool":
        return pool_size - round(ratio * pool_size), round(ratio * pool_size)
    if ratio == 1:
        raise InputError("protocol='fixed-seen' keeps the seen images in the pool, so ratio must be below 1, got 1.")
    return pool_size, round(pool_size * ratio / (1 - ratio))
