"""Validates and converts the arguments of `Split.from_tensors`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ds3l_fast.core.labels import UNSEEN
from ds3l_fast.standalone.errors import InputError

SUBSET_BY_ARGUMENT = {"labeled": "labeled", "unlabeled": "pool", "val": "val", "test": "test"}


def convert_subset(name: str, inputs: Any, labels: Any) -> tuple[Tensor, Tensor | None]:
    """Return the `inputs` and the `labels` (or None) of the subset `name` as tensors, or raise InputError."""
    try:
        inputs, labels = torch.as_tensor(inputs).detach(), None if labels is None else torch.as_tensor(labels).cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The {name} inputs and labels must be numbers; name the classes with classes=.") from error
    shape = list(inputs.shape)
    if inputs.ndim == 4 and shape[3] in (1, 3) and shape[1] > 4:
        raise InputError(f"The {name} inputs of shape {shape} seem to be [N, H, W, C]. Permute them to [N, C, H, W].")
    if not 2 <= inputs.ndim <= 5 or not inputs.numel():
        raise InputError(
            f"The {name} inputs must be [N, features], [N, C, L], [N, C, H, W] or [N, C, D, H, W], and not empty; "
            f"got {shape}."
        )
    if inputs.dtype != torch.uint8 and not (inputs.is_floating_point() and inputs.isfinite().all()):
        actual = "NaN or infinity" if inputs.is_floating_point() else inputs.dtype
        raise InputError(f"The {name} inputs must be uint8 or finite floats, got {actual}.")
    if labels is None:
        return inputs, None
    if labels.shape != (len(inputs),) or labels.is_floating_point():
        actual = f"shape {list(labels.shape)} and {labels.dtype}"
        raise InputError(f"The {name} labels must be {len(inputs)} integers, got {actual}.")
    labels = labels.long()
    if len(invalid := labels[(labels < 0) & ((labels != UNSEEN) | (name == "labeled"))]):
        raise InputError(f"The {name} labels must be non-negative, got {int(invalid.min())}.")
    return inputs, labels


def format_default_ids(name: str, indices: Sequence[int]) -> list[str]:
    """Return ids for `indices` of the subset `name`: the index in the pool, and "<name>/<index>" elsewhere."""
    prefix = "" if name == "pool" else f"{name}/"
    return [f"{prefix}{index}" for index in indices]


def resolve_ids(ids: Mapping[str, Sequence[Any]], sizes: dict[str, int]) -> dict[str, np.ndarray]:
    """Return the ids of each subset in `sizes`: those in `ids`, which is keyed by argument name, or the defaults.

    Raises:
        InputError: `ids` has an unknown key or a wrong length, or two labeled or pool inputs share an id.
    """
    valid_keys = [argument for argument, name in SUBSET_BY_ARGUMENT.items() if name in sizes]
    if not isinstance(ids, Mapping) or ids.keys() - valid_keys:
        actual = list(ids) if isinstance(ids, Mapping) else type(ids).__name__
        raise InputError(f"ids must be a dict whose keys are among {valid_keys}, got {actual}.")
    resolved = {name: format_default_ids(name, range(size)) for name, size in sizes.items()}
    for argument, values in ids.items():
        name = SUBSET_BY_ARGUMENT[argument]
        resolved[name] = [str(value) for value in convert_to_list(f"ids[{argument!r}]", values, sizes[name])]
    duplicate_id, count = Counter(resolved["labeled"] + resolved["pool"]).most_common(1)[0]
    if count > 1:
        raise InputError(f"The labeled and unlabeled ids must be unique, but {duplicate_id!r} occurs {count} times.")
    return {name: np.array(values) for name, values in resolved.items()}


def compute_seen_mask(true_classes: Any, classes: list[str], pool_size: int) -> Tensor:
    """Return [pool_size]: whether each of `true_classes`, a class name or index, is one of `classes`."""
    seen_values = {*classes, *range(len(classes))}
    values = convert_to_list("true_classes", true_classes, pool_size)
    if invalid := [value for value in values if type(value) not in (int, str)]:
        raise InputError(f"true_classes must hold class indices or names, got {invalid[0]!r}.")
    return torch.tensor([value in seen_values for value in values])


def convert_to_list(argument: str, values: Any, expected_length: int) -> list[Any]:
    """Return `values` as a list of Python scalars, or raise InputError unless it has `expected_length`."""
    values = values.tolist() if isinstance(values, (Tensor, np.ndarray)) else values
    actual = type(values).__name__ if isinstance(values, str) or not hasattr(values, "__len__") else len(values)
    if actual != expected_length:
        raise InputError(f"{argument} must be a sequence of {expected_length:,} values, got {actual}.")
    return [value.tolist() if isinstance(value, (Tensor, np.generic)) else value for value in values]
