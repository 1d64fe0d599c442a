"""Reads the samples that Pillow drops or truncates: TIFFs with several pages, bands or bytes, and 16-bit color PNGs.

tifffile and imagecodecs are imported on first use, so that other formats do not pay for them.
"""

import logging
from collections.abc import Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from ds3l_fast.standalone.errors import UnreadableImageError

MAX_PIXELS = 175_000_000
SIZE_MESSAGE = f"over the limit of {MAX_PIXELS:,} pixels"
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB = range(3)  # values of the TIFF tag PhotometricInterpretation
ASSOCIATED_ALPHA, UNASSOCIATED_ALPHA = 1, 2  # values of the TIFF tag ExtraSamples
ORIENTATION_TAG, GDAL_NODATA_TAG = 274, 42113
# A band that is tagged as alpha holds a measurement, such as near infrared, if more than this fraction of its samples
# are partly transparent, and less than this fraction of the visible ones are opaque.
ALPHA_TEST_FRACTION = 0.1

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # its remarks on malformed tags are not printed


class Raster(NamedTuple):
    """The selected channels of an image, as stored."""

    samples: np.ndarray  # [height, width, 1 to 3]
    alpha: np.ndarray | None = None  # [height, width] uint8
    is_premultiplied: bool = False
    is_inverted: bool = False  # 0 is white
    orientation: int = 1  # as in EXIF
    icc_profile: bytes | None = None
    unread_channel_count: int = 0  # channels that were dropped although `channels` did not ask for that


def get_channel_indices(channels: Sequence[int], channel_count: int) -> list[int]:
    """Return the indices of `channels`, which count from 1, or of all `channel_count` channels if it is empty."""
    if not channels and channel_count > 3:
        raise UnreadableImageError(
            f"it has {channel_count} channels (bands or pages); select up to three with --channels of train, "
            "as in --channels 4,3,2"
        )
    if max(channels, default=0) > channel_count:
        raise UnreadableImageError(f"--channels selects channel {max(channels)}, and it has only {channel_count}")
    return [number - 1 for number in channels] or list(range(channel_count))


def read_16_bit_png(content: bytes, channels: Sequence[int]) -> Raster:
    """Return `channels` of a PNG `content` with 16-bit RGB, RGBA or gray-and-alpha samples."""
    import imagecodecs

    samples, alpha = imagecodecs.png_decode(content), None
    if samples.shape[2] in (2, 4):
        samples, alpha = samples[..., :-1], _scale_alpha(samples[..., -1])
    return Raster(samples[..., get_channel_indices(channels, samples.shape[2])], alpha)


def open_tiff(stream: IO[bytes]) -> Any:
    import tifffile

    return tifffile.TiffFile(stream, is_ome=False)  # OME metadata can refer to other files


def list_full_size_pages(tiff: Any) -> list[Any]:
    """Return the pages of `tiff` that are laid out like its first, which excludes thumbnails, overviews and masks."""
    first = tiff.pages.first
    return [page for page in tiff.pages if (page.shaped, page.dtype) == (first.shaped, first.dtype)]


def requires_tifffile(pages: list[Any]) -> bool:
    """Return whether `pages` hold grayscale or RGB samples other than one page of plain 8-bit pixels."""
    first = pages[0]
    if first.photometric not in (WHITE_IS_ZERO, BLACK_IS_ZERO, RGB) or first.bitspersample in (1, 2, 4):
        return False
    is_plain = first.dtype == np.uint8 and first.samplesperpixel == (3 if first.photometric == RGB else 1)
    return len(pages) > 1 or not is_plain


def read_tiff(pages: list[Any], channels: Sequence[int]) -> Raster:
    """Return `channels` of `pages`. Channels are numbered through the bands of each page in turn.

    By default an RGB file gives the colors of its first page, and a grayscale file gives all its channels.
    """
    first = pages[0]
    if first.size > 4 * MAX_PIXELS:
        raise UnreadableImageError(SIZE_MESSAGE)
    bands = _read_bands(first)
    if first.is_shaped and len(bands) == 1 and 1 < first.imagewidth < min(len(pages), first.imagelength):
        # tifffile stores an array [height, width, channels] as one page per image row.
        if first.size * len(pages) > 4 * MAX_PIXELS:
            raise UnreadableImageError(SIZE_MESSAGE)
        bands, pages = np.stack([page.asarray() for page in pages]).transpose(2, 0, 1), pages[:1]
    alpha, alpha_kind = None, first.extrasamples[0] if len(first.extrasamples) == 1 else None
    has_alpha = alpha_kind == ASSOCIATED_ALPHA or (alpha_kind == UNASSOCIATED_ALPHA and _is_transparency(bands[-1]))
    if has_alpha and len(bands) not in channels:
        alpha = _scale_alpha(bands[-1])
    band_count = len(bands) - (alpha is not None)
    channel_count, is_rgb = band_count * len(pages), first.photometric == RGB
    indices = get_channel_indices(channels or ((1, 2, 3) if is_rgb else ()), channel_count)
    locations = [divmod(index, band_count) for index in indices]
    samples = np.stack([(_read_bands(pages[page]) if page else bands)[band] for page, band in locations], 2)
    if GDAL_NODATA_TAG in first.tags and first.nodata != 0:
        samples = np.where(samples == first.nodata, np.nan if samples.dtype.kind == "f" else 0, samples)
    return Raster(
        samples,
        alpha,
        is_premultiplied=alpha_kind == ASSOCIATED_ALPHA,
        is_inverted=first.photometric == WHITE_IS_ZERO,
        orientation=int(first.tags.valueof(ORIENTATION_TAG, 1)),
        icc_profile=first.iccprofile,
        unread_channel_count=0 if channels else channel_count - len(indices),
    )


def _read_bands(page: Any) -> np.ndarray:
    """Return the samples of `page` as [bands, height, width]. Each slice of a volume counts as a band."""
    samples = page.asarray(squeeze=False, maxworkers=1)  # [planar bands, depth, height, width, interleaved bands]
    if samples.dtype.kind == "c":
        samples = np.abs(samples)
    return np.moveaxis(samples, 4, 2).reshape(-1, *samples.shape[2:4])


def _get_opaque_value(alpha: np.ndarray) -> int:
    return 1 if alpha.dtype.kind == "f" else int(np.iinfo(alpha.dtype).max)


def _scale_alpha(alpha: np.ndarray) -> np.ndarray:
    return np.nan_to_num(alpha * np.float32(255 / _get_opaque_value(alpha))).round().clip(0, 255).astype(np.uint8)


def _is_transparency(band: np.ndarray) -> bool:
    """Writers tag any fourth band as alpha by default, so the tag alone does not decide it."""
    opaque_count, visible_count = np.count_nonzero(band == _get_opaque_value(band)), np.count_nonzero(band)
    is_mostly_binary = visible_count - opaque_count <= ALPHA_TEST_FRACTION * band.size
    return bool(opaque_count and (is_mostly_binary or opaque_count >= ALPHA_TEST_FRACTION * visible_count))
