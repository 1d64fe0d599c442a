"""Training metrics: the log, the count of non-finite steps, and warnings about degenerate training."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ds3l_fast.core.settings import Settings
from ds3l_fast.solvers.base import MetricsCallback
from ds3l_fast.standalone.files import write_text

MetricsRecord = dict[str, Any]  # one line of metrics.jsonl

WARNING_WINDOW = 5  # the number of consecutive logging steps at which a condition must hold
MIN_WEIGHT_STD = 1e-3
MIN_WEIGHT_MEAN = 1e-2
MAX_CONSECUTIVE_DROPPED_STEPS = 20


class MetricsLog:
    """Keeps the logged records in `history`.

    Args:
        path: A JSON Lines file that also receives them, or None.
        tensorboard: Also write TensorBoard events, in a directory next to `path`.
        callback: Is called with a copy of each new record.
    """

    def __init__(
        self, path: Path | None = None, tensorboard: bool = False, callback: MetricsCallback | None = None
    ) -> None:
        self._path, self._use_tensorboard, self._callback = path, tensorboard, callback
        self._summary_writer: Any = None
        self.history: list[MetricsRecord] = []

    def restore_history(self, history: list[MetricsRecord]) -> None:
        """Start from a checkpoint's `history`, which discards the records that were logged after that checkpoint."""
        self.history = history
        if self._path is None:
            return
        write_text(self._path, "".join(json.dumps(record) + "\n" for record in history))
        if self._use_tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            step = history[-1]["step"] if history else 0
            self._summary_writer = SummaryWriter(self._path.with_name("tensorboard"), purge_step=step + 1)

    def append_record(self, record: MetricsRecord) -> None:
        self.history.append(record)
        if self._path is not None:
            with self._path.open("a") as file:
                file.write(json.dumps(record) + "\n")
        if self._summary_writer is not None:
            for name in record.keys() - {"step"}:
                self._summary_writer.add_scalar(name, record[name], record["step"])
        if self._callback is not None:
            self._callback(dict(record))

    def format_latest_record(self) -> str:
        labels = {"labeled_loss": "loss", "weight_mean": "mean weight"}
        record = self.history[-1] if self.history else {}
        return "  ".join(f"{label} {record[name]:.3f}" for name, label in labels.items() if name in record)

    def close(self) -> None:
        if self._summary_writer is not None:
            self._summary_writer.close()


class DroppedStepCounter:
    """Counts consecutive non-finite steps on the device, so that no step needs a host sync.

    Args:
        finite_step_count: [], a view of the number of committed steps since the last logging step.
    """

    def __init__(self, finite_step_count: Tensor) -> None:
        self._finite_step_count, self._baseline = finite_step_count, finite_step_count.clone()
        self.consecutive_count = torch.zeros_like(finite_step_count)
        self.max_consecutive_count = torch.zeros_like(finite_step_count)

    def count_step(self) -> None:
        self.consecutive_count.add_(1).mul_(self._finite_step_count == self._baseline)
        self.max_consecutive_count.clamp_(min=self.consecutive_count)
        self.reset_baseline()

    def reset_baseline(self) -> None:
        """Call this after anything other than a step has changed `finite_step_count`."""
        self._baseline.copy_(self._finite_step_count)


def find_current_warnings(history: list[MetricsRecord], settings: Settings) -> list[str]:
    """Return the warnings for the last WARNING_WINDOW records of `history`.

    Only the second half of the semi-supervised steps is considered, so that the weight net has had time to train.
    """
    midpoint = (settings.first_pool_step + settings.steps) / 2
    window = [record for record in history[-WARNING_WINDOW:] if record["step"] >= midpoint]
    if sum("unlabeled_loss" in record for record in window) < WARNING_WINDOW:
        return []
    messages = []
    if settings.learns_weights:
        if all(record["weight_mean"] < MIN_WEIGHT_MEAN for record in window):
            messages.append("The weights have collapsed to zero: the pool may contain no image of a labeled class.")
        elif all(record["weight_spread"] < MIN_WEIGHT_STD for record in window):
            messages.append(
                "The weights are flat: all pool images get the same weight, which is right only with no unseen class."
            )
    if all(record["unlabeled_loss"] == 0 for record in window):
        messages.append(
            "The unsupervised loss stays at zero, so the pool has no effect. "
            f"Try a value below threshold={settings.threshold:g}."
        )
    return messages


def collect_all_warnings(history: list[MetricsRecord], settings: Settings) -> list[str]:
    """Return the distinct warnings of every logging step in `history`, and one for dropped steps."""
    messages = [
        message for end in range(len(history)) for message in find_current_warnings(history[: end + 1], settings)
    ]
    if dropped_count := sum(record["dropped_steps"] for record in history):
        messages.append(
            f"{dropped_count:,} of {settings.steps:,} steps were dropped because their loss or gradient was not finite."
        )
    return list(dict.fromkeys(messages))
