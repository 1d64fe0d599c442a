"""Decoding what instruments write: TIFF bands and pages, sample types and 16-bit color."""

import imagecodecs
import numpy as np
import pytest
import tifffile

from ds3l_fast.standalone.decode import DecodeOptions, UnreadableImageError, decode

BANDS = np.random.default_rng(0).integers(0, 256, (13, 16, 20), np.uint8)
GRAY, COLOR = BANDS[0], BANDS[:3]  # channels first
INTERLEAVED = {"photometric": "minisblack", "planarconfig": "contig"}


def interleave(bands):
    return np.ascontiguousarray(np.moveaxis(bands, 0, 2))


def assert_decodes_to(path, expected, channels=()):
    pixels = decode(path, (3, *expected.shape[-2:]), options=DecodeOptions(channels)).pixels
    assert np.abs(pixels - expected.astype(int)).max() <= 1


TIFF_CASES = {
    "one channel a page": (COLOR, {"photometric": "minisblack"}, COLOR),
    "two pages": (BANDS[:2], {"imagej": True}, COLOR * np.array([1, 1, 0])[:, None, None]),
    "three gray bands": (interleave(COLOR), INTERLEAVED, COLOR),
    "planar 16-bit": (COLOR * np.uint16(257), {"photometric": "rgb", "planarconfig": "separate"}, COLOR),
    "float color": (interleave(COLOR) / 255, {"photometric": "rgb"}, COLOR),
    "12-bit color": (interleave(COLOR) * np.uint16(16), {"photometric": "rgb", "compression": "lzw"}, COLOR),
    "infrared tagged as alpha": (interleave(BANDS[:4]), {"photometric": "rgb"}, COLOR),
    "true alpha": (
        interleave([*COLOR, (GRAY > 99) * np.uint8(255)]),
        {"photometric": "rgb"},
        np.where(GRAY > 99, COLOR, 255),
    ),
    "premultiplied alpha": (
        interleave([*0 * COLOR, GRAY]),
        {"photometric": "rgb", "extrasamples": ["assocalpha"]},
        255 - GRAY,
    ),
    "white is zero": (65_535 - GRAY * np.uint16(257), {"photometric": "miniswhite"}, GRAY),
    "8-bit white is zero": (255 - GRAY, {"photometric": "miniswhite"}, GRAY),
    "unsigned 32-bit": (GRAY * np.uint32(0x01010101), {"bigtiff": True}, GRAY),
    "signed 16-bit": ((GRAY * np.int32(257) - 32_768).astype(np.int16), {}, GRAY),
    "negative floats": ((GRAY / 127.5 - 1).astype(np.float32), {}, GRAY),
    "decibels": ((GRAY / 255 - 1) * 32, {}, GRAY),
    "missing samples": (np.where(GRAY < 9, -9999, GRAY / 255), {}, GRAY * (GRAY >= 9)),
    "declared missing samples": (
        np.where(GRAY < 9, 65_535, GRAY * np.uint16(16)),
        {"extratags": [(42113, "s", 0, "65535")]},
        GRAY * (GRAY >= 9),
    ),
    "rotated 16-bit": (np.rot90(GRAY) * np.uint16(257), {"extratags": [(274, "H", 1, 6)]}, GRAY),
}


@pytest.mark.parametrize(("samples", "options", "expected"), TIFF_CASES.values(), ids=TIFF_CASES)
def test_tiff_decodes_like_8_bit_image(tmp_path, samples, options, expected):
    tifffile.imwrite(tmp_path / "image.tif", samples, **options)
    assert_decodes_to(tmp_path / "image.tif", expected)


@pytest.mark.parametrize(
    ("samples", "options"),
    [(BANDS, {}), (interleave(BANDS), INTERLEAVED), (BANDS, {"planarconfig": "separate"}), (interleave(BANDS), {})],
    ids=["pages", "interleaved", "planar", "one page a row"],
)
def test_more_than_three_channels_require_selection(tmp_path, samples, options):
    tifffile.imwrite(path := tmp_path / "bands.tif", samples * np.uint16(16), **options)
    with pytest.raises(UnreadableImageError, match="13 channels.*--channels"):
        assert_decodes_to(path, COLOR)
    with pytest.raises(UnreadableImageError, match="channel 14, and it has only 13"):
        assert_decodes_to(path, COLOR, channels=(14,))
    assert_decodes_to(path, BANDS[[12, 2, 1]], channels=(13, 3, 2))


def test_channels_select_from_8_bit_color_and_from_band_tagged_as_alpha(tmp_path):
    imagecodecs.imwrite(tmp_path / "color.png", interleave(COLOR))
    tifffile.imwrite(tmp_path / "infrared.tif", interleave(BANDS[:4]), photometric="rgb")
    assert_decodes_to(tmp_path / "color.png", BANDS[1], channels=(2,))
    assert_decodes_to(tmp_path / "infrared.tif", BANDS[[3, 0, 1]], channels=(4, 1, 2))


def test_overview_page_is_not_a_channel(tmp_path):
    with tifffile.TiffWriter(tmp_path / "pyramid.tif") as writer:
        writer.write(GRAY)
        writer.write(GRAY[::2, ::2], subfiletype=1)
    assert_decodes_to(tmp_path / "pyramid.tif", GRAY)


def test_12_bit_color_png_decodes_like_8_bit_image(tmp_path):
    imagecodecs.imwrite(tmp_path / "color.png", interleave(COLOR) * np.uint16(16))
    assert_decodes_to(tmp_path / "color.png", COLOR)


@pytest.mark.parametrize("length", [4, 8, 100, 600])
def test_truncated_tiff_is_unreadable(tmp_path, length):
    tifffile.imwrite(path := tmp_path / "image.tif", GRAY * np.uint16(257))
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(UnreadableImageError):
        decode(path, (3, 8, 8))
