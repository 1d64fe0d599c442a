"""Finds the options that a run would ignore, so that none is dropped silently."""

from collections.abc import Collection, Sequence

from ds3l_fast.core.logging import logger
from ds3l_fast.core.settings import (
    BASE_METHODS,
    BUILTIN_DATASETS,
    CLOSED_FORM_SETTINGS,
    CUSTOM_MODULE,
    TENSOR_SOURCE,
    SettingOverrides,
    Settings,
)
from ds3l_fast.models.architectures import is_builtin_architecture
from ds3l_fast.solvers.input_defaults import IMAGE_AUGMENTATIONS
from ds3l_fast.solvers.presets import requires_iterative_solver, resolve_settings
from ds3l_fast.standalone.errors import InputError

# These do not select the iterative solver, but only it reads them.
STEP_EXECUTION_SETTINGS = ("compile", "cuda_streams", "checkpoint_every", "tensorboard")
BASE_METHODS_BY_SETTING = {
    "vat_epsilon": ("vat",),
    "vat_sharpening": ("vat",),
    "ensemble_decay": ("temporal-ensembling",),
    "threshold": ("fixmatch", "pseudo-label"),
}
UNSUPERVISED_SETTINGS = ("weights", "coefficient", "ramp", "student_strength", "graph_targets")
DISABLING_OPTIONS = (("meta_every", 0), ("shift", 0), ("compile", "off"))


def check_options_apply(
    options: SettingOverrides, names: Collection[str], input_shape: Sequence[int] | None = None
) -> None:
    """Raise InputError if the run for `options` would ignore one of `names`, the options that the user gave.

    An option that equals its default is accepted. `input_shape` is as for `resolve_settings`.
    """
    settings = resolve_settings(options, input_shape)
    selectors = [name for name in names if name in options and requires_iterative_solver({name: options[name]})]
    if selectors and not settings.finetune and "solver" not in options:
        logger.info(
            f"{', '.join(sorted(selectors))} selects solver=steps. The default, solver=exact, is usually more accurate."
        )
    requirements = {name: text for name in names if (text := find_unmet_requirement(name, settings))}
    if not requirements:
        return
    applied_options = {name: value for name, value in options.items() if name not in requirements}
    defaults = resolve_settings(applied_options | {"solver": settings.solver}, input_shape)
    for name, requirement in sorted(requirements.items()):
        if (value := getattr(settings, name)) != getattr(defaults, name):
            raise InputError(f"{name}={value!r} would have no effect: it requires {requirement}.")


def find_unmet_requirement(name: str, settings: Settings) -> str | None:
    """Return what the setting `name` requires and `settings` lack, or None."""
    if name == "preset":
        is_unsupported = settings.preset == "paper" and settings.augment == "features"
        return "a model that trains on images, as with --finetune" if is_unsupported else None
    if name == "init" and not _has_timm_model(settings):
        return f"a timm model, got model={settings.model!r}"
    is_closed_form_setting = name in CLOSED_FORM_SETTINGS and name not in STEP_EXECUTION_SETTINGS
    if not (settings.solver_traits.is_iterative or is_closed_form_setting):
        is_satisfied = (name, getattr(settings, name)) in (("base", "supervised"), ("compile", "off"))
        return None if is_satisfied else f"solver=steps, got solver={settings.solver}"
    return (
        _find_method_requirement(name, settings)
        or _find_enabling_requirement(name, settings)
        or _find_source_requirement(name, settings)
    )


def _find_method_requirement(name: str, settings: Settings) -> str | None:
    # A caller's own method may read any setting.
    if settings.base in BASE_METHODS and settings.base not in BASE_METHODS_BY_SETTING.get(name, BASE_METHODS):
        return f"base={' or '.join(BASE_METHODS_BY_SETTING[name])}, got base={settings.base}"
    if name == "muon_pace" and settings.optimizer != "muon":
        return f"optimizer=muon, got optimizer={settings.optimizer}"
    if name in ("gate_hidden", "gate_slope", "gate_bias") and settings.gate_model == "module":
        return "the built-in weighting network, and weight_net replaces it"
    if name in ("gate_slope", "gate_bias") and settings.gate_hidden:
        return f"gate_hidden=0, got gate_hidden={settings.gate_hidden}"
    return None


def _find_enabling_requirement(name: str, settings: Settings) -> str | None:
    """Return the requirement of a setting whose feature another one has disabled, unless it disables that too."""
    if (name, getattr(settings, name)) in DISABLING_OPTIONS or name == "gate_model":  # see `check_components`
        return None
    is_weight_setting = name in ("meta_every", "focus") or name.startswith(("gate_", "outer_"))
    if not settings.uses_pool and (is_weight_setting or name in UNSUPERVISED_SETTINGS):
        return "a semi-supervised base, got base=supervised"
    if is_weight_setting and not settings.learns_weights:
        return f"weights=learned, got weights={settings.weights}"
    if name.startswith("outer_") and not settings.meta_every:
        return "meta_every above 0"
    if name == "outer_val" and settings.outer_holdout:
        return f"outer_holdout=0, got outer_holdout={settings.outer_holdout}"
    if name == "shift" and settings.augment not in IMAGE_AUGMENTATIONS:
        return f"an image augmentation, got augment={settings.augment}"
    if name == "compile" and settings.engine == "reference":
        return "engine=fused, got engine=reference"
    return None


def _find_source_requirement(name: str, settings: Settings) -> str | None:
    is_directory = settings.source not in (*BUILTIN_DATASETS, TENSOR_SOURCE)
    if name == "data_dir" and settings.source not in BUILTIN_DATASETS:
        return "a built-in dataset as SOURCE"
    if name == "color_correction" and not is_directory:
        return "a directory as SOURCE"
    if name == "image_size" and not (is_directory or _has_timm_model(settings)):
        return "a directory as SOURCE, or a timm model"
    return None


def _has_timm_model(settings: Settings) -> bool:
    return settings.model != CUSTOM_MODULE and not is_builtin_architecture(settings.model)
