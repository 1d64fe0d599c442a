"""The exported sorter."""

import csv
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from ds3l_fast import InputError, Run, export, predict
from ds3l_fast.standalone import decode
from tests.support.processes import run_python

# Runs a script as if only the sorter's required packages were installed.
ISOLATED_LAUNCHER = """if True:
    import os, runpy, sys
    blocked_modules = "ds3l_fast torch timm scipy sklearn rich typer safetensors onnx pillow_heif"
    sys.modules.update(dict.fromkeys(blocked_modules.split()))
    del sys.argv[0]
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(scope="module")
def sorter_directory(photo_run, tmp_path_factory):
    """A sorter that was exported over an unrelated README.txt."""
    directory = tmp_path_factory.mktemp("sorter")
    (directory / "README.txt").write_text("the user's file")
    return export(photo_run[1], f"{directory}/", overwrite=True)


@pytest.fixture(scope="module")
def input_directory(photo_run, tmp_path_factory):
    """Pool images, new images, a large rotated photo and two unreadable files."""
    directory = shutil.copytree(photo_run[0] / "unlabeled", tmp_path_factory.mktemp("input") / "images")
    shutil.copytree(photo_run[0] / "test", directory / "outside the pool")
    noise = np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(noise).resize((3200, 2400), Image.Resampling.NEAREST).save(directory / "large.jpg", exif=exif)
    (directory / "broken.png").write_text("not an image")
    (directory / "phone.heic").write_text("needs a decoder")
    return directory


@pytest.fixture(scope="module")
def expected_predictions(photo_run, input_directory):
    run = Run(photo_run[1].path)
    run.settings = replace(run.settings, precision="float32")
    return predict(run, input_directory)


@pytest.fixture(scope="module")
def sorter_process(sorter_directory, input_directory):
    process = run_python("-c", ISOLATED_LAUNCHER, sorter_directory / "sort.py", input_directory)
    assert process.returncode == 0, process.stderr
    return process


def test_export_writes_nothing_if_it_would_replace_user_file(photo_run, tmp_path):
    (tmp_path / "README.txt").write_text("the user's file")
    with pytest.raises(InputError, match="--overwrite"):
        export(photo_run[1], tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["README.txt"]


def test_sorter_has_package_decoder(sorter_directory):
    expected = Path(decode.__file__).read_text().replace("from ds3l_fast.standalone.", "from ")
    assert (sorter_directory / "decode.py").read_text() == expected


def test_sorter_output_matches_predict(sorter_process, expected_predictions):
    for actual, expected in zip(csv.DictReader(sorter_process.stdout.splitlines()), expected_predictions, strict=True):
        assert (actual["id"], int(actual["unseen"])) == (expected.id, expected.unseen)
        assert actual["prediction"].removeprefix("'") == expected.prediction
        assert actual["outcome"].removeprefix("'") == expected.outcome
        assert float(actual["confidence"]) == pytest.approx(expected.confidence, abs=1e-4)


def test_sorter_reports_only_unreadable_files(sorter_process):
    assert "broken.png" in sorter_process.stderr and "pip install pillow-heif" in sorter_process.stderr
    assert len(sorter_process.stderr.splitlines()) == 2  # no log lines from ONNX Runtime


def test_sorter_copies_rejected_images(sorter_directory, input_directory, expected_predictions, tmp_path):
    process = run_python("-c", ISOLATED_LAUNCHER, sorter_directory / "sort.py", input_directory, "--out", tmp_path)
    assert process.returncode == 0, process.stderr
    assert len(list((tmp_path / "_unseen").iterdir())) == sum(row.unseen for row in expected_predictions) > 0


def test_model_over_onnx_limit_is_refused_before_tracing(photo_run, tmp_path, monkeypatch):
    monkeypatch.setattr("ds3l_fast.inference.model_export.MAX_ONNX_BYTES", 1000)
    monkeypatch.delattr("ds3l_fast.inference.model_export._trace_module")
    with pytest.raises(InputError, match="at most .* Export it as a .pt2"):
        export(photo_run[1], tmp_path / "sorter")
    assert not list(tmp_path.iterdir())
