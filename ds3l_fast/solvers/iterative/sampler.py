"""Batches as a function of the seed and the step, so a resumed run and every rank draw the same ones.

The host draws a block of steps at a time and uploads it once. A step's batches are then computed from one row of
that block by device operations alone, which a CUDA graph can capture.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds3l_fast.core.distributed import DistributedContext
from ds3l_fast.core.settings import Settings
from ds3l_fast.data.split import ImageDataset, copy_to_device
from ds3l_fast.solvers.iterative.batches import RawBatch
from ds3l_fast.solvers.iterative.transforms import ViewGenerator

# Shorter than a logging interval, so that most blocks are drawn while the device still has queued steps.
BLOCK_STEPS = 32


class StepRow(NamedTuple):
    """Views into one step's int64 row."""

    labeled_rows: Tensor  # [labeled_batch], into the labeled images' storage
    labels: Tensor  # [labeled_batch]
    rotated_rows: Tensor  # [labeled_batch], into the pool's storage
    outer_rows: Tensor  # [labeled_batch], into the outer images' storage
    outer_labels: Tensor  # [labeled_batch]
    strata: Tensor  # [unlabeled_batch] float64: element i is uniform in [i, i + 1)
    schedule: Tensor  # float64


class LabeledDistribution:
    """Samples each class in proportion to the square root of its size, so that a rare class is still learned."""

    def __init__(self, images: ImageDataset) -> None:
        self.images = images[images.targets.argsort(stable=True)]
        self._cdf = images.targets.bincount().double()[self.images.targets].rsqrt().cumsum(0).numpy()

    def draw_batch(self, rng: np.random.Generator, size: int) -> list[np.ndarray]:
        """Return the storage rows [size] and the labels [size] of a stratified sample."""
        indices = self._cdf[:-1].searchsorted(_draw_strata(rng, size) * (self._cdf[-1] / size), side="right")
        return [self.images.rows.numpy()[indices], self.images.targets.numpy()[indices]]


class BatchSampler:
    """Draws the batches of one training run.

    Args:
        settings: Provides the seed and the batch sizes.
        labeled: The labeled images.
        pool: The unlabeled images.
        random_counts: Uniform and normal numbers per image, for each kind of batch.
        like: Has the device and dtype of every batch.
        distributed: Each rank gets its shard of a batch.
        compute_schedule: Maps a step to the schedule values that are stored in its row.
        outer: The images of the outer loss, if they are not `labeled`.
        view_generator: Applies the caller's transforms, if any.
    """

    def __init__(
        self,
        settings: Settings,
        labeled: ImageDataset,
        pool: ImageDataset,
        random_counts: dict[str, dict[str, int]],
        like: Tensor,
        distributed: DistributedContext,
        compute_schedule: Callable[[int], Sequence[float]],
        outer: ImageDataset | None = None,
        view_generator: ViewGenerator | None = None,
    ) -> None:
        self._settings, self._random_counts, self._like, self._distributed = settings, random_counts, like, distributed
        self._labeled, self._pool = LabeledDistribution(labeled), pool
        self._outer = None if outer is None else LabeledDistribution(outer)
        self._compute_schedule, self._view_generator = compute_schedule, view_generator
        # Images that stream from host memory, or that the caller's transforms read, are indexed on the host.
        devices = {images.storage.device for images in (labeled, pool, outer or labeled)}
        self.is_resident = devices == {like.device} and view_generator is None
        self.index_device = like.device if self.is_resident else torch.device("cpu")
        self._pool_rows = pool.rows.to(self.index_device)
        self._generator = torch.cuda.default_generators[like.device.index] if like.is_cuda else torch.default_generator
        self._view_rng: np.random.Generator | None = None
        self._block: dict[int, tuple[int, Tensor]] = {}

    def begin_step(self, step: int) -> Tensor:
        """Seed the device's generator, which any random layer also uses, and return the row of `step`."""
        if step not in self._block:
            steps = range(step, step + BLOCK_STEPS)
            seeds, rows = zip(*map(self._draw_row, steps), strict=True)
            block = copy_to_device(torch.from_numpy(np.stack(rows)), self.index_device)
            self._block = dict(zip(steps, zip(seeds, block.unbind(), strict=True), strict=True))
        seed, row = self._block[step]
        self._generator.manual_seed(seed)
        self._view_rng = np.random.default_rng(seed) if self._view_generator else None
        return row

    def split_row(self, row: Tensor) -> StepRow:
        *index_columns, float_values = row.tensor_split([self._settings.labeled_batch * end for end in range(1, 6)])
        return StepRow(*index_columns, *float_values.view(torch.float64).tensor_split([self._settings.unlabeled_batch]))

    def sample_labeled(self, row: StepRow) -> tuple[RawBatch, Tensor]:
        """Return this rank's labeled batch and its labels."""
        return self._gather_labeled_batch(self._labeled.images, row.labeled_rows, row.labels)

    def sample_outer(self, row: StepRow) -> tuple[RawBatch, Tensor] | None:
        """Return this rank's outer batch and its labels, or None if the outer loss has no images of its own."""
        if self._outer is None:
            return None
        return self._gather_labeled_batch(self._outer.images, row.outer_rows, row.outer_labels)

    def sample_rotated(self, row: StepRow) -> RawBatch:
        return self._gather_batch("rotated", self._pool, row.rotated_rows)

    def sample_unlabeled(self, row: StepRow, cdf: Tensor) -> tuple[RawBatch, Tensor]:
        """Draw one image from each equal stratum of `cdf`, the pool's unnormalized cumulative distribution.

        Returns:
            This rank's batch, and the sorted pool indices of the global batch.
        """
        indices = torch.searchsorted(cdf[:-1], row.strata * (cdf[-1] / len(row.strata)), right=True)
        return self.gather_unlabeled(indices), copy_to_device(indices, self._like.device)

    def gather_unlabeled(self, indices: Tensor) -> RawBatch:
        """Return this rank's shard of the pool images at `indices` [N], which is on `index_device`."""
        return self._gather_batch("unlabeled", self._pool, self._pool_rows[indices])

    def _draw_row(self, step: int) -> tuple[int, np.ndarray]:
        settings = self._settings
        rng, size = np.random.default_rng([settings.seed, step + 1]), settings.labeled_batch
        seed = int(rng.integers(2**63))
        labeled = self._labeled.draw_batch(rng, size)
        rotated = rng.integers(len(self._pool), size=size) if settings.rotation else np.zeros(size, np.int64)
        float_values = np.concatenate([_draw_strata(rng, settings.unlabeled_batch), self._compute_schedule(step)])
        outer = self._outer.draw_batch(rng, size) if self._outer else labeled
        return seed, np.concatenate([*labeled, self._pool.rows.numpy()[rotated], *outer, float_values.view(np.int64)])

    def _gather_labeled_batch(self, images: ImageDataset, rows: Tensor, labels: Tensor) -> tuple[RawBatch, Tensor]:
        batch = self._gather_batch("labeled", images, rows)
        return batch, copy_to_device(self._distributed.shard_batch(labels), self._like.device)

    def _gather_batch(self, kind: str, images: ImageDataset, rows: Tensor) -> RawBatch:
        like, shard, counts = self._like, self._distributed.shard_batch, self._random_counts[kind]
        batch = images.storage.index_select(0, copy_to_device(shard(rows), images.storage.device))
        if self._view_generator and self._view_rng:
            seeds = shard(torch.from_numpy(self._view_rng.integers(2**32, size=len(rows)))).tolist()
            batch = self._view_generator.generate_views(batch, seeds, counts["weak_view"], counts["strong_view"])
        return RawBatch(
            images=copy_to_device(batch, like.device),
            uniform=shard(like.new_empty(len(rows), counts["uniform"]).uniform_()),
            normal=shard(like.new_empty(len(rows), counts["normal"]).normal_()),
        )


def _draw_strata(rng: np.random.Generator, count: int) -> np.ndarray:
    return np.arange(count) + rng.random(count)
