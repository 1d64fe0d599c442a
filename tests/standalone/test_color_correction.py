"""ICC profiles, and the background of transparent images."""

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageCms, ImageDraw

from ds3l_fast.standalone.decode import DecodeOptions, decode

SHAPE = (3, 16, 16)
COLORS = np.random.default_rng(0).integers(60, 200, (16, 16, 3), np.uint8)
SRGB, ADOBE_RGB = imagecodecs.cms_profile("srgb"), imagecodecs.cms_profile("adobergb")


def read_pixels(path, **options):
    return decode(path, SHAPE, options=DecodeOptions(**options)).pixels.transpose(1, 2, 0).astype(int)


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
def test_profile_is_converted_to_srgb(tmp_path, suffix):
    stored = imagecodecs.cms_transform(COLORS, SRGB, ADOBE_RGB, colorspace="rgb", outcolorspace="rgb")
    Image.fromarray(stored).save(path := tmp_path / f"adobe.{suffix}", icc_profile=ADOBE_RGB, lossless=True)
    assert np.abs(read_pixels(path) - COLORS).max() <= 3 < np.abs(stored - COLORS.astype(int)).max()
    assert (read_pixels(path, color_correction=False) == stored).all()


def test_linear_gray_profile_is_converted_to_srgb(tmp_path):
    profile = imagecodecs.cms_profile("gray", gamma=1.0)
    Image.new("L", (16, 16), 128).save(tmp_path / "linear.png", icc_profile=profile)
    assert np.abs(read_pixels(tmp_path / "linear.png") - 188).max() <= 1


@pytest.mark.parametrize(
    "profile",
    [SRGB, ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), ADOBE_RGB[:99], b"garbage"],
    ids=["sRGB", "Pillow's sRGB", "truncated", "garbage"],
)
def test_srgb_and_corrupt_profiles_change_no_pixel(tmp_path, profile):
    Image.fromarray(COLORS).save(tmp_path / "image.png", icc_profile=profile)
    assert (read_pixels(tmp_path / "image.png") == COLORS).all()


@pytest.mark.parametrize(("color", "background"), [("white", 0), ("yellow", 0), ("black", 255), ("red", 255)])
def test_drawing_on_transparency_is_visible(tmp_path, color, background):
    image = Image.new("RGBA", (16, 16))
    ImageDraw.Draw(image).line((0, 8, 15, 8), color, 2)
    image.save(tmp_path / "drawing.png")
    pixels = read_pixels(tmp_path / "drawing.png")
    assert (pixels[0] == background).all() and np.abs(pixels[8] - background).max() == 255
