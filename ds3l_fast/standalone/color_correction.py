"""Converts a Pillow image to sRGB: applies its ICC profile, and composites its transparent areas."""

import io
from functools import lru_cache
from itertools import product

import numpy as np
from PIL import Image, ImageCms

PROFILE_MODES = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}  # by the color space in bytes 16 to 19 of a profile
MAX_SRGB_ERROR = 2  # out of 255. The many sRGB profiles differ by this much, and are not applied
PROBE_VALUES = (0, 16, 64, 128, 192, 255)
# An image is a light drawing if MIN_LIGHT_FRACTION of its visible area has at least LIGHT_LUMA, out of 255.
LIGHT_LUMA, MIN_LIGHT_FRACTION = 200, 0.9
MAX_DRAWING_OPACITY = 0.75  # mean alpha. A more opaque image, such as a page with rounded corners, has a background


def composite_on_background(image: Image.Image, detect_light_drawing: bool) -> Image.Image:
    """Return `image` in RGB, on white or, if `detect_light_drawing` and it would be invisible there, on black."""
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    background = "black" if detect_light_drawing and _is_light_drawing(layer) else "white"
    return Image.alpha_composite(Image.new("RGBA", image.size, background), layer).convert("RGB")


def _is_light_drawing(layer: Image.Image) -> bool:
    alpha = layer.getchannel("A")
    if not 0 < np.dot(alpha.histogram(), np.arange(256)) <= MAX_DRAWING_OPACITY * 255 * layer.width * layer.height:
        return False
    luma_counts = layer.convert("L").histogram(mask=alpha)
    return sum(luma_counts[LIGHT_LUMA:]) >= MIN_LIGHT_FRACTION * sum(luma_counts)


def find_srgb_transform(profile: object, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from the ICC `profile` of an image of `mode`.

    Returns None if `profile` is absent, equivalent to sRGB, corrupt, or for another color space.
    """
    if not isinstance(profile, bytes):
        return None
    image_mode = "CMYK" if mode == "CMYK" else "L" if Image.getmodebase(mode) == "L" else "RGB"
    return _build_transform(profile, image_mode) if PROFILE_MODES.get(profile[16:20]) == image_mode else None


@lru_cache(maxsize=32)
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:  # viewers also show such an image without its profile
        return None
    colors = np.array(list(product(PROBE_VALUES, repeat=Image.getmodebands(mode))), np.uint8)
    probe = Image.frombytes(mode, (len(colors), 1), colors.tobytes())
    error = np.abs(np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))).max()
    return transform if error > MAX_SRGB_ERROR else None
