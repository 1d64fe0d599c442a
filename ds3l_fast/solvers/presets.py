"""The default settings (recipes) for each dataset, model and preset, and their merge with the caller's options."""

from collections.abc import Sequence

from ds3l_fast.core.settings import (
    BENCHMARK_SETTINGS,
    BUILTIN_DATASETS,
    CLOSED_FORM_SETTINGS,
    CUSTOM_MODULE,
    DEFAULT_BACKBONE,
    TENSOR_SOURCE,
    SettingOverrides,
    Settings,
    validate_setting,
)
from ds3l_fast.models.architectures import is_builtin_architecture
from ds3l_fast.solvers.input_defaults import check_input_compatibility, get_input_defaults
from ds3l_fast.solvers.iterative import methods
from ds3l_fast.standalone.errors import InputError

# The paper's values, and those of its authors' code for settings that the paper does not state.
PAPER: SettingOverrides = {
    "base": "pi",
    "precision": "float32",
    "labeled_batch": 50,
    "unlabeled_batch": 50,
    "label_smoothing": 0.0,
    "averaged": False,
    "noise": 0.15,
    "labeled_strength": 0.0,
    "student_strength": 0.0,
    "start": 0.0,
    "ramp": 0.4,
    "threshold": 0.95,
    "gate_input": "softmax",
    "gate_hidden": 100,
    "gate_lr": 6e-5,
    "gate_normalise": False,
    "focus": 0.0,
}
PAPER_DIGITS = PAPER | {
    "model": "cnn",
    "augment": "digits",
    "steps": 120_000,  # 200 epochs over the pool
    "optimizer": "sgd",
    "lr": 0.01,
    "lr_schedule": "constant",
    "weight_decay": 5e-4,
}
PAPER_PHOTOS = PAPER | {
    "model": "wrn-28-10",
    "zca": True,
    "steps": 500_000,
    "lr": 3e-4,
    "lr_schedule": "step",
    "weight_decay": 0.0,
}

# Our recipes. Each overrides the defaults of `Settings`.
MNIST: SettingOverrides = {
    "model": "strided",
    "augment": "digits",
    "steps": 3000,
    "start": 0.1,
    "optimizer": "muon",
    "labeled_batch": 32,
    "unlabeled_batch": 64,
    "graph_targets": 1.0,
    "graph_refreshes": 3,
    "graph_neighbours": 15,
    "graph_whitening": 0.4,
    "graph_agreement": 2.0,
    "meta_every": 4,
}
DIGITS: SettingOverrides = MNIST | {
    "model": "cnn",
    "steps": 600,
    "start": 0.2,
    "shift": 0.0,
    "labeled_strength": 0.5,
    "student_strength": 0.5,
    "graph_neighbours": 10,
    "graph_keep": 0.9,
    "gate_lr": 0.01,
}
PHOTOS: SettingOverrides = {
    "model": "small",
    "steps": 1500,
    "optimizer": "muon",
    "muon_pace": 6.0,
    "weight_decay": 0.1,
    "labeled_batch": 32,
    "unlabeled_batch": 64,
    "labeled_strength": 0.8,
    "rotation": 1.0,
    "mirrored": True,
    "graph_refreshes": 2,
    "graph_neighbours": 30,
    "graph_keep": 0.9,
    "graph_agreement": 0.0,
    "gate_slope": 2.0,
    "meta_every": 8,
}
CIFAR = PHOTOS | {
    "steps": 6900,
    "weight_decay": 0.05,
    "labeled_strength": 0.6,
    "student_strength": 0.7,
    "threshold": 0.6,
}
CIFAR_FULL = PHOTOS | {
    "model": "deep-128",
    "steps": 32_000,
    "weight_decay": 0.05,
    "labeled_batch": 96,
    "unlabeled_batch": 256,
    "start": 0.1,
    "threshold": 0.7,
    "graph_refreshes": 4,
}
PRETRAINED: SettingOverrides = {
    "graph_neighbours": 20,
    "graph_keep": 0.9,
    "graph_whitening": 0.1,
    "graph_targets": 0.3,
    "threshold": 0.75,
    "gate_slope": 2.0,
}
FEATURES = PRETRAINED | {
    "augment": "features",
    "steps": 250,
    "labeled_batch": 64,
    "unlabeled_batch": 128,
    "lr": 0.01,
    # The weights start near zero: pretrained features gain little from the pool, and unseen classes harm them.
    "gate_bias": -3.0,
    "gate_normalise": False,
}
FINETUNE = PRETRAINED | {
    "steps": 1000,
    "labeled_batch": 16,
    "unlabeled_batch": 16,
    "lr": 2e-5,
    "shift": 12.0,
    "gate_lr": 0.01,
    "meta_every": 4,
}
CUSTOM_WEIGHT_NET_LR = 1e-3  # the recipes' `gate_lr` suits a network of two parameters


def requires_iterative_solver(options: SettingOverrides) -> bool:
    """Return whether `options` names float64, or a setting or base method that the closed-form solver ignores."""
    other_names = options.keys() - CLOSED_FORM_SETTINGS - ({"base"} if options.get("base") == "supervised" else set())
    return bool(other_names) or options.get("precision") == "float64"


def resolve_settings(options: SettingOverrides, input_shape: Sequence[int] | None = None) -> Settings:
    """Complete `options` from the matching recipe. The result does not depend on the device.

    Args:
        options: The caller's settings, which override the recipe. They must include "source".
        input_shape: The shape of one input, if the caller passes tensors.

    Raises:
        InputError: A value is invalid, or two settings are incompatible.
    """
    options = {name: validate_setting(name, value) for name, value in options.items()}
    source, preset = options["source"], options.get("preset", Settings.preset)
    is_builtin = source in BUILTIN_DATASETS
    is_benchmark = is_builtin or (source != TENSOR_SOURCE and bool(options.get("seen_classes")))
    _check_benchmark_options(options, is_benchmark)
    uses_default_backbone = not is_builtin and source != TENSOR_SOURCE and preset != "paper"
    model = options.get("model", DEFAULT_BACKBONE if uses_default_backbone else None)
    recipe = _select_recipe(source, preset, model, options, input_shape) | {"source": source, "preset": preset}
    if not is_benchmark:
        recipe |= {"ratio": 0.0, "guard": True}
    if source == "svhn" and recipe.get("augment", "photos") == "photos" and not options.get("mirrored"):
        recipe |= {"augment": "images", "mirrored": False}  # a flipped digit is not of the same class
    is_frozen = not recipe.get("finetune", True)
    if options.get("solver", "exact" if is_frozen and not requires_iterative_solver(options) else "steps") == "exact":
        if not is_frozen:
            raise InputError(
                "solver='exact' requires a frozen timm backbone (finetune=False), but "
                f"model={model or recipe.get('model')!r} is trainable. Set solver=steps."
            )
        if options.get("precision") == "float64":
            raise InputError(
                "solver='exact' does not support precision='float64'. Set precision=float32 or solver=steps."
            )
        recipe |= {"solver": "exact", "base": "pseudo-label"}
    recipe |= get_input_defaults(recipe, options, input_shape)
    if options.get("gate_model") == "module" and preset != "paper":
        recipe |= {"gate_lr": CUSTOM_WEIGHT_NET_LR}
    base = str(options.get("base", recipe.get("base", Settings.base)))
    settings = Settings(**recipe | _get_base_method_defaults(base, recipe) | options)
    check_input_compatibility(settings, input_shape)
    return settings


def _check_benchmark_options(options: SettingOverrides, is_benchmark: bool) -> None:
    if is_benchmark:
        if options.get("seen_classes") and (
            name := next(filter(options.get, ("labeled", "unlabeled", "sheets")), None)
        ):
            raise InputError(f"seen_classes draws the labeled images and the pool from SOURCE, so omit {name}.")
        return
    unset_values = {name: getattr(Settings, name) for name in BENCHMARK_SETTINGS} | {"ratio": 0.0}
    for name, unset_value in unset_values.items():
        if options.get(name, unset_value) != unset_value:
            raise InputError(
                f"{name} applies to the built-in datasets, and to a directory of class directories with seen_classes; "
                f"got {name}={options[name]!r} for {options['source']!r}."
            )


def _select_recipe(
    source: str, preset: str, model: str | None, options: SettingOverrides, input_shape: Sequence[int] | None
) -> SettingOverrides:
    recipe: SettingOverrides
    is_digits = source in ("digits", "mnist", "fashion-mnist")
    is_timm_model = model is not None and model != CUSTOM_MODULE and not is_builtin_architecture(model)
    if not is_timm_model and not options.get("finetune", True):
        raise InputError(f"finetune=False requires a timm backbone, got model={model!r}.")
    if input_shape is not None and len(input_shape) == 1:
        return FEATURES | {"precision": "float32"}
    if is_timm_model:
        is_pretrained = options.get("init") != "random"
        finetune = options.get("finetune", not is_pretrained)
        image_size = 168 if model == DEFAULT_BACKBONE and preset != "full" else 224
        recipe = FEATURES if not finetune else FINETUNE if is_pretrained else FINETUNE | {"lr": 1e-3}
        if finetune and preset == "paper":  # the paper's method, with the optimizer settings that suit a backbone
            recipe = PAPER | {name: recipe[name] for name in ("steps", "lr", "shift")}
        if finetune and source in BUILTIN_DATASETS:
            recipe = recipe | {"shift": 2.0, "augment": "digits" if is_digits else "photos"}
        return recipe | {"model": model, "finetune": finetune, "image_size": image_size}
    if preset == "paper":
        return PAPER_DIGITS if is_digits else PAPER_PHOTOS
    if is_digits:
        recipe = DIGITS if source == "digits" else MNIST
        return recipe | ({"steps": 5 * recipe["steps"]} if preset == "full" else {})
    if source in ("cifar10", "cifar100", "svhn"):
        return CIFAR_FULL if preset == "full" else CIFAR
    recipe = PHOTOS | ({"steps": 10_000} if preset == "full" else {})
    return recipe | ({"rotation": 0.0, "mirrored": False} if model == CUSTOM_MODULE else {})


def _get_base_method_defaults(base: str, recipe: SettingOverrides) -> SettingOverrides:
    if base == "supervised":
        return {"rotation": 0.0, "guard": False}
    get_defaults = getattr(methods.get_method(base), "defaults", None)
    overrides = get_defaults(recipe) if get_defaults else {}
    return {name: validate_setting(name, value) for name, value in overrides.items()}
