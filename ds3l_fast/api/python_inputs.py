"""The arguments of `train` that are Python objects, which config.json can mark but cannot store."""

from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Dataset

from ds3l_fast.core.settings import SUBSET_SETTINGS, Settings
from ds3l_fast.data.split import Split
from ds3l_fast.solvers.base import CustomComponents
from ds3l_fast.standalone.errors import InputError


def extract_split(source: object, options: dict[str, Any]) -> tuple[Split | None, dict[str, Any]]:
    """Return the caller's own data, from `source` or from the datasets in `options`, and the other options."""
    if isinstance(source, (Dataset, DataLoader)):
        raise InputError("Pass datasets by keyword: train(labeled=..., unlabeled=...).")
    subsets: dict[str, Any] = {name: options.get(name) for name in SUBSET_SETTINGS}
    if not any(isinstance(subset, (Dataset, DataLoader)) for subset in subsets.values()):
        return source if isinstance(source, Split) else None, options
    for name, subset in ({"source": source} | subsets).items():
        if subset is not None and not isinstance(subset, (Dataset, DataLoader)):
            raise InputError(f"Datasets cannot be combined with other data, but {name} is a {type(subset).__name__}.")
    return Split.from_datasets(**subsets), {name: value for name, value in options.items() if name not in subsets}


def get_component_options(components: CustomComponents, callback: object, options: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that mark `components` in config.json, or raise InputError if an argument is invalid."""
    for name, function in (vars(components) | {"callback": callback}).items():
        if function is not None and not callable(function):
            raise InputError(f"{name} must be callable, got {type(function).__name__}.")
    markers = {}
    if components.has_transform:
        if options.get("augment") not in (None, "transform"):
            raise InputError(f"Pass a transform or augment={options['augment']!r}, not both.")
        markers["augment"] = "transform"
    if components.weight_net is not None:
        if not isinstance(components.weight_net, nn.Module):
            raise InputError(f"weight_net must be an nn.Module, got {type(components.weight_net).__name__}.")
        markers["gate_model"] = "module"
    return markers


def check_components(settings: Settings, components: CustomComponents) -> None:
    """Raise InputError if `settings`, which may come from a saved run, need an object that `components` lacks."""
    if settings.augment == "transform" and not components.has_transform:
        raise InputError("augment='transform' requires the argument transform of train() in Python.")
    if settings.gate_model == "module" and components.weight_net is None:
        raise InputError("gate_model='module' requires the argument weight_net of train() in Python.")
    if components.weight_net is not None and not settings.learns_weights:
        raise InputError(
            "weight_net requires weights='learned' and a semi-supervised base, "
            f"got weights={settings.weights!r} and base={settings.base!r}."
        )
