"""Thumbnails for the page: decoded as for training, but with the original aspect ratio."""

import io
from pathlib import Path

from PIL import ExifTags, Image

from ds3l_fast.standalone.bit_depth import WhiteLevels
from ds3l_fast.standalone.decode import DEFAULT_OPTIONS, FORMATS, DecodeOptions, decode
from ds3l_fast.standalone.errors import InputError, UnreadableImageError

TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
JPEG_QUALITY = 88


def encode_thumbnail(
    file: Path, max_size: int, white_levels: WhiteLevels, options: DecodeOptions = DEFAULT_OPTIONS
) -> bytes:
    """Return a JPEG of `file` whose width and height are at most `max_size` pixels."""
    width, height = _read_oriented_size(file) or (max_size, max_size)  # Pillow cannot open every TIFF
    scale = min(max_size / max(width, height), 1)
    try:
        pixels = decode(
            file, (3, max(round(height * scale), 1), max(round(width * scale), 1)), white_levels, options
        ).pixels
    except UnreadableImageError as error:
        raise InputError(f"Cannot read {file.name}: {error}.") from error
    Image.fromarray(pixels.transpose(1, 2, 0)).save(jpeg := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
    return jpeg.getvalue()


def _read_oriented_size(file: Path) -> tuple[int, int] | None:
    try:
        with Image.open(file, formats=FORMATS) as image:
            # Pillow reports a TIFF's size with its orientation already applied.
            is_transposed = (
                image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in TRANSPOSED_ORIENTATIONS
            )
            return (image.height, image.width) if is_transposed else image.size
    except Exception:  # `decode` reports the error if the file is unreadable
        return None
