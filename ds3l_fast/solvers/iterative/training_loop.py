"""The training loop of one fit: logging, checkpoints, and stopping on a signal."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ds3l_fast.core.logging import logger
from ds3l_fast.core.progress import track_progress
from ds3l_fast.core.timing import measure_phase
from ds3l_fast.meta.state import METRIC_SUM_NAMES
from ds3l_fast.models.classifier import NeuralClassifier
from ds3l_fast.solvers.iterative import monitoring
from ds3l_fast.solvers.iterative.checkpoints import CheckpointManager
from ds3l_fast.solvers.iterative.monitoring import MetricsLog, MetricsRecord
from ds3l_fast.solvers.iterative.trainer import Trainer, WeightFunction
from ds3l_fast.standalone.errors import Ds3lError, TrainingInterrupted

CHECKPOINT_SECONDS = 60  # the interval if checkpoint_every=0
MAX_STOP_POLL_STEPS = 50  # ranks exchange stop requests at least this often


class TrainingResult(NamedTuple):
    model: NeuralClassifier
    weight_function: WeightFunction
    resumed_from_step: int


@measure_phase("steps")
def run_training_loop(
    trainer: Trainer, label: str, checkpoints: CheckpointManager, metrics_log: MetricsLog, log_warnings: bool
) -> TrainingResult:
    """Train to the last step, from a checkpoint if one exists.

    Args:
        trainer: Must be at step 0.
        label: The text of the progress bar.
        checkpoints: This fit's checkpoint files.
        metrics_log: Receives one record per logging step.
        log_warnings: Log this fit's training warnings as those of the run.

    Raises:
        TrainingInterrupted: SIGINT or SIGTERM was received, and a checkpoint was saved.
        Ds3lError: Too many consecutive steps were not finite.
    """
    settings = trainer.settings
    _resume_from_checkpoint(trainer, checkpoints, metrics_log)
    resumed_from_step, last_save_time = trainer.step, time.monotonic()
    warmup = ("supervised warm-up", settings.first_pool_step) if trainer.uses_pool else None
    is_cuda = trainer.state.metric_sums.is_cuda
    with track_progress(label, settings.steps, "steps", warmup) as show_progress, _defer_stop_signals() as signals:
        while trainer.step < settings.steps:
            trainer.train_step()
            is_last_step = trainer.step == settings.steps
            is_logging_step = is_last_step or trainer.step % trainer.log_every == 0
            if is_logging_step or not is_cuda:  # reading a CUDA tensor is a host sync
                _check_dropped_steps(trainer)
                show_progress(trainer.step, metrics_log.format_latest_record())
            if is_logging_step:
                metrics_log.append_record(_pop_metrics_record(trainer, metrics_log.history))
                for message in monitoring.find_current_warnings(metrics_log.history, settings) if log_warnings else ():
                    logger.warning(message)
            should_stop = _is_stop_requested(trainer, signals)
            if settings.checkpoint_every:
                is_save_due = trainer.step % settings.checkpoint_every == 0
            else:
                is_save_due = time.monotonic() - last_save_time > CHECKPOINT_SECONDS
            if trainer.distributed.is_main_process and (is_save_due or is_last_step or should_stop):
                _save_checkpoint(trainer, checkpoints, metrics_log)
                last_save_time = time.monotonic()
            if should_stop:
                raise TrainingInterrupted(f"Stopped and saved at step {trainer.step:,}.")
    if log_warnings:  # including those from before a resume
        for message in monitoring.collect_all_warnings(metrics_log.history, settings):
            logger.warning(message)
    return TrainingResult(trainer.build_classifier(), trainer.build_weight_function(), resumed_from_step)


def _save_checkpoint(trainer: Trainer, checkpoints: CheckpointManager, metrics_log: MetricsLog) -> None:
    dropped_count = int(trainer.dropped_steps.consecutive_count)
    metadata = {"step": trainer.step, "history": metrics_log.history, "dropped_in_a_row": dropped_count}
    checkpoints.save(trainer.state_dict(), metadata)


def _resume_from_checkpoint(trainer: Trainer, checkpoints: CheckpointManager, metrics_log: MetricsLog) -> None:
    history = []
    if checkpoint := trainer.distributed.run_on_main_process(checkpoints.load):
        tensors, metadata = checkpoint
        trainer.load_state_dict(metadata["step"], tensors)
        trainer.dropped_steps.consecutive_count.fill_(metadata.get("dropped_in_a_row", 0))  # an optional key
        history = metadata["history"]
    metrics_log.restore_history(history)


def _check_dropped_steps(trainer: Trainer) -> None:
    dropped_count, settings = int(trainer.dropped_steps.max_consecutive_count), trainer.settings
    ends_non_finite = trainer.step == settings.steps and not trainer.state.finite_step_count
    if dropped_count < monitoring.MAX_CONSECUTIVE_DROPPED_STEPS and not ends_non_finite:
        return
    if dropped_count == trainer.step and settings.lr <= 1:
        hint = "It began at the first step, so the likely cause is the model or the scale of its inputs."
    else:
        hint = f"The likely cause is too high a learning rate (lr={settings.lr:g}). Lower it with --set lr=VALUE."
    raise Ds3lError(
        f"The loss or its gradient was not finite for {dropped_count} consecutive steps. "
        f"None of them changed the saved state. {hint}"
    )


def _pop_metrics_record(trainer: Trainer, history: list[MetricsRecord]) -> MetricsRecord:
    """Return the mean metrics since the last record of `history`, and reset their sums."""
    sums = dict(zip(METRIC_SUM_NAMES, trainer.state.metric_sums.tolist(), strict=True))
    finite_count = sums.pop("steps")
    trainer.state.metric_sums.zero_()
    trainer.dropped_steps.reset_baseline()
    previous_step = history[-1]["step"] if history else 0
    record: MetricsRecord = {"step": trainer.step, "dropped_steps": trainer.step - previous_step - round(finite_count)}
    if finite_count:
        used_pool = trainer.uses_pool and previous_step >= trainer.settings.first_pool_step
        record |= {name: total / finite_count for name, total in sums.items() if used_pool or name == "labeled_loss"}
    return record


def _is_stop_requested(trainer: Trainer, signals: list[int]) -> bool:
    """Return whether any rank has received a signal. All ranks get the same result at the same step."""
    if trainer.distributed.world_size == 1:
        return bool(signals)
    if trainer.step % min(trainer.log_every, MAX_STOP_POLL_STEPS):
        return False
    return bool(trainer.distributed.all_reduce_mean(trainer.state.metric_sums.new_tensor(len(signals))))


@contextmanager
def _defer_stop_signals() -> Iterator[list[int]]:
    """Yield a list that collects SIGINT and SIGTERM, so that a step can finish. A second SIGINT raises at once."""
    received: list[int] = []

    def record_signal(signal_number: int, _: object) -> None:
        if signal_number == signal.SIGINT and signal_number in received:
            raise KeyboardInterrupt
        received.append(signal_number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = {number: signal.signal(number, record_signal) for number in signal_numbers}
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
