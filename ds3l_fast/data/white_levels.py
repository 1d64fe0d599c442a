"""Chooses a run's ranges for images with more than 8 bits, so that a dark frame stays darker than a bright one."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ds3l_fast.standalone.bit_depth import (
    ALL_ENCODINGS,
    FLOAT_WHITE_LEVELS,
    INTEGER_WHITE_LEVELS,
    MAX_UNDERSHOOT,
    SampleStatistics,
    ValueRange,
    WhiteLevels,
    find_standard_range,
    get_overshoot,
)

# A level is an outlier if it is at least DEPTH_FACTOR times the level at this upper quantile.
OUTLIER_FRACTION = 0.1
DEPTH_FACTOR = 16  # four bits: a frame that is darker than this would be nearly black
# A lower level is a second bit depth if the maxima of images accumulate in the octave below it, and at most this
# fraction as many lie in the octave above. Dark frames have no reason to stop at a power of two.
MAX_OVERFLOW_FRACTION = 0.1
MIN_DEPTH_FRACTION = 0.2  # of the images below a level: those in its top octave


def compute_white_levels(images: Iterable[SampleStatistics], white_level: int = 0) -> WhiteLevels:
    """Return the ranges of each encoding in `images`. A positive `white_level` is used for every encoding instead."""
    if white_level:
        return {ALL_ENCODINGS: white_level}
    images_by_encoding: dict[str, list[SampleStatistics]] = defaultdict(list)
    for image in images:
        images_by_encoding[image.encoding].append(image)
    return {encoding: _compute_ranges(group) for encoding, group in sorted(images_by_encoding.items())}


def _compute_ranges(images: list[SampleStatistics]) -> int | list[list[float]]:
    """Return the entry of `WhiteLevels` for `images`, which have one encoding."""
    encoding = images[0].encoding
    peaks = [max(image.extrema.high, 0) for image in images]
    peak = _find_inlier_maximum(peaks)
    signed_minima = [-image.extrema.low for image in images if image.extrema.low < -MAX_UNDERSHOOT * peak]
    if len(signed_minima) > OUTLIER_FRACTION * len(images):
        extrema = ValueRange(-max(_find_inlier_maximum(signed_minima), peak), peak)
        return [list(find_standard_range(SampleStatistics(encoding, extrema)))]
    levels = [find_standard_range(SampleStatistics(encoding, ValueRange(0, high))).high for high in peaks]
    top_level = int(_find_inlier_maximum(levels))
    lower_levels = _find_lower_depths(images, top_level)
    return [[0, level] for level in (*lower_levels, top_level)] if lower_levels else top_level


def _find_inlier_maximum(levels: Sequence[float]) -> float:
    """Return the maximum of `levels`, excluding outliers that would make the other images nearly black."""
    quantile = sorted(levels, reverse=True)[int(OUTLIER_FRACTION * len(levels))]
    return max(level for level in levels if level < DEPTH_FACTOR * quantile or not quantile)


def _find_lower_depths(images: list[SampleStatistics], top_level: int) -> list[int]:
    """Return the white levels, in ascending order, of the bit depths in `images` that are far below `top_level`."""
    encoding, depths = images[0].encoding, [top_level]
    peaks = [image.extrema.high / get_overshoot(encoding) for image in images]
    for level in reversed(FLOAT_WHITE_LEVELS if "float" in encoding else INTEGER_WHITE_LEVELS):
        if DEPTH_FACTOR * level > depths[0]:
            continue
        lower_count = sum(peak <= level for peak in peaks)
        top_octave_count = sum(level / 2 < peak <= level for peak in peaks)
        overflow_count = sum(level < peak <= 2 * level for peak in peaks)
        if top_octave_count >= max(MIN_DEPTH_FRACTION * lower_count, overflow_count / MAX_OVERFLOW_FRACTION, 1):
            depths.insert(0, level)
    return depths[:-1]
