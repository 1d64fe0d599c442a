"""What a run decides for all of its images: value ranges, channels and warnings."""

import re
from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ds3l_fast import InputError, Run, export, predict, train
from ds3l_fast.core.logging import log_scope
from ds3l_fast.core.settings import Settings
from ds3l_fast.data.decode_options import get_decode_options
from ds3l_fast.data.image_folder import load_directory_split
from ds3l_fast.data.white_levels import compute_white_levels
from ds3l_fast.standalone.bit_depth import SampleStatistics, ValueRange, compute_statistics, select_range
from ds3l_fast.standalone.sort import ExportedSorter
from tests.support.images import SMALL_RUN


def make_statistics(peaks, encoding="PNG 16-bit", low=0):
    return [SampleStatistics(encoding, ValueRange(low, peak)) for peak in peaks]


@given(st.lists(st.sampled_from([100, 1000, 4000]), min_size=5, max_size=20), st.integers(0, 2))
def test_white_level_ignores_dark_frames_and_outliers(dark_peaks, outlier_count):
    images = make_statistics(dark_peaks + [4000] * 20 + [65535] * outlier_count) + make_statistics([1], "TIFF float")
    assert compute_white_levels(images) == {"PNG 16-bit": 4095, "TIFF float": 1}


def test_two_bit_depths_in_one_encoding_are_scaled_separately():
    images = make_statistics([900, 3000, 4000, 4095, 15_000, 40_000, 60_000, 65_535])
    levels = compute_white_levels(images)
    assert [select_range(image, levels).high for image in images] == [4095] * 4 + [65_535] * 4
    assert compute_white_levels(images, white_level=65_535) == {"*": 65_535}


def test_explicit_white_level_clips_every_image():
    levels = compute_white_levels(make_statistics([4000]), white_level=3000)
    images = make_statistics([100, 9000, 65_535]) + make_statistics([65_535], "TIFF 16-bit color")
    assert {select_range(image, levels) for image in images} == {(0, 3000)}


@pytest.mark.parametrize(("dtype", "channel_count"), [(np.uint16, 1), (np.uint16, 3), (np.float32, 1)])
def test_hot_pixels_do_not_change_inferred_range(dtype, channel_count):
    samples = np.random.default_rng(0).integers(0, 4096, (112, 112, channel_count)).astype(dtype)
    samples[:3, :3] = 65_535
    statistics = compute_statistics(samples, "TIFF")
    assert select_range(statistics, compute_white_levels([statistics])) == select_range(statistics, {}) == (0, 4095)
    samples[:8, :8] = 65_535  # a highlight
    assert select_range(compute_statistics(samples, "TIFF"), {}) == (0, 65_535)


def test_continuum_of_exposures_is_one_bit_depth():
    assert compute_white_levels(make_statistics(np.geomspace(50, 65_535, 100))) == {"PNG 16-bit": 65_535}


def test_bright_frame_without_negative_values_shares_signed_range():
    images = make_statistics([0.2, 0.9], "TIFF float", low=-0.9) + make_statistics([1], "TIFF float", low=0.1)
    assert {select_range(image, compute_white_levels(images)) for image in images} == {(-1, 1)}


def test_noise_around_zero_in_dark_frames_is_not_signed_data():
    assert compute_white_levels(make_statistics([0.01, 0.01, 0.9, 1], "TIFF float", low=-0.01)) == {"TIFF float": 1}


def write_source(root, write_file, suffix):
    """Write two classes that differ in the value that is passed to `write_file(path, value)`."""
    for name, value in ("dark", 40), ("bright", 200):
        for index, stem in enumerate([*(f"labeled/{name}/{n}" for n in range(4)), f"unlabeled/{name}"]):
            (root / stem).parent.mkdir(parents=True, exist_ok=True)
            write_file(root / f"{stem}{suffix}", value + index)


def test_selected_channels_are_used_by_train_predict_and_exported_sorter(tmp_path, without_pool_outputs):
    def write_bands(path, value):
        bands = np.random.default_rng(value).integers(0, 300, (16, 16, 13), np.uint16)
        bands[..., 7] += 16 * value
        tifffile.imwrite(path, bands, photometric="minisblack", planarconfig="contig")

    write_source(source := tmp_path / "source", write_bands, ".tif")
    with pytest.raises(InputError, match="13 channels.*--channels"):
        train(source, out=tmp_path / "refused", **SMALL_RUN)
    run = train(source, out=tmp_path / "run", channels=[8], guard=False, **SMALL_RUN)
    export(run, tmp_path / "sorter")
    files = [str(file) for file in sorted(source.glob("unlabeled/*"))]
    for rows in predict(run, files), ExportedSorter(tmp_path / "sorter/model.onnx").predict_files(files, files):
        assert [row.prediction for row in rows] == ["bright", "dark"]


def test_run_that_predates_color_correction_decodes_without_it():
    assert not get_decode_options(Run(Path(__file__).parents[1] / "fixtures/format_2/exact").settings).color_correction


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        ((10, 200), np.uint8, "200 x 10 pixels: an aspect ratio of 20:1.* 20 x 10"),
        ((16, 16, 4), np.uint8, "further bands or pages.*--channels"),
        ((16, 16), np.uint16, "2 bit depths.*white_level=65535"),
    ],
)
def test_ambiguous_images_cause_warning_with_fix(tmp_path, shape, dtype, expected):
    def write_tiff(path, value):
        scale = 1 if dtype == np.uint8 else 80 if value < 100 else 257
        tifffile.imwrite(path, np.full(shape, value * scale, dtype), photometric="rgb" if len(shape) == 3 else None)

    write_source(tmp_path, write_tiff, ".tif")
    with log_scope(quiet=True) as warnings:
        load_directory_split(Settings(source=str(tmp_path)))
    assert len(warnings) == 1 and re.search(expected, warnings[0])


def test_dark_12_bit_frames_stay_dark_in_train_and_predict(tmp_path):
    """The classes differ only in brightness, and a dark frame on its own would decode as a bright 10-bit one."""
    rng = np.random.default_rng(0)
    for name, factor in ("dark", 1), ("bright", 4):
        for file in [f"labeled/{name}/{n}.png" for n in range(4)] + [f"unlabeled/{name}{n}.png" for n in range(10)]:
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(800, 1000, (16, 16), np.uint16) * factor).save(tmp_path / file)
    run = train(tmp_path, out=tmp_path / "run", guard=False, **SMALL_RUN)
    assert all(row["prediction"] in row["id"] for row in run.scores())
    (row,) = predict(run, tmp_path / "unlabeled/dark0.png")
    assert row.prediction == "dark" and run.load().white_levels == {"PNG 16-bit": 4095}
