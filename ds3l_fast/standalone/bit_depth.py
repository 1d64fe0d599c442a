"""Scales samples of more than 8 bits to uint8. Such files rarely record which values are black and white."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

INTEGER_WHITE_LEVELS = tuple(2**bits - 1 for bits in range(8, 33, 2))
FLOAT_WHITE_LEVELS = (1, 4, 16, 64, *INTEGER_WHITE_LEVELS)
FLOAT_OVERSHOOT = 1.25  # resampling and filtering leave floats slightly outside their range
MAX_UNDERSHOOT = 0.25  # negative values within this fraction of the maximum are noise, and are clipped to black
NODATA_VALUE, MIN_VALID_VALUE = -9999, -1e30  # geospatial rasters mark missing samples with these, or with less
MAX_HOT_PIXEL_FRACTION, MAX_HOT_PIXEL_COUNT = 0.001, 100  # defective sensor pixels, which do not set the range
MIN_TRIMMED_PIXEL_COUNT = 64  # in a smaller image, every pixel sets the range
ALL_ENCODINGS = "*"  # the key in `WhiteLevels` of an explicit white level, to which every image is clipped

# By encoding: a white level, whose black level is 0, or else the [black, white] ranges that occur in a run.
type WhiteLevels = Mapping[str, int | Sequence[Sequence[float]]]


class ValueRange(NamedTuple):
    low: float
    high: float


class SampleStatistics(NamedTuple):
    """Describes the samples of an image with more than 8 bits."""

    encoding: str  # such as "TIFF 16-bit"
    extrema: ValueRange  # of the valid samples, excluding hot pixels


def compute_statistics(samples: np.ndarray, file_format: str) -> SampleStatistics:
    """Return the statistics of `samples` [height, width, channels] from a file of `file_format`, such as "PNG"."""
    # Saved runs name every integer type other than uint16 "32-bit".
    depth = "float" if samples.dtype.kind == "f" else "16-bit" if samples.dtype.str[1:] == "u2" else "32-bit"
    encoding = f"{file_format} {depth}{' color' * (samples.shape[2] > 1)}"
    valid = samples.ravel()
    if not (float(valid.min()) > NODATA_VALUE and math.isfinite(valid.max())):
        valid = valid[np.isfinite(valid) & (valid != NODATA_VALUE) & (valid > np.float64(MIN_VALID_VALUE))]
    return SampleStatistics(encoding, _compute_trimmed_extrema(valid, samples.shape[2]))


def _compute_trimmed_extrema(samples: np.ndarray, channel_count: int) -> ValueRange:
    """Return the extrema of the flat `samples` without a few pixels at each end, unless only zeros would remain."""
    if not samples.size:
        return ValueRange(0, 0)
    if (pixel_count := samples.size // channel_count) >= MIN_TRIMMED_PIXEL_COUNT:
        trim_count = channel_count * min(math.ceil(MAX_HOT_PIXEL_FRACTION * pixel_count), MAX_HOT_PIXEL_COUNT)
        partitioned = np.partition(samples, trim_count)
        low = float(partitioned[trim_count])
        partitioned.partition(-trim_count - 1)
        if any(extrema := ValueRange(low, float(partitioned[-trim_count - 1]))):
            return extrema
    return ValueRange(float(samples.min()), float(samples.max()))


def get_overshoot(encoding: str) -> float:
    """Return the factor by which samples of `encoding` may exceed their range."""
    return FLOAT_OVERSHOOT if "float" in encoding else 1


def find_standard_range(statistics: SampleStatistics) -> ValueRange:
    """Return the narrowest common range that holds an image. A signed range is a power of two on each side of 0."""
    low, high = (value / get_overshoot(statistics.encoding) for value in statistics.extrema)
    if low < -MAX_UNDERSHOOT * max(high, 0):
        magnitude = 2.0 ** math.ceil(math.log2(max(-low, high, 1)))
        return ValueRange(-magnitude, 0 if high <= 0 and magnitude > 1 else magnitude)  # decibels end at 0
    levels = FLOAT_WHITE_LEVELS if "float" in statistics.encoding else INTEGER_WHITE_LEVELS
    return ValueRange(0, next((level for level in levels if level >= high), int(statistics.extrema.high)))


def select_range(statistics: SampleStatistics, white_levels: WhiteLevels) -> ValueRange:
    """Return the explicit range in `white_levels`, the first that holds the image, or its own standard range."""
    if isinstance(explicit_level := white_levels.get(ALL_ENCODINGS), int):
        return ValueRange(0, explicit_level)
    levels = white_levels.get(statistics.encoding, ())
    (low, high), overshoot = statistics.extrema, get_overshoot(statistics.encoding)
    for black, white in [(0, levels)] if isinstance(levels, int) else levels:
        if high <= white * overshoot and low >= (black * overshoot or -MAX_UNDERSHOOT * white):
            return ValueRange(black, white)
    return find_standard_range(statistics)


def scale_to_uint8(samples: np.ndarray, value_range: ValueRange) -> np.ndarray:
    """Map `value_range` of `samples` linearly to [0, 255], and clip. NaN becomes 0."""
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = samples.astype(np.float32)
        scaled -= value_range.low
        scaled *= 255 / (value_range.high - value_range.low)
    return np.nan_to_num(scaled.round(out=scaled).clip(0, 255, out=scaled), copy=False).astype(np.uint8)
