"""Applies the caller's augmentation functions. They run on the host, one input at a time, before the traced step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ds3l_fast.core.logging import logger
from ds3l_fast.data.split import ImageDataset
from ds3l_fast.solvers.base import CustomComponents, Transform
from ds3l_fast.standalone.errors import InputError, summarize_error

CHECKED_INPUT_COUNT = 32
MAX_STD_RATIO = 2.5  # of transformed to original values, or the inverse
PREPROCESSING_HINT = "It runs only in training, so resize and normalize in the data itself."


class ViewGenerator:
    """Generates weak and strong views with the transforms of `components`, as values of `dtype`."""

    def __init__(self, components: CustomComponents, dtype: torch.dtype) -> None:
        self._weak_transform = components.transform or torch.nn.Identity()
        self._strong_transform = components.strong_transform or self._weak_transform
        self._dtype = dtype

    def generate_views(self, images: Tensor, seeds: Sequence[int], weak_count: int, strong_count: int) -> Tensor:
        """Return [N, weak_count + strong_count, ...] for `images` [N, ...]. Each image's views depend on its seed."""
        transforms = [self._weak_transform] * weak_count + [self._strong_transform] * strong_count
        views = torch.empty(len(images), len(transforms), *images.shape[1:], dtype=self._dtype)
        with torch.random.fork_rng([]), torch.no_grad():
            for image, seed, image_views in zip(images.cpu(), seeds, views, strict=True):
                torch.default_generator.manual_seed(seed)
                for transform, view in zip(transforms, image_views, strict=True):
                    view.copy_(self._scale_pixels(_apply_transform(transform, image)))
        return views

    def check_value_range(self, labeled: ImageDataset) -> None:
        """Raise InputError if a transform normalizes, and warn if the weak one rescales the values of `labeled`."""
        if any(map(_contains_normalize, (self._weak_transform, self._strong_transform))):
            raise InputError(f"A transform must not contain Normalize. {PREPROCESSING_HINT}")
        images = labeled.sample_subset(CHECKED_INPUT_COUNT).read_batch().cpu()
        original_std, original_mean = torch.std_mean(self._scale_pixels(images))
        std, mean = torch.std_mean(self.generate_views(images, range(len(images)), 1, 1)[:, 0])
        if (mean - original_mean).abs() > original_std or not 1 / MAX_STD_RATIO < std / original_std < MAX_STD_RATIO:
            logger.warning(
                f"transform changes the inputs' mean from {original_mean:.3g} to {mean:.3g}, and their standard "
                f"deviation from {original_std:.3g} to {std:.3g}. {PREPROCESSING_HINT}"
            )

    def _scale_pixels(self, x: Tensor) -> Tensor:
        return x.to(self._dtype) / 255 if x.dtype == torch.uint8 else x.to(self._dtype)


def _apply_transform(transform: Transform, image: Tensor) -> Tensor:
    try:
        view = transform(image.clone())  # a transform may modify its argument
    except Exception as error:  # a third-party function can raise any type
        raise InputError(
            f"A transform failed on a {image.dtype} tensor of shape {list(image.shape)}: {summarize_error(error)}"
        ) from error
    if not isinstance(view, Tensor) or view.shape != image.shape:
        actual = list(view.shape) if isinstance(view, Tensor) else type(view).__name__
        raise InputError(
            f"A transform must return a tensor of its input's shape, {list(image.shape)}; got {actual}. "
            f"{PREPROCESSING_HINT}"
        )
    return view


def _contains_normalize(transform: object) -> bool:
    """Return whether `transform` is torchvision's Normalize, or a Compose or Sequential that contains one."""
    children = transform if isinstance(transform, torch.nn.Sequential) else getattr(transform, "transforms", ())
    return type(transform).__name__ == "Normalize" or any(map(_contains_normalize, children))
