"""Converts the arguments of `train` to `Settings`, with all validation that does not need the data."""

from collections.abc import Collection
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from ds3l_fast.core.settings import (
    BUILTIN_DATASETS,
    CLOSED_FORM_SETTINGS,
    CUSTOM_MODULE,
    DEFAULT_BACKBONE,
    DIRECTORY_SETTINGS,
    SUBSET_SETTINGS,
    TENSOR_SOURCE,
    Settings,
)
from ds3l_fast.data.split import Split
from ds3l_fast.models.architectures import is_builtin_architecture
from ds3l_fast.models.timm_backbone import validate_timm_name
from ds3l_fast.runs.config import merge_options, normalize_options
from ds3l_fast.runs.directory import read_pending_options
from ds3l_fast.runs.run import Run, extract_settings, read_config
from ds3l_fast.solvers import presets
from ds3l_fast.solvers.applicability import check_options_apply
from ds3l_fast.solvers.iterative.methods import import_method
from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.resource_limits import limit_thread_count

MIN_BATCH_SIZE_PER_RANK = 2


def collect_options(
    options: dict[str, Any], config: str | Path | None, out: str | Path | None, resume: bool, overwrite: bool
) -> tuple[dict[str, Any], Run | None]:
    """Merge the sources of options: `options` overrides `config`, which overrides an interrupted request in `out`.

    Returns:
        The merged options, and the run in `out` if `resume` is true and that run has started.
    """
    saved_config, user_options = read_config(Path(config)) if config else {}, normalize_options(options)
    config_options = normalize_options(extract_settings(saved_config))
    if "format_version" in saved_config:
        config_options = _select_inherited_options(config_options, user_options)
    if "base" in user_options:
        import_method(user_options["base"])
    merged = merge_options(config_options, user_options)
    if resume and overwrite:
        raise InputError("Pass --resume or --overwrite, not both.")
    if (resume or overwrite) and out is None:
        raise InputError(f"--{'resume' if resume else 'overwrite'} requires --out, the run directory.")
    if not (resume and out):
        return merged, None
    merged = merge_options(read_pending_options(Path(out)), merged)
    if (Path(out) / "config.json").exists():
        previous_run = Run(out)
        device = previous_run.settings.device
        return {"device": device if _is_device_available(device) else "auto"} | merged, previous_run
    if not merged.get("source"):
        raise InputError(f"No run has begun in {out}. Repeat the full command, including its SOURCE.")
    return merged, None


def _select_inherited_options(run_options: dict[str, Any], user_options: dict[str, Any]) -> dict[str, Any]:
    """Return those `run_options`, from a run's config.json, that carry over to a new run with `user_options`."""
    preset = run_options.get("preset", Settings.preset)
    if user_options.get("preset", preset) != preset:
        raise InputError(
            f"preset={user_options['preset']!r} would have no effect, because --config supplies every setting of a run "
            f"with preset={preset!r}. Omit one of them."
        )
    if "exact" not in (run_options.get("solver"), user_options.get("solver")):
        return run_options
    # The closed-form solver ignores the training settings, so their saved values were never chosen, or do not apply.
    names = CLOSED_FORM_SETTINGS | ({"base"} if run_options.get("base") == "supervised" else set())
    if is_builtin_architecture(model := user_options.get("model", DEFAULT_BACKBONE)) or model == CUSTOM_MODULE:
        names -= {"solver", "finetune", "init"}
    if user_options.get("finetune") or presets.requires_iterative_solver(user_options):
        names -= {"solver"}
    return {name: value for name, value in run_options.items() if name in names}


def list_explicit_names(options: dict[str, Any], config: str | Path | None) -> set[str]:
    """Return the names of the settings that the user chose: in `options`, or in a `config` that no run wrote."""
    saved_config = read_config(Path(config)) if config else {}
    config_options = {} if "format_version" in saved_config else extract_settings(saved_config)
    return {name for name, value in (*config_options.items(), *options.items()) if value is not None}


def resolve_and_validate(
    options: dict[str, Any], split: Split | None, world_size: int, explicit_names: Collection[str] = ()
) -> Settings:
    """Return the settings for `options`. `split` is the caller's own data, if any.

    Raises:
        InputError: The options are invalid, one of `explicit_names` would have no effect, or a batch cannot be
            sharded over `world_size` ranks.
    """
    if not options.get("source"):
        raise InputError(
            f"Name a SOURCE: {', '.join(BUILTIN_DATASETS)}, or a directory of images (. for the current one)."
        )
    if split is None and options["source"] == TENSOR_SOURCE:
        raise InputError(
            f"source={TENSOR_SOURCE!r} marks a run on a Split: pass that Split to train() in Python. "
            f"For a directory of that name, write ./{TENSOR_SOURCE}."
        )
    input_shape = split.labeled.shape if split else None
    settings = presets.resolve_settings(options, input_shape)
    if settings.source in (*BUILTIN_DATASETS, TENSOR_SOURCE):
        if subset := next((name for name in SUBSET_SETTINGS if getattr(settings, name)), None):
            raise InputError(f"--{subset} needs a directory as SOURCE, got {settings.source!r}.")
        if name := next((name for name in DIRECTORY_SETTINGS if getattr(settings, name)), None):
            raise InputError(f"{name} needs a directory as SOURCE, got {settings.source!r}.")
    if settings.model != CUSTOM_MODULE and not is_builtin_architecture(settings.model):
        validate_timm_name(settings.model)
    if settings.weights == "oracle" and split is not None and split.seen is None:
        raise InputError(
            "weights='oracle' requires Split.seen. Pass true_classes to Split.from_tensors or from_datasets."
        )
    check_options_apply(options, explicit_names, input_shape)
    if settings.tensorboard and find_spec("tensorboard") is None:
        raise InputError("--tensorboard needs the tensorboard package: pip install tensorboard")
    for name, size in {"labeled_batch": settings.labeled_batch, "unlabeled_batch": settings.unlabeled_batch}.items():
        if settings.solver_traits.is_iterative and (size % world_size or size < MIN_BATCH_SIZE_PER_RANK * world_size):
            raise InputError(
                f"{name} must be a multiple of the number of ranks ({world_size}) and at least "
                f"{MIN_BATCH_SIZE_PER_RANK * world_size}, got {size}."
            )
    return replace(settings, threads=settings.threads or limit_thread_count(torch.get_num_threads()))


def _is_device_available(device: str) -> bool:
    if device == "mps":
        return torch.backends.mps.is_available()
    return not device.startswith("cuda") or int(device.partition(":")[2] or 0) < torch.cuda.device_count()
