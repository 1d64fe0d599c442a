"""All handling of earlier run formats. Each file is migrated in memory as it is read, and never rewritten.

Format 1 has no embedding table, clusters or duplicates, and has other tensor names.
Format 2 has no calibrated confidence and no pool reference, and has another closed-form model.

This module does not import torch. The models of earlier formats are in `legacy_models`.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from ds3l_fast.core.formatting import quote_path
from ds3l_fast.core.settings import BUILTIN_DATASETS, LEGACY_DEFAULTS, TENSOR_SOURCE
from ds3l_fast.standalone.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 3

# Current names of the dot-separated components of format 1's checkpoint keys.
FORMAT_1_CHECKPOINT_NAMES = {
    "gate": "weight_net",
    "first": "momentum",
    "second": "second_moment",
    "score": "seen_score",
    "hint": "graph_target",
}
# Format 1 saved these scalars as the vector `neighbour_graph.limits`.
FORMAT_1_THRESHOLD_NAMES = ("least_log_mass", "least_closeness", "closeness_spread")


def migrate_config(config: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return `config`, the content of the run's file `path`, with missing keys added. `format_version` is unchanged.

    If a setting's current default differs from the behavior before it existed, the run gets the earlier value.
    A weight norm of None was not recorded.

    Raises:
        InputError: This release does not know the format version.
    """
    version = config["format_version"]
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(f"{path} has format_version={version}; this ds3l reads up to {FORMAT_VERSION}. Upgrade ds3l.")
    metadata: dict[str, Any] = {"dropped": {}, "objects": {}, "frozen_weights": None, "initial_weights": None}
    return _add_defaults(config, LEGACY_DEFAULTS | metadata)


def migrate_result(result: dict[str, Any]) -> dict[str, Any]:
    """Return `result`, the content of result.json, with all current keys. A metric that was not computed is None."""
    return _add_defaults(
        result,
        {
            # Added in format 2.
            "test_sorted_right": None,
            "test_seen_rejected": None,
            "test_unseen_rejected": None,
            "duplicate_images": 0,
            "groups": [],
            "doubts": [],
            "label_issues": 0,
            # Added in format 3.
            "pool_accuracy": None,
            "phase_seconds": {},
        },
    )


def migrate_scores(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the `rows` of scores.csv with all current columns but `outcome`, which is derived on reading."""
    for row in rows:
        row.setdefault("group", "")  # added in format 2
        row.setdefault("duplicate_of", "")
    return rows


def migrate_model_tensors(tensors: "dict[str, Tensor]") -> "dict[str, Tensor]":
    """Return the `tensors` of model.safetensors under their current names."""
    tensors = dict(tensors)
    if (thresholds := tensors.pop("neighbour_graph.limits", None)) is not None:
        for name, value in zip(FORMAT_1_THRESHOLD_NAMES, thresholds, strict=True):
            tensors[f"neighbour_graph.{name}"] = value.clone()  # torch.export warns about views of one storage
    return tensors


def migrate_model_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return the `metadata` of model.safetensors with the values that format 1 left implicit."""
    return _add_defaults(metadata, {"white_levels": {}, "embedding_layer": "last declared"})


def migrate_checkpoint_tensors(tensors: "dict[str, Tensor]") -> "dict[str, Tensor]":
    """Return the `tensors` of a checkpoint under their current names.

    This does not depend on `format_version`, because resuming updates config.json before it replaces a checkpoint.
    """
    return {
        ".".join(FORMAT_1_CHECKPOINT_NAMES.get(component, component) for component in name.split(".")): tensor
        for name, tensor in tensors.items()
    }


def has_legacy_model(config: dict[str, Any]) -> bool:
    """Return whether the finished run with `config` has a model that only `legacy_models` can evaluate."""
    return config["format_version"] < 3


def predates_embedding_table(config: dict[str, Any]) -> bool:
    """Return whether the finished run with `config` is of a format without pile.safetensors."""
    return config["format_version"] < 2


def has_index_ids(config: dict[str, Any]) -> bool:
    """Return whether the fingerprints in `config` are of tensors whose ids were their indices, in every subset."""
    return config["format_version"] < 3 and config["source"] == TENSOR_SOURCE


def make_retrain_error(run_directory: Path, missing_content: str, hint: str = "") -> InputError:
    """Return the error for a command that needs `missing_content`, which the format of `run_directory` lacks.

    `hint` is a sentence that offers an alternative to training again.
    """
    return InputError(
        f"{run_directory} is from an older ds3l, which saved no {missing_content}. {hint + ' ' if hint else ''}"
        f"To train it again, run: ds3l train --config {quote_path(run_directory / 'config.json')}"
    )


def list_data_change_hints(config: dict[str, Any]) -> list[str]:
    """Return the reasons why unchanged files may not match the fingerprints in `config`."""
    if config["format_version"] == 1 and config["source"] not in (*BUILTIN_DATASETS, TENSOR_SOURCE):
        return ["if no file has changed, the older ds3l that started this run skipped or misread some files"]
    return []


def _add_defaults(values: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Like `defaults | values`, but the keys of `values` stay first and in order."""
    return values | {name: default for name, default in defaults.items() if name not in values}
