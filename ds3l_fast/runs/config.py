"""Merging options, writing config.json, and checking a resumed run against it."""

import math
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ds3l_fast.core.device import find_missing_build_tool
from ds3l_fast.core.settings import (
    AUTO_VALUES,
    BENCHMARK_SETTINGS,
    BUILTIN_DATASETS,
    CUSTOM_MODULE,
    DIRECTORY_SETTINGS,
    PATH_SETTINGS,
    RESUME_MUTABLE_SETTINGS,
    SUBSET_SETTINGS,
    TENSOR_SOURCE,
    Settings,
    validate_setting,
)
from ds3l_fast.data.split import Split
from ds3l_fast.models.architectures import is_builtin_architecture
from ds3l_fast.runs import migrations
from ds3l_fast.runs.directory import RESULT_FILES, remove_entries
from ds3l_fast.runs.run import Run
from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.files import write_json

# Values of path settings that are keywords and not paths.
PATH_KEYWORDS = {"source": (*BUILTIN_DATASETS, TENSOR_SOURCE), "init": ("pretrained", "random")}
# A resumed run may change a path, because the content is compared instead. It may not change from or to these values.
IMMUTABLE_KEYWORDS = {"source": {*BUILTIN_DATASETS}, "init": {"random"}}


def normalize_options(options: dict[str, Any]) -> dict[str, Any]:
    """Validate `options`, omit those that are None, and make paths absolute."""
    normalized = {}
    for name, raw_value in _split_labeled_paths(options).items():
        if raw_value is None:
            continue
        is_path_object = isinstance(raw_value, os.PathLike)
        value = validate_setting(name, os.fspath(raw_value) if is_path_object else raw_value)
        if name in (*PATH_SETTINGS, "init") and value and (is_path_object or value not in PATH_KEYWORDS.get(name, ())):
            value = _make_absolute(value)
        normalized[name] = tuple(map(_make_absolute, value)) if name == "sheets" else value
    return normalized


def _make_absolute(path: str) -> str:
    return os.path.abspath(Path(path).expanduser())  # noqa: PTH100 (Path.resolve would follow links)


def _split_labeled_paths(options: dict[str, Any]) -> dict[str, Any]:
    """Reduce a list in `labeled` to its directory or else its last table. The other tables move to `sheets`."""
    if not isinstance(options.get("labeled"), (list, tuple)):
        return options
    paths = list(validate_setting("sheets", options["labeled"]))
    directories = [path for path in paths if Path(path).expanduser().is_dir()]
    if len(directories) > 1:
        raise InputError(f"--labeled takes any number of tables but one directory, got {' and '.join(directories)}.")
    labeled = (directories or paths or [None])[-1]
    sheets = [path for path in paths if path != labeled] + list(validate_setting("sheets", options.get("sheets") or ()))
    return options | {"labeled": labeled, "sheets": sheets or options.get("sheets")}


def merge_options(saved_options: dict[str, Any], user_options: dict[str, Any]) -> dict[str, Any]:
    """Return `saved_options` overridden by `user_options`. A new source discards options specific to the old one.

    New `sheets` are added to the saved ones, unless `labeled` changes or they are empty.
    """
    if user_options.get("labeled", saved_options.get("labeled")) != saved_options.get("labeled"):
        saved_options = {name: value for name, value in saved_options.items() if name != "sheets"}
    saved_source = saved_options.get("source")
    source = user_options.get("source", saved_source)
    if not saved_source or source == saved_source:
        if new_sheets := user_options.get("sheets"):
            saved_sheets = [sheet for sheet in saved_options.get("sheets", ()) if sheet not in new_sheets]
            user_options = user_options | {"sheets": (*saved_sheets, *new_sheets)}
        return saved_options | user_options
    discarded = {*SUBSET_SETTINGS, "sheets"}
    are_directories = not {source, saved_source} & set(PATH_KEYWORDS["source"])
    if source in BUILTIN_DATASETS and saved_source in BUILTIN_DATASETS:
        discarded.add("seen_classes")
    elif not (are_directories and saved_options.get("seen_classes")):
        discarded.update(("ratio", *BENCHMARK_SETTINGS))
    if source in (*BUILTIN_DATASETS, TENSOR_SOURCE):
        discarded.update(DIRECTORY_SETTINGS)
    return {name: value for name, value in saved_options.items() if name not in discarded} | user_options


def check_inputs_not_overwritten(settings: Settings, run_directory: Path) -> None:
    """Raise InputError if an input in `settings`, such as a corrected scores.csv, is an output in `run_directory`."""
    output_paths = {(run_directory / name).resolve() for name in RESULT_FILES}
    inputs = [(name, getattr(settings, name)) for name in SUBSET_SETTINGS]
    for name, path in inputs + [("sheet", sheet) for sheet in settings.sheets]:
        if path and Path(path).resolve() in output_paths:
            raise InputError(f"This run would replace {path}, its own --{name}. Choose another --out.")


def fingerprint_split(split: Split) -> dict[str, Any]:
    """Return the `data` entry of config.json: the image count and the fingerprint of each subset of `split`."""
    return {
        name: {"images": len(subset), "fingerprint": subset.compute_fingerprint()}
        for name, subset in split.subsets.items()
    }


def write_config(
    run_directory: Path,
    settings: Settings,
    parameters: dict[str, Tensor],
    metadata: dict[str, Any],
    resumed_run: Run | None,
) -> None:
    """Write config.json.

    Args:
        run_directory: The destination.
        settings: The resolved settings.
        parameters: The model's initial parameters, whose norms are recorded.
        metadata: The entries `classes`, `data`, `objects`, `dropped`, `versions` and `hardware`.
        resumed_run: The run that is being resumed. If None, the files of any previous run are deleted first.
    """
    if resumed_run:
        metadata = metadata | {"dropped": resumed_run.dropped | metadata["dropped"]}
    else:
        remove_entries(run_directory, *RESULT_FILES)
    weight_norms = _compute_weight_norms(settings, parameters)
    config = {"format_version": migrations.FORMAT_VERSION, **asdict(settings), **metadata, **weight_norms}
    write_json(run_directory / "config.json", config)


def merge_resume_options(run: Run, user_options: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of `run`, updated by `user_options`.

    Raises:
        InputError: `user_options` changes a setting that must stay the same on resume.
    """
    saved = asdict(run.settings)
    options = {
        name: value
        for name, value in user_options.items()
        if AUTO_VALUES.get(name) != value and name not in run.dropped
    }
    if options.get("compile") == "on" and find_missing_build_tool(torch.device("cpu")):
        del options["compile"]  # the original run could not compile either
    differences = [
        f"{name} was {saved[name]!r} and is now {value!r}"
        for name, value in options.items()
        if value != saved[name]
        and (name not in RESUME_MUTABLE_SETTINGS or {value, saved[name]} & IMMUTABLE_KEYWORDS.get(name, set()))
    ]
    if differences:
        raise _make_resume_error(run, differences)
    return saved | options


def check_same_data(run: Run, split: Split, fingerprints: dict[str, Any]) -> None:
    """Raise InputError unless the classes of `split` and its `fingerprints` match those of `run`."""
    if migrations.has_index_ids(run.config):
        subsets = {name: replace(data, ids=np.arange(len(data)).astype(str)) for name, data in split.subsets.items()}
        fingerprints = fingerprint_split(split.replace_subsets(subsets))
    saved_fingerprints, differences = run.config["data"], []
    for subset in saved_fingerprints | fingerprints:
        saved, current = saved_fingerprints.get(subset, {}), fingerprints.get(subset, {})
        if saved != current:
            counts = f"{saved.get('images', 0):,} then, {current.get('images', 0):,} now"
            differences.append(f"the {subset} images have changed ({counts})")
    if split.classes != run.config["classes"]:
        differences.append("the classes have changed")
    if differences:
        raise _make_resume_error(run, differences + migrations.list_data_change_hints(run.config))


def check_same_weights(run: Run, settings: Settings, parameters: dict[str, Tensor]) -> None:
    """Raise InputError unless the frozen and the pretrained `parameters` match those that `run` started with."""
    for name, norm in _compute_weight_norms(settings, parameters).items():
        if run.config[name] is not None and not math.isclose(run.config[name], norm, rel_tol=1e-7):
            raise _make_resume_error(run, [f"the {name.replace('_', ' ')} have changed"])


def _compute_weight_norms(settings: Settings, parameters: dict[str, Tensor]) -> dict[str, float]:
    """Return L1 norms of the weights that no checkpoint holds. Unlike a checksum, a norm tolerates rounding."""
    norms = {name: float(tensor.detach().cpu().abs().sum(dtype=torch.float64)) for name, tensor in parameters.items()}
    frozen = [name for name, tensor in parameters.items() if name.startswith("frozen.") or not tensor.requires_grad]
    is_timm_model = settings.model != CUSTOM_MODULE and not is_builtin_architecture(settings.model)
    is_pretrained = is_timm_model and settings.init != "random"
    return {
        "frozen_weights": sum(norms[name] for name in frozen),
        "initial_weights": sum(norms.values()) if is_pretrained else 0.0,  # each model selection fit starts from them
    }


def _make_resume_error(run: Run, differences: list[str]) -> InputError:
    return InputError(f"Cannot resume {run.path}: {'; '.join(differences)}. Undo that, or choose another --out.")
