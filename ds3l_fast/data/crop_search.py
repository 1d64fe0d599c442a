"""Finds mirrored, rotated and cropped copies of held-out images, by registering luma sketches.

A coarse search over a grid of crop windows proposes pairs. Gauss-Newton steps then refine each pair's window, and the
pair is a copy if even its fine detail correlates. A window is an affine map [2, 3], as `F.affine_grid` takes it.
"""

from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

CROP_SCALES = (1, 0.925, 0.85, 0.775, 0.7)  # of a side
SQUARE_CROP_SCALE = 0.75  # of the longer side of a 4:3 photo
WINDOW_STEP = 0.075  # of a side
DESCRIPTOR_SIDE, DESCRIPTOR_BLUR = 7, 1.8  # the second is a standard deviation in sketch pixels
CANDIDATE_COUNT, MIN_CANDIDATE_CORRELATION = 3, 0.7
# Each refinement stage: the blur, the steps, and the correlation that passes it. Without the blur, finite differences
# underestimate the gradient of a fine texture, and the steps diverge.
REFINEMENT_STAGES = ((1.5, 4, 0.85), (1.0, 3, 0.9))
DETAIL_BLUR = 1.0
# 1 - correlation of the detail may be this multiple of the squared fraction of the area that has detail, up to the
# maximum. Two simple shapes, such as two strokes, can be aligned closely without being copies.
DETAIL_TOLERANCE, MAX_DETAIL_ERROR = 0.35, 0.1
# Compression and rounding add about this many gray levels to the detail, which matters in a nearly flat image.
NOISE_LEVEL, MAX_NOISE_ERROR = 0.1, 0.3
# Where all images look alike, 1 - correlation must also be below this fraction of that between held-out neighbors.
MAX_SPACING_FRACTION = 0.2
MAX_IDENTITY_ERROR = 0.02  # a window this close to the whole image is left to `NearDuplicateFinder`
MIN_WINDOW_AREA, MAX_WINDOW_EXTENT = 0.35, 1.03  # a crop lies inside its original, whose extent is 1
MAX_COPY_COUNT = 16  # a held-out image with more matches is a generic shape, such as a disk
MAX_BLOCK_SIZE = 256


class Alignment(NamedTuple):
    """Measures of N registered pairs."""

    correlation: Tensor
    is_detail_equal: Tensor


def _make_windows() -> Tensor:
    """Return [windows, 2, 3]: each crop with and without mirroring, and the whole image's other flips and rotations."""
    scales = [(scale, scale) for scale in CROP_SCALES] + [(SQUARE_CROP_SCALE, 1), (1, SQUARE_CROP_SCALE)]
    windows: list[list[list[float]]] = []
    for width, height in scales:
        xs, ys = (torch.linspace(s - 1, 1 - s, round((1 - s) / WINDOW_STEP) + 1).tolist() for s in (width, height))
        offsets = {*product(xs, ys), (0.0, 0.0)}
        windows += [[[sign * width, 0, x], [0, height, y]] for x, y in sorted(offsets) for sign in (1, -1)]
    windows += [[[sign, 0, 0], [0, -1, 0]] for sign in (1, -1)]
    windows += [[[0, first, 0], [second, 0, 0]] for first, second in product((1, -1), repeat=2)]
    return torch.tensor(windows, dtype=torch.float32)


WINDOWS = _make_windows()  # the first is the identity


def find_transformed_copies(images: Tensor, held_out: Tensor) -> dict[int, int]:
    """Map the index of each of `images` that is a crop or flip of one in `held_out`, or the reverse, to that index.

    Both arguments are uint8 luma sketches [N, side, side].
    """
    max_error = MAX_SPACING_FRACTION * _measure_spacing(held_out)
    held_out_views = torch.cat([_describe_windows(block) for block in held_out.split(MAX_BLOCK_SIZE)])
    copies: dict[int, int] = {}
    for start in range(0, len(images), MAX_BLOCK_SIZE):
        block = images[start : start + MAX_BLOCK_SIZE]
        indices, references, windows, is_reversed = _propose_pairs(_describe_windows(block), held_out_views)
        first, second, is_reversed = block[indices], held_out[references], is_reversed[:, None, None]
        alignment = align_pairs(
            torch.where(is_reversed, second, first), torch.where(is_reversed, first, second), windows
        )
        is_copy = alignment.is_detail_equal & (1 - alignment.correlation <= max_error)
        copies |= dict(zip((indices[is_copy] + start).tolist(), references[is_copy].tolist(), strict=True))
    copy_counts = torch.tensor([*copies.values()], dtype=torch.long).bincount()
    return {index: reference for index, reference in copies.items() if copy_counts[reference] <= MAX_COPY_COUNT}


def _measure_spacing(held_out: Tensor) -> float:
    """Return the median, over `held_out`, of 1 - correlation with the most similar image that is not identical."""
    rows = _standardize_images(held_out.float())
    errors = 1 - rows[:: max(len(rows) // MAX_BLOCK_SIZE, 1)] @ rows.T
    return float(errors.masked_fill(errors < 1e-4, 1).amin(1).median())


def _describe_windows(sketches: Tensor) -> Tensor:
    """Return the unit-length descriptor of each window of each of `sketches`, as [N, windows, values]."""
    grid = F.affine_grid(WINDOWS, [len(WINDOWS), 1, DESCRIPTOR_SIDE, DESCRIPTOR_SIDE], align_corners=False)
    blurred = _blur_images(sketches.float(), DESCRIPTOR_BLUR)[None]  # the images are channels, so they share the grid
    views = F.grid_sample(blurred, grid.flatten(1, 2)[None], padding_mode="border", align_corners=False)[0]
    return _standardize_images(views.flatten(0, 1)).view(views.shape)


def _propose_pairs(views: Tensor, held_out_views: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return each pair's index in `views` and in `held_out_views`, its window, and whether the second is the crop."""
    scores = torch.cat(
        [
            torch.maximum(
                (block.flatten(0, 1) @ views[:, 0].T).view(len(block), len(WINDOWS), -1).amax(1).T,
                (views.flatten(0, 1) @ block[:, 0].T).view(len(views), len(WINDOWS), -1).amax(1),
            )
            for block in held_out_views.split(MAX_BLOCK_SIZE)
        ],
        dim=1,
    )
    top_scores, top_references = scores.topk(min(CANDIDATE_COUNT, len(held_out_views)))
    indices, ranks = (top_scores >= MIN_CANDIDATE_CORRELATION).nonzero().T
    references = top_references[indices, ranks]
    first, second = views[indices], held_out_views[references]
    best = torch.cat([(second * first[:, :1]).sum(2), (first * second[:, :1]).sum(2)], 1).argmax(1)
    return indices, references, WINDOWS[best % len(WINDOWS)], best >= len(WINDOWS)


def align_pairs(crops: Tensor, originals: Tensor, windows: Tensor) -> Alignment:
    """Register each of `crops` in its one of `originals`, starting from `windows`. Hopeless pairs measure 0."""
    result, pairs = (
        Alignment(torch.zeros(len(crops)), torch.zeros(len(crops), dtype=torch.bool)),
        torch.arange(len(crops)),
    )
    for blur, step_count, min_correlation in REFINEMENT_STAGES:
        if not len(pairs):
            return result
        targets, sources = _blur_images(crops[pairs].float(), blur), originals[pairs].float()
        windows = _refine_windows(targets, sources, windows, blur, step_count)
        warped = _blur_images(_resample_windows(sources, windows, "bicubic"), blur)
        correlation = _compute_correlation(targets, warped)
        is_retained = (correlation >= min_correlation) & (windows[:, :, :2].det().abs() >= MIN_WINDOW_AREA)
        pairs, windows = pairs[is_retained], windows[is_retained]
    is_transformed = (windows - WINDOWS[0]).abs().amax((1, 2)) > MAX_IDENTITY_ERROR
    # The coarse search cannot tell which image of a slightly cropped pair is the original, so either may be inside.
    scales, offsets = windows[:, :, :2].abs().sum(2), windows[:, :, 2].abs()
    is_inside = torch.minimum((scales + offsets).amax(1), ((1 + offsets) / scales).amax(1)) <= MAX_WINDOW_EXTENT
    result.correlation[pairs] = correlation[is_retained] * (is_transformed & is_inside)
    details = [(images - _blur_images(images, DETAIL_BLUR))[is_retained] for images in (targets, warped)]
    detail_power = details[0].square().mean((1, 2))
    detail_fraction = details[0].abs().mean((1, 2)) ** 2 / detail_power
    max_detail_error = (DETAIL_TOLERANCE * detail_fraction**2).clamp(max=MAX_DETAIL_ERROR)
    max_detail_error += (NOISE_LEVEL**2 / detail_power).clamp(max=MAX_NOISE_ERROR)
    result.is_detail_equal[pairs] = 1 - _compute_correlation(*details) <= max_detail_error
    return result


def _refine_windows(targets: Tensor, sources: Tensor, windows: Tensor, blur: float, step_count: int) -> Tensor:
    """Fit the scale and offset of `windows` along each axis, by inverse compositional Lucas-Kanade steps.

    `targets` are already blurred by `blur`. `sources` are blurred after resampling, so that their borders agree.
    """
    side = targets.shape[-1]
    coordinates = (2 * torch.arange(side) + 1) / side - 1
    normalized = _standardize_images(targets)
    dy, dx = torch.gradient(normalized.view(targets.shape), spacing=2 / side, dim=(1, 2))
    jacobian = torch.stack([dx * coordinates, dy * coordinates[:, None], dx, dy], 1).flatten(2)  # [N, 4, pixels]
    inverse_hessian = torch.linalg.inv(jacobian @ jacobian.mT + 1e-3 * torch.eye(4))
    for _ in range(step_count):
        residual = _standardize_images(_blur_images(_resample_windows(sources, windows), blur)) - normalized
        step = (inverse_hessian @ (jacobian * residual[:, None]).sum(2, keepdim=True)).clamp(-0.2, 0.2)
        linear = windows[:, :, :2] / (1 + step[:, :2].mT)
        windows = torch.cat([linear, windows[:, :, 2:] - linear @ step[:, 2:]], 2)
    return windows


def _resample_windows(images: Tensor, windows: Tensor, mode: str = "bilinear") -> Tensor:
    grid = F.affine_grid(windows, [len(images), 1, *images.shape[1:]], align_corners=False)
    return F.grid_sample(images[:, None], grid, mode, padding_mode="border", align_corners=False)[:, 0]


def _blur_images(images: Tensor, std: float) -> Tensor:
    positions = torch.arange(images.shape[-1])
    kernel = (-0.5 * ((positions[:, None] - positions) / std) ** 2).softmax(1)
    return kernel @ images @ kernel.T


def _standardize_images(images: Tensor) -> Tensor:
    """Flatten `images` to rows with zero mean and unit length. A flat image becomes zero."""
    rows = images.flatten(1)
    return F.normalize(rows - rows.mean(1, keepdim=True), eps=1)


def _compute_correlation(first: Tensor, second: Tensor) -> Tensor:
    return (_standardize_images(first) * _standardize_images(second)).sum(1)
