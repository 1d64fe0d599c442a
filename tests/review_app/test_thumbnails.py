"""Thumbnail encoding."""

import io

import pytest
from PIL import ExifTags, Image

from ds3l_fast.review_app.thumbnails import encode_thumbnail


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_thumbnail_applies_exif_orientation_and_keeps_aspect_ratio(tmp_path, suffix):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (400, 200)).save(file := tmp_path / f"rotated.{suffix}", exif=exif)
    assert Image.open(io.BytesIO(encode_thumbnail(file, 100, {}))).size == (50, 100)
