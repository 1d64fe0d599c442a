"""Collective operations for data-parallel training. With a single process, each is a no-op."""

import atexit
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_OWNED_GROUPS: list[Any] = []  # a group that the caller initialized is not destroyed here


@dataclass(frozen=True)
class DistributedContext:
    """This process's position in the default process group. Every rank must call each collective."""

    rank: int = 0
    world_size: int = 1

    @classmethod
    @contextmanager
    def join_process_group(cls, device: torch.device) -> Iterator["DistributedContext"]:
        """Yield the context of the process group that torchrun describes, or of a single process."""
        if int(os.environ.get("WORLD_SIZE", "1")) == 1:
            yield cls()
            return
        if not dist.is_initialized():
            # The long timeout lets the other ranks wait while rank 0 decodes images or builds the kNN graph.
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=6))
            _OWNED_GROUPS.append(dist.group.WORLD)
        # destroy_process_group() blocks until all ranks call it. After an exception the other ranks are blocked in a
        # collective, so the atexit handler is registered only on success, and torchrun terminates the other ranks.
        atexit.unregister(_destroy_process_group)
        yield cls(dist.get_rank(), dist.get_world_size())
        atexit.register(_destroy_process_group)

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def shard_batch(self, batch: Tensor) -> Tensor:
        """Return this rank's shard of the global `batch`: every `world_size`-th row."""
        return batch if self.world_size == 1 else batch[self.rank :: self.world_size].contiguous()

    def all_gather_batch(self, shard: Tensor) -> Tensor:
        """Return the global batch from each rank's `shard`. The inverse of `shard_batch`."""
        if self.world_size == 1:
            return shard
        shards = [torch.empty_like(shard, memory_format=torch.contiguous_format) for _ in range(self.world_size)]
        dist.all_gather(shards, shard.contiguous())
        return torch.stack(shards, 1).flatten(0, 1)

    def all_reduce_mean(self, tensor: Tensor) -> Tensor:
        if self.world_size == 1:
            return tensor
        mean = tensor / self.world_size
        dist.all_reduce(mean)
        return mean

    def run_on_main_process[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 only, and return its result on every rank."""
        objects: list[Any] = [function() if self.is_main_process else None]
        if self.world_size > 1:
            dist.broadcast_object_list(objects)
        return objects[0]

    def all_gather_object[T](self, value: T) -> list[T]:
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def all_gather_dict[K, T](self, local_entries: dict[K, T]) -> dict[K, T]:
        """Return the union of each rank's `local_entries`. For a duplicate key, the highest rank's value is used."""
        return {key: value for entries in self.all_gather_object(local_entries) for key, value in entries.items()}


def _destroy_process_group() -> None:
    has_crashed = hasattr(sys, "last_value")  # an uncaught exception in the caller's code, after the block
    if dist.group.WORLD in _OWNED_GROUPS and not has_crashed:
        dist.destroy_process_group()


SINGLE_PROCESS = DistributedContext()
