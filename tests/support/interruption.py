"""Interrupts a training run at a chosen step."""

import signal
from itertools import count

import pytest

from ds3l_fast import train
from ds3l_fast.solvers.iterative.trainer import Trainer
from ds3l_fast.standalone.errors import TrainingInterrupted


def interrupt_training(source, out, at_step=11, signal_number=signal.SIGTERM, **options):
    """Start training, and raise `signal_number` during step `at_step`, counted from 1."""
    train_step, step_numbers = Trainer.train_step, count(1)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(TrainingInterrupted, match="--resume"):
        patch.setattr(
            Trainer,
            "train_step",
            lambda self: (train_step(self), next(step_numbers) == at_step and signal.raise_signal(signal_number)),
        )
        train(source, out=out, **options)
