"""`Settings`, the frozen and validated configuration of a run."""

import csv
import difflib
import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from ds3l_fast.core.setting_groups import (
    DataSettings,
    GraphSettings,
    LossSettings,
    ModelSettings,
    RunSettings,
    WeightNetSettings,
)
from ds3l_fast.standalone.errors import InputError

BUILTIN_DATASETS = ("digits", "mnist", "fashion-mnist", "svhn", "cifar10", "cifar100")
DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"
CUSTOM_MODULE = "module"  # the value of `model` when the caller passes an nn.Module
TENSOR_SOURCE = "tensors"  # the value of `source` when the caller passes a Split
SETTING_GROUPS = DataSettings, RunSettings, ModelSettings, LossSettings, WeightNetSettings, GraphSettings


class SolverTraits(NamedTuple):
    """The facts about a solver for code that cannot import `solvers`: lower layers, and commands that avoid torch."""

    is_iterative: bool  # whether it uses `steps`, `base` and the other training settings
    uses_multilayer_features: bool  # whether it fits a frozen backbone's [layers, width] features, cached in float16
    has_calibrated_confidence: bool  # whether `confidence` is calibrated on each run's own held-out labels
    bytes_per_image: int  # slightly below the measured peak memory: the path, the id, the scores and any features


SOLVER_TRAITS = {
    "exact": SolverTraits(
        is_iterative=False, uses_multilayer_features=True, has_calibrated_confidence=True, bytes_per_image=10_000
    ),
    "steps": SolverTraits(
        is_iterative=True, uses_multilayer_features=False, has_calibrated_confidence=False, bytes_per_image=1000
    ),
}
SettingOverrides = dict[str, Any]  # values by setting name


@dataclass(frozen=True)
class Settings(GraphSettings, WeightNetSettings, LossSettings, ModelSettings, RunSettings, DataSettings):
    """The resolved configuration of a run, as in `Run.settings`. Each field is also a keyword argument of `train`.

    The settings reference gives the type, default and range of every field. A preset overrides the defaults.

    Raises:
        InputError: A value has the wrong type or is out of range.
    """

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, validate_setting(field.name, getattr(self, field.name)))
        if self.weights == "oracle" and not self.is_benchmark and self.source != TENSOR_SOURCE:
            raise InputError(
                "weights='oracle' requires the true classes of the unlabeled images, which only built-in datasets "
                f"and directories with seen_classes have; got source={self.source!r}."
            )

    @property
    def is_benchmark(self) -> bool:
        """Whether the split is drawn from fully labeled data, so that the pool's true classes are known."""
        return self.source in BUILTIN_DATASETS or bool(self.seen_classes)

    @property
    def solver_traits(self) -> SolverTraits:
        """The static properties of `solver`."""
        return SOLVER_TRAITS[self.solver]

    @property
    def uses_pool(self) -> bool:
        """Whether training uses the unlabeled images."""
        return self.base != "supervised"

    @property
    def learns_weights(self) -> bool:
        """Whether the weights of the unlabeled images are learned."""
        return self.uses_pool and self.weights == "learned"

    @property
    def has_meta_steps(self) -> bool:
        """Whether training updates the weighting network."""
        return self.learns_weights and self.meta_every > 0

    @property
    def first_pool_step(self) -> int:
        """The first step that includes the unsupervised loss."""
        return int(self.start * self.steps)


def _collect_metadata(key: str) -> dict[str, Any]:
    """Return the metadata entry `key` by setting name, for the settings that declare it."""
    return {field.name: field.metadata[key] for field in fields(Settings) if key in field.metadata}


SETTING_TYPES: dict[str, Any] = {field.name: field.type for field in fields(Settings)}
SETTING_CHOICES = {name: choices for name, choices in _collect_metadata("choices").items() if choices}
SETTING_RANGES = _collect_metadata("range")
BASE_METHODS = SETTING_CHOICES["base"]
# `declare_setting` documents these traits.
CLOSED_FORM_SETTINGS = frozenset(_collect_metadata("closed_form"))
PATH_SETTINGS = tuple(_collect_metadata("path"))
SUBSET_SETTINGS = tuple(_collect_metadata("subset"))
DIRECTORY_SETTINGS = ("subject_pattern", "sheets", "keep_classes", "leaf_classes", "channels", "white_level")
BENCHMARK_SETTINGS = ("seen_classes", "labels_per_class", "pool_size", "protocol")
RESUME_MUTABLE_SETTINGS = frozenset(_collect_metadata("mutable_on_resume"))
INCIDENTAL_SETTINGS = frozenset(_collect_metadata("incidental"))
AUTO_VALUES = _collect_metadata("auto_value")
LEGACY_DEFAULTS = _collect_metadata("legacy_default")
TYPE_DESCRIPTIONS = {int: "an integer", float: "a number", bool: "true or false", str: "a string"}


def validate_setting(name: str, value: Any) -> Any:
    """Return `value` converted to the type of the setting `name`, or raise InputError if either is invalid."""
    if name not in SETTING_TYPES:
        matches = difflib.get_close_matches(name, SETTING_TYPES, n=1)
        hint = f"Did you mean {matches[0]}?" if matches else "See docs/reference/settings.md."
        raise InputError(f"There is no setting called {name!r}. {hint}")
    expected_type = SETTING_TYPES[name]
    if hasattr(value, "item"):  # a NumPy scalar
        value = value.item()
    if name == "sheets":
        return _validate_paths(name, value)
    if name in ("channels", "keep_classes") and isinstance(value, (int, list, tuple)):
        value = str(value) if isinstance(value, int) else ",".join(map(str, value))
    if name == "seen_classes" and isinstance(value, (list, tuple, range)):
        value = ",".join(map(_quote_class_name, map(str, value)))
    if expected_type is float and type(value) is int:
        value = float(value)
    if type(value) is not expected_type:
        raise InputError(f"{name} must be {TYPE_DESCRIPTIONS[expected_type]}, got {value!r}.")
    if name == "base":  # a run must open where its method is not registered, so `methods.get_method` checks the name
        if not re.fullmatch(r"\w[\w.-]*", value):
            raise InputError(f"base must be the name of a method or a module, such as package.module; got {value!r}.")
    elif name in SETTING_CHOICES and value not in SETTING_CHOICES[name]:
        raise InputError(f"{name} must be one of {', '.join(SETTING_CHOICES[name])}, got {value!r}.")
    if name == "subject_pattern" and value:
        _validate_subject_pattern(value)
    if name == "channels":
        parse_channels(value)
    if name == "seen_classes" and value and not parse_class_names(value):
        raise InputError(f"seen_classes must name at least one class, got {value!r}.")
    minimum, maximum = SETTING_RANGES[name]
    if expected_type in (int, float) and not (math.isfinite(value) and minimum <= value <= maximum):
        constraint = f"at least {minimum}" if maximum == math.inf else f"between {minimum} and {maximum}"
        raise InputError(f"{name} must be {constraint}, got {value}.")
    return value


def _validate_paths(name: str, value: Any) -> tuple[str, ...]:
    paths = value if isinstance(value, (list, tuple)) else [value]
    if not all(isinstance(path, (str, os.PathLike)) for path in paths):
        raise InputError(f"{name} must be a list of paths, got {value!r}.")
    return tuple(os.fspath(path) for path in paths if path)


def _validate_subject_pattern(pattern: str) -> None:
    try:
        group_count = re.compile(pattern).groups
    except (re.error, OverflowError) as error:
        raise InputError(f"subject_pattern={pattern!r} is not a valid regular expression: {error}.") from error
    if not group_count:
        raise InputError(f"subject_pattern={pattern!r} needs a group around the subject, as in '(patient[0-9]+)_'.")


def _quote_class_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"' if "," in name or '"' in name else name


def parse_class_names(text: str) -> tuple[str, ...]:
    """Return the names in the setting `seen_classes`, which is CSV: a name with a comma is in double quotes."""
    rows = csv.reader(text.splitlines(), skipinitialspace=True)
    return tuple(name.strip() for row in rows for name in row if name.strip())


def parse_channels(text: str) -> tuple[int, ...]:
    """Return the channel numbers in the setting `channels`, or raise InputError if `text` is invalid."""
    items = text.replace(",", " ").split()
    if len(items) > 3 or not all(item.isdecimal() and int(item) > 0 for item in items):
        raise InputError(f"channels must be one to three channel numbers from 1, as in 4,3,2; got {text!r}.")
    return tuple(map(int, items))


def parse_assignments(assignments: list[str]) -> SettingOverrides:
    """Parse and validate the `name=value` strings of `--set`."""
    overrides = {}
    for assignment in assignments:
        name, separator, text = assignment.partition("=")
        name = name.strip().replace("-", "_")
        if not separator:
            raise InputError(f"--set expects name=value, got {assignment!r}.")
        overrides[name] = validate_setting(name, _parse_value(text, SETTING_TYPES.get(name)))
    return overrides


def _parse_value(text: str, value_type: type | None) -> Any:
    """Return `text` as `value_type`, or else unchanged, for `validate_setting` to report."""
    if value_type is bool:
        return {"true": True, "false": False}.get(text.strip().lower(), text)
    if value_type in (int, float):
        with suppress(ValueError):
            number = float(text)
            return int(number) if value_type is int and number.is_integer() else number
    return text
