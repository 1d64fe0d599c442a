"""The defaults and the constraints that depend on the shape of an input, and on its augmentation."""

from collections.abc import Sequence

from ds3l_fast.core.settings import CUSTOM_MODULE, SettingOverrides, Settings
from ds3l_fast.standalone.errors import InputError

MIN_IMAGE_SIZE = 8  # a narrower input is treated as a signal
IMAGE_AUGMENTATIONS = ("photos", "images", "digits")


def get_input_defaults(
    recipe: SettingOverrides, options: SettingOverrides, input_shape: Sequence[int] | None
) -> SettingOverrides:
    """Return the overrides of `recipe` for the caller's `options`, and for its tensors of `input_shape`, if any.

    Tensors are not known to be photos, so they are flipped only with augment="photos" or mirrored=True.
    """
    overrides: SettingOverrides = {}
    if input_shape is not None and recipe.get("augment") != "features" and not options.get("mirrored"):
        is_planar = len(input_shape) == 3 and min(input_shape[1:]) >= MIN_IMAGE_SIZE
        overrides["augment"] = "images" if is_planar and input_shape[0] in (1, 3) else "signals"
        if not is_planar or input_shape[1] != input_shape[2]:
            overrides["rotation"] = 0.0
        if not is_planar:
            overrides["zca"] = False
    augment = options.get("augment", overrides.get("augment", "photos"))
    if augment != "photos":
        overrides["mirrored"] = False
    if augment in ("none", "transform"):
        overrides |= {"noise": 0.0, "labeled_strength": 0.0}
    return overrides


def check_input_compatibility(settings: Settings, input_shape: Sequence[int] | None) -> None:
    """Raise InputError unless `settings` suit inputs of `input_shape`, which is None for image files."""
    dimensions, augment = 3 if input_shape is None else len(input_shape), settings.augment
    actual = f"augment={augment}, rotation={settings.rotation:g}, zca={settings.zca}, mirrored={settings.mirrored}"
    needs_images = augment in IMAGE_AUGMENTATIONS or settings.rotation or settings.zca or settings.mirrored
    if dimensions != 3 and settings.model != CUSTOM_MODULE:
        raise InputError(
            f"Inputs that are not images need a module of your own, got model={settings.model!r}. "
            "Pass an nn.Module as model."
        )
    if not settings.finetune and (needs_images or augment not in ("features", "none")):
        raise InputError(
            f"Frozen backbones require augment=features or none, with no transform, rotation, zca or mirrored; got "
            f"{actual}. To train on the images themselves, add --finetune or --model small."
        )
    if dimensions != 3 and (needs_images or (dimensions == 1 and augment == "signals")):
        default = "features" if dimensions == 1 else "signals"
        raise InputError(
            f"Inputs of shape {list(input_shape or ())} require augment={default}, none or a transform, "
            f"with no rotation, zca or mirrored; got {actual}."
        )
    if dimensions == 3 and settings.finetune and augment == "features":
        raise InputError("Images require augment=photos, images, digits, signals or none, got augment=features.")
    if settings.mirrored and augment not in ("photos", "transform"):
        raise InputError(
            f"mirrored=true requires training on flipped images (augment=photos), got augment={augment}. "
            "Set mirrored=false."
        )
