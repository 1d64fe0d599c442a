"""Decoding one file: formats, bit depths, orientation and size limits."""

import struct

import numpy as np
import pytest
from PIL import Image, ImageOps

from ds3l_fast.standalone.decode import UnreadableImageError, decode

GRAY = np.kron([[0, 80], [160, 255]], np.ones((8, 8))).astype(np.uint8)
SHAPE = (3, 16, 16)


def compute_max_error(path, expected=GRAY):
    return np.abs(decode(path, SHAPE).pixels - expected.astype(int)).max()


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("gray.bmp", Image.fromarray(GRAY)),
        ("palette.png", Image.fromarray(GRAY).convert("P")),
        ("cmyk.tiff", Image.fromarray(GRAY).convert("CMYK")),
        ("cmyk.jpg", Image.fromarray(GRAY).convert("CMYK")),
        ("16-bit.png", Image.fromarray(GRAY.astype(np.uint16) * 257)),
        ("16-bit.tif", Image.fromarray(GRAY.astype(np.uint16) * 257)),
        ("14-bit.pgm", Image.fromarray(GRAY.astype(np.uint16) * 64)),
        ("12-bit.tif", Image.fromarray(GRAY.astype(np.uint16) * 16)),
        ("12-bit-big-endian.tif", Image.fromarray((GRAY.astype(np.uint16) * 16).astype(">u2"))),
        ("10-bit.png", Image.fromarray(GRAY.astype(np.uint16) * 4)),
        ("8-bit-in-16.png", Image.fromarray(GRAY.astype(np.uint16))),
        ("8-bit-in-32.tif", Image.fromarray(GRAY.astype(np.int32))),
        ("float.tif", Image.fromarray(GRAY.astype(np.float32) / 255)),
        ("float-overshoot.tif", Image.fromarray(np.where(GRAY == 255, 1.02, GRAY / 255).astype(np.float32))),
        ("float-infinite.tif", Image.fromarray(np.where(GRAY == 255, np.inf, GRAY / 255).astype(np.float32))),
        ("float-bytes.tif", Image.fromarray(np.where(GRAY == 0, np.nan, GRAY).astype(np.float32))),
        ("ink.png", Image.fromarray(np.stack([0 * GRAY, 255 - GRAY], 2))),
        ("web.avif", Image.fromarray(GRAY).convert("RGB")),
        ("phone.heic", Image.fromarray(GRAY).convert("RGB")),
    ],
)
def test_every_format_decodes_to_same_pixels(tmp_path, name, image):
    image.save(tmp_path / name, quality=100) if name.endswith(("avif", "heic")) else image.save(tmp_path / name)
    assert compute_max_error(tmp_path / name) <= 2


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif", "heic"])
def test_every_orientation_is_applied_once(tmp_path, suffix):
    for orientation in range(1, 9):
        image = Image.fromarray(GRAY).convert("RGB")
        (exif := image.getexif())[274] = orientation
        image.save(
            path := tmp_path / f"rotated.{suffix}", exif=exif.tobytes(), **{"quality": 100} if suffix != "tif" else {}
        )
        assert compute_max_error(path, np.asarray(ImageOps.exif_transpose(image))[..., 0]) <= 4, orientation


def test_malformed_exif_preserves_image_and_orientation(tmp_path):
    tags = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack("<HHI4s", 282, 2, 3, b"72")  # a resolution as text
    Image.fromarray(np.rot90(GRAY)).save(tmp_path / "a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\x02\0" + tags + bytes(4))
    Image.fromarray(GRAY).save(tmp_path / "b.webp", exif=b"garbagegarbage", lossless=True)
    assert compute_max_error(tmp_path / "a.jpg") <= 2 and compute_max_error(tmp_path / "b.webp") == 0


def test_oversized_image_is_rejected_from_header(tmp_path):
    for side in 13_300, 100_000:
        (tmp_path / "huge.pgm").write_bytes(f"P5 {side} {side} 255 ".encode())
        with pytest.raises(UnreadableImageError, match="over the limit"):
            decode(tmp_path / "huge.pgm", SHAPE)
