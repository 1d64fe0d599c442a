"""Count the TFLOP of the matrix products and convolutions in a whole CIFAR-10 run.

Usage: python -m ds3l_fast.bench.studies.speed.flops [name=value ...]
"""

import argparse
from collections import Counter
from collections.abc import Callable

import torch
from torch.utils.flop_counter import FlopCounterMode

from ds3l_fast.bench import workload
from ds3l_fast.core.settings import SettingOverrides, parse_assignments
from ds3l_fast.models import scoring
from ds3l_fast.solvers import presets

LABELED_COUNT, POOL_SIZE, TEST_COUNT, CALIBRATION_COUNT = 2400, 20_000, 6000, 1280


def _count_flops(function: Callable[[], object]) -> int:
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def count_run_teraflops(options: SettingOverrides) -> float:
    """Return the TFLOP of all training steps and inference passes under `options`, by running one of each kind."""
    settings = presets.resolve_settings({"source": "cifar10", "compile": "off", "precision": "float32"} | options)
    split = workload.make_synthetic_split((3, 32, 32), 6, pool_size=8)
    trainer = workload.make_trainer(settings, split, torch.device("cpu"))
    trainer.initialize_engine()
    step_flops = 0
    for flags, step_count in Counter(map(trainer.get_step_flags, range(settings.steps))).items():
        inputs = trainer.sample_step_inputs(0, flags)[0]
        trainer.engine.train_step(trainer.state, inputs, flags)  # the first call traces
        step_flops += step_count * _count_flops(lambda: trainer.engine.train_step(trainer.state, inputs, flags))  # noqa: B023
    flops_per_image = _count_flops(lambda: scoring.predict_probabilities(trainer.classifier, split.pool)) / len(
        split.pool
    )
    image_count = (
        (len(trainer.graph_refresh_steps) + 1) * (CALIBRATION_COUNT + LABELED_COUNT + POOL_SIZE)
        + LABELED_COUNT
        + 2 * TEST_COUNT
    )
    return (step_flops + image_count * flops_per_image) / 1e12


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="name=value")
    print(f"{count_run_teraflops(parse_assignments(parser.parse_args().settings)):.1f}")
