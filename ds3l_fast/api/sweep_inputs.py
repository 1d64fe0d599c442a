"""A sweep's data and module: validates them before any run starts, and against the runs that it would reuse."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from ds3l_fast.core.logging import log_scope
from ds3l_fast.core.settings import BUILTIN_DATASETS, Settings
from ds3l_fast.data.benchmark_directory import draw_benchmark_layout, find_class_root
from ds3l_fast.runs.config import check_same_data, fingerprint_split
from ds3l_fast.runs.object_signatures import describe_objects
from ds3l_fast.runs.run import Run
from ds3l_fast.solvers.split_loading import load_split
from ds3l_fast.standalone.errors import InputError, summarize_error

ModuleFactory = Callable[[], nn.Module]


def make_module_factory(model: object) -> ModuleFactory | None:
    """Return a factory for the argument `model` of `sweep`, or None if it is a name or None."""
    if model is None or isinstance(model, str):
        return None
    if isinstance(model, nn.Module):
        return lambda: model  # `train` copies it
    if not callable(model):
        raise InputError(f"model must be a name, an nn.Module or a function that returns one, got {model!r}.")
    return model


def build_module(factory: ModuleFactory | None, seed: int) -> nn.Module | None:
    """Call `factory` with torch's CPU generator seeded by `seed`, so that all methods start from the same weights."""
    if factory is None:
        return None
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        try:
            module = factory()
        except TypeError as error:
            raise InputError(f"model() is called with no arguments, and raised: {summarize_error(error)}") from error
    if not isinstance(module, nn.Module):
        raise InputError(f"model() must return an nn.Module, got {type(module).__name__}.")
    return module


def check_data_available(settings: Settings, ratios: Sequence[float], output_directory: Path) -> None:
    """Raise InputError unless the source has enough images for all `ratios`, and excludes `output_directory`."""
    is_builtin = settings.source in BUILTIN_DATASETS
    for ratio in {min(ratios), max(ratios)}:
        if is_builtin:
            load_split(replace(settings, ratio=ratio))
        else:
            with log_scope(quiet=True):  # each run records the warnings about the directory
                draw_benchmark_layout(replace(settings, ratio=ratio))
    if not is_builtin and output_directory.resolve().is_relative_to((root := find_class_root(settings)).resolve()):
        raise InputError(f"The figures in {output_directory} would become a class of {root}. Choose another --out.")


def check_same_inputs(runs: list[Run], settings: Settings, factory: ModuleFactory | None) -> None:
    """Raise InputError unless the started `runs` have the module from `factory`, and the images of `settings`."""
    if runs and settings.source not in BUILTIN_DATASETS:  # adding or removing a file changes the split of every run
        split = load_split(replace(settings, ratio=runs[0].settings.ratio, seed=runs[0].settings.seed))
        check_same_data(runs[0], split, fingerprint_split(split))
    if factory is None:
        return
    for seed in {run.settings.seed for run in runs}:
        first, second = (describe_objects({"model": build_module(factory, seed)})["model"] for _ in range(2))
        for run in (run for run in runs if run.settings.seed == seed):
            saved = run.config["objects"].get("model", {})
            # A value is compared only if `factory` reproduces it, which it does not if it draws from NumPy.
            if key := next((key for key in first if saved.get(key) != first[key] == second[key]), None):
                raise InputError(
                    f"{run.path} trained a different module: {key} was {saved.get(key)} and is now {first[key]}. "
                    "Choose another --out."
                )
