"""Batched, traceable augmentation with independent random parameters for each image."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ds3l_fast.core.settings import Settings
from ds3l_fast.data.preprocess import Preprocessor
from ds3l_fast.solvers.iterative.batches import RandomBuffer

PHOTO_TRANSFORM_PROBABILITY = 0.4  # of each strong transform on a photo. On a digit it is 1
WARP_GRID_SIZE = 4  # control points per axis of the elastic warp
SIGNAL_NOISE = 0.25  # at strength 1, relative to the standard deviation of each channel
MAX_SIGNAL_MASK_SIZE = 0.2  # at strength 1, as a fraction of each axis


def augment_batch(
    images: Tensor, strength: float, random: RandomBuffer, preprocess: Preprocessor, settings: Settings
) -> Tensor:
    """Return preprocessed and augmented inputs with the shape of `images`.

    Args:
        images: [N, channels, *spatial] in the storage dtype, or features [N, ...].
        strength: 0 gives the weak view. Larger values scale the strong transforms.
        random: The batch's random numbers.
        preprocess: Scales and normalizes the inputs.
        settings: Provides `augment`, `shift` and `noise`.
    """
    x = preprocess.scale_pixels(random.draw_view(strength > 0) if settings.augment == "transform" else images)
    if settings.augment in ("none", "transform"):
        x = preprocess(x)
    elif settings.augment == "signals":
        x = _perturb_signal(preprocess(x), strength, random) if strength else preprocess(x)
    elif settings.augment == "features":
        x = preprocess(x)
        if strength:
            drop_probability = min(0.3 * strength, 0.9)
            x = x * (random.draw_uniform(*x.shape[1:]) >= drop_probability) / (1 - drop_probability)
    else:
        is_photo = settings.augment != "digits"
        if strength and is_photo:
            x = _apply_color_jitter(x, _draw_magnitudes(random, 3, strength, PHOTO_TRANSFORM_PROBABILITY))
        x = _apply_random_affine(
            preprocess(x), strength, random, settings.shift, is_photo, settings.augment == "photos"
        )
        if strength:
            x = _apply_cutout(x, random, strength * (0.5 if is_photo else 0.3))
    return x + settings.noise * random.draw_normal(*x.shape[1:]) if settings.noise else x


def rotate_batch(x: Tensor, quarter_turns: Tensor) -> Tensor:
    """Rotate each square image of `x` [N, channels, size, size] by 90 degrees times `quarter_turns` [N]."""
    quarter_turns = quarter_turns.view(-1, 1, 1, 1)
    x = torch.where(quarter_turns % 2 == 1, x.rot90(1, (2, 3)), x)
    return torch.where(quarter_turns >= 2, x.flip(2, 3), x)


def _draw_magnitudes(random: RandomBuffer, count: int, strength: float, probability: float) -> tuple[Tensor, ...]:
    """Return `count` tensors [N, 1, 1]. Each value is uniform in ±`strength` with `probability`, and otherwise 0."""
    return (strength * random.draw_signed(count, 1, 1) * (random.draw_uniform(count, 1, 1) < probability)).unbind(1)


def _apply_color_jitter(x: Tensor, magnitudes: tuple[Tensor, ...]) -> Tensor:
    saturation, contrast, brightness = (magnitude[:, None] for magnitude in magnitudes)
    gray = x.mean(1, keepdim=True)
    mean_gray = gray.mean((2, 3), keepdim=True)
    x = gray + (x - gray) * (1 + 0.9 * saturation)
    return (mean_gray + (x - mean_gray) * (1 + 0.7 * contrast)) * (1 + 0.5 * brightness)


def _compute_pixel_centers(size: int, like: Tensor) -> Tensor:
    """Return the coordinates [size] of the pixel centers on an axis from -1 to 1."""
    return (2 * torch.arange(size, dtype=like.dtype, device=like.device) + 1) / size - 1


def _apply_random_affine(
    x: Tensor, strength: float, random: RandomBuffer, shift: float, is_photo: bool, flip: bool
) -> Tensor:
    """Shift and optionally `flip` `x`. If `strength` > 0, the same resampling rotates, zooms, shears and warps it."""
    height, width = x.shape[2:]
    rows, columns = _compute_pixel_centers(height, x).view(1, -1, 1), _compute_pixel_centers(width, x).view(1, 1, -1)
    if flip:
        columns = columns * torch.where(random.draw_uniform(1, 1) < 0.5, -1, 1)
    if strength:
        probability = PHOTO_TRANSFORM_PROBABILITY if is_photo else 1
        angle, zoom, stretch, shear = _draw_magnitudes(random, 4, strength, probability)
        cos, sin = (0.45 * angle).cos(), (0.45 * angle).sin()
        rows, columns = rows * (0.25 * zoom - 0.2 * stretch).exp(), columns * (0.25 * zoom + 0.2 * stretch).exp()
        rows, columns = sin * columns + cos * rows, cos * columns + (0.3 * shear - sin) * rows
    offsets = (random.draw_signed(2, 1, 1) * (shift * (1 + strength) + 0.499)).round()  # in pixels
    columns, rows = columns + 2 * offsets[:, 0] / width, rows + 2 * offsets[:, 1] / height
    grid = torch.stack(torch.broadcast_tensors(columns, rows), 1)
    if strength and not is_photo:
        displacements = 0.08 * strength * random.draw_normal(2, WARP_GRID_SIZE, WARP_GRID_SIZE)
        grid = grid + F.interpolate(displacements, (height, width), mode="bilinear", align_corners=True)
    padding_mode = "reflection" if is_photo else "border"
    return F.grid_sample(x, grid.permute(0, 2, 3, 1), padding_mode=padding_mode, align_corners=False)


def _perturb_signal(x: Tensor, strength: float, random: RandomBuffer) -> Tensor:
    """Add noise to `x` [N, channels, *spatial], and set one random box to each channel's mean. No value is moved."""
    axes = tuple(range(2, x.ndim))
    mean, is_masked = x.mean(axes, keepdim=True), torch.ones_like(x, dtype=torch.bool)
    std = (x - mean).square().mean(axes, keepdim=True).sqrt()
    for axis in (axis for axis in axes if x.shape[axis] > 1):
        centers = _compute_pixel_centers(x.shape[axis], x).view(-1, *[1] * (x.ndim - axis - 1))
        center, size = random.draw_signed(*[1] * (x.ndim - 1)), random.draw_uniform(*[1] * (x.ndim - 1))
        is_masked = is_masked & ((centers - center).abs() < MAX_SIGNAL_MASK_SIZE * strength * size)
    return torch.where(is_masked, mean, x + SIGNAL_NOISE * strength * std * random.draw_normal(*x.shape[1:]))


def _apply_cutout(x: Tensor, random: RandomBuffer, max_size: float) -> Tensor:
    """Zero one random square per image, whose side is at most the fraction `max_size` of the image's."""
    center_row, center_column = random.draw_signed(2, 1).unbind(1)
    half_size = max_size * random.draw_uniform(1)
    row_mask = (_compute_pixel_centers(x.shape[2], x) - center_row).abs() < half_size
    column_mask = (_compute_pixel_centers(x.shape[3], x) - center_column).abs() < half_size
    return x * ~(row_mask[:, None, :, None] & column_mask[:, None, None, :])
