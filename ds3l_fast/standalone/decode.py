"""Decodes an image file to a uint8 array of a fixed shape, oriented and composited as a viewer shows it.

It imports neither torch nor the rest of ds3l, so that it can be used with an exported model.
"""

import threading
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from ds3l_fast.standalone.bit_depth import (
    SampleStatistics,
    WhiteLevels,
    compute_statistics,
    scale_to_uint8,
    select_range,
)
from ds3l_fast.standalone.color_correction import composite_on_background, find_srgb_transform
from ds3l_fast.standalone.errors import UnreadableImageError
from ds3l_fast.standalone.rasters import (
    MAX_PIXELS,
    SIZE_MESSAGE,
    TIFF_SIGNATURES,
    Raster,
    get_channel_indices,
    list_full_size_pages,
    open_tiff,
    read_16_bit_png,
    read_tiff,
    requires_tifffile,
)

LARGE_IMAGE_PIXELS = 50_000_000  # a larger image takes gigabytes to decode, so only one is decoded at a time
FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF"]
TRUNCATED_PNG_MODES = ("RGB;16B", "RGBA;16B", "LA;16B")  # raw modes of which Pillow keeps only the high byte
EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

with suppress(ImportError):  # optional in an export, where only HEIC images need it
    import pillow_heif

    pillow_heif.register_heif_opener()
    FORMATS.append("HEIF")
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit
warnings.filterwarnings("ignore", category=UserWarning, module="PIL.TiffImagePlugin")  # on malformed EXIF tags
_large_image_lock = threading.Lock()


class DecodeOptions(NamedTuple):
    """The settings of a run that affect decoding. An export's metadata has them as `decode_options`."""

    channels: Sequence[int] = ()  # up to three channel numbers, from 1. Empty selects the file's own colors
    color_correction: bool = True  # apply ICC profiles, and composite light drawings on black


class ImageProperties(NamedTuple):
    size: tuple[int, int]  # width and height before resizing, in either orientation
    statistics: SampleStatistics | None = None  # only of an image with more than 8 bits
    unread_channel_count: int = 0  # further bands and pages of a color TIFF


class DecodedImage(NamedTuple):
    pixels: np.ndarray  # [channels, height, width] uint8
    properties: ImageProperties


class _SourceImage(NamedTuple):
    image: Image.Image  # oriented, with 8 bits
    icc_profile: bytes | None
    properties: ImageProperties


DEFAULT_OPTIONS = DecodeOptions()


def decode(
    path: str | Path,
    shape: Sequence[int],
    white_levels: WhiteLevels | None = None,
    options: DecodeOptions = DEFAULT_OPTIONS,
) -> DecodedImage:
    """Read an image, apply its EXIF orientation, composite it, resize it, and convert it to sRGB.

    Args:
        path: The image file.
        shape: Channels (1 or 3), height and width of the result.
        white_levels: By encoding, the values that map to 0 and 255 in images with more than 8 bits. An image that
            exceeds them gets the narrowest common range that holds it. The key "*" is a white level for every
            encoding, and larger values are clipped.
        options: The channels to read, and whether to correct colors.

    Raises:
        UnreadableImageError: The file is missing, corrupt, in an unsupported format or larger than MAX_PIXELS, or
            `options.channels` does not fit it.
    """
    channel_count, height, width = shape
    try:
        with Path(path).open("rb") as stream, ExitStack() as resources:
            source = _read_source(stream, 2 * max(height, width), white_levels or {}, options.channels, resources)
            image = _render_rgb(source, (width, height), options)
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(SIZE_MESSAGE) from error
    except UnidentifiedImageError as error:
        if "HEIF" not in FORMATS and Path(path).suffix.lower() in (".heic", ".heif", ".hif"):
            raise UnreadableImageError("HEIC needs pillow-heif: pip install pillow-heif") from error
        raise UnreadableImageError("not a JPEG, PNG, WebP, AVIF, HEIC, BMP, TIFF or GIF image") from error
    except (UnreadableImageError, MemoryError):
        raise
    except Exception as error:  # each codec raises its own exception types
        reason = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0]
        raise UnreadableImageError(reason or type(error).__name__) from error
    pixels = np.asarray(image.convert("L"))[None] if channel_count == 1 else np.asarray(image).transpose(2, 0, 1)
    return DecodedImage(np.ascontiguousarray(pixels), source.properties)


def _read_source(
    stream: IO[bytes], min_side: int, white_levels: WhiteLevels, channels: Sequence[int], resources: ExitStack
) -> _SourceImage:
    """Decode `stream`, at a reduced size of at least `min_side` if it is a JPEG. `resources` holds files and locks."""
    unread_page_count, signature = 0, stream.read(4)
    stream.seek(0)
    if signature in TIFF_SIGNATURES:
        pages = list_full_size_pages(resources.enter_context(open_tiff(stream)))
        if requires_tifffile(pages):
            _check_size(pages[0].imagewidth * pages[0].imagelength)
            if pages[0].size > LARGE_IMAGE_PIXELS:
                resources.enter_context(_large_image_lock)
            return _convert_raster(read_tiff(pages, channels), "TIFF", white_levels)
        unread_page_count = len(pages) - 1
    file = resources.enter_context(Image.open(stream, formats=FORMATS))
    size = file.size
    _check_size(file.width * file.height)
    file.draft(None, (min_side, min_side))
    if file.width * file.height > LARGE_IMAGE_PIXELS:
        resources.enter_context(_large_image_lock)
    if raster := _read_high_depth_raster(file, stream, channels):
        raster = raster._replace(orientation=_read_orientation(file), icc_profile=file.info.get("icc_profile"))
        return _convert_raster(raster, str(file.format), white_levels)
    image = _apply_orientation(file, _read_orientation(file))
    if channels:
        bands = np.asarray(composite_on_background(image, detect_light_drawing=False))
        image = _make_image(bands[..., get_channel_indices(channels, 3)])
    return _SourceImage(image, file.info.get("icc_profile"), ImageProperties(size, None, unread_page_count))


def _check_size(pixel_count: int) -> None:
    if pixel_count > MAX_PIXELS:
        raise UnreadableImageError(SIZE_MESSAGE)


def _read_high_depth_raster(file: ImageFile.ImageFile, stream: IO[bytes], channels: Sequence[int]) -> Raster | None:
    """Return the samples of `file` if they have more than 8 bits. Pillow's own conversion clips or truncates them."""
    if file.format == "PNG" and file.tile and file.tile[0].args in TRUNCATED_PNG_MODES:
        stream.seek(0)
        return read_16_bit_png(stream.read(), channels)
    if file.mode[:4] not in ("I;16", "I", "F"):
        return None
    samples = np.asarray(file)
    alpha = (samples != file.info["transparency"]) * np.uint8(255) if "transparency" in file.info else None
    return Raster(samples[..., None][..., get_channel_indices(channels, 1)], alpha)


def _convert_raster(raster: Raster, file_format: str, white_levels: WhiteLevels) -> _SourceImage:
    samples, statistics = raster.samples, None
    if samples.dtype != np.uint8:
        statistics = compute_statistics(samples, file_format)
        samples = scale_to_uint8(samples, select_range(statistics, white_levels))
    image = _make_image(255 - samples if raster.is_inverted else samples)
    if raster.alpha is not None:
        mode = image.mode + ("a" if raster.is_premultiplied else "A")
        image = Image.merge(mode, (*image.split(), Image.fromarray(raster.alpha))).convert(mode.upper())
    properties = ImageProperties(image.size, statistics, raster.unread_channel_count)
    return _SourceImage(_apply_orientation(image, raster.orientation), raster.icc_profile, properties)


def _make_image(samples: np.ndarray) -> Image.Image:
    """Convert uint8 `samples` [height, width, 1 to 3]. One channel is gray, and two are red and green."""
    if samples.shape[2] == 2:
        samples = np.pad(samples, ((0, 0), (0, 0), (0, 1)))
    return Image.fromarray(samples[..., 0] if samples.shape[2] == 1 else samples)


def _read_orientation(file: Image.Image) -> int:
    file.load()  # for a TIFF, this applies the orientation and removes the tag
    try:
        return int(file.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # an unparsable EXIF block has no orientation, and viewers show the image as stored
        return 1


def _apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    """Replaces `ImageOps.exif_transpose`, which writes all tags back and so fails on any malformed one."""
    return image.transpose(EXIF_TRANSPOSES[orientation]) if orientation in EXIF_TRANSPOSES else image


def _render_rgb(source: _SourceImage, size: tuple[int, int], options: DecodeOptions) -> Image.Image:
    """Return `source` in sRGB at `size`. The ICC profile is applied after resizing, when there are few pixels."""
    image, uses_profile = source.image, options.color_correction and not options.channels
    transform = find_srgb_transform(source.icc_profile, image.mode) if uses_profile else None
    if not (transform and image.mode == "CMYK"):
        image = composite_on_background(image, detect_light_drawing=options.color_correction)
    image = image.resize(size, Image.Resampling.BICUBIC)
    return transform.apply(image.convert(transform.input_mode)) if transform else image
