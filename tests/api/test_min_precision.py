"""`sort --min-precision`."""

from types import SimpleNamespace

import numpy as np
import pytest

from ds3l_fast import InputError, sort, suggest
from ds3l_fast.analysis.precision import ERROR_MARGIN
from ds3l_fast.api.min_precision import check_calibrated
from ds3l_fast.cli import app
from ds3l_fast.core.logging import log_scope
from ds3l_fast.core.settings import Settings
from tests.support.saved_runs import FORMAT_1_RUN
from tests.support.sheets import fill_sheet


def read_images(directory):
    return [path.read_bytes() for path in directory.rglob("*") if path.suffix in (".jpg", ".webp")]


def test_min_precision_moves_least_confident_images_to_review(photo_run, tmp_path, capsys):
    root, run = photo_run
    confidence = {row["id"]: row["confidence"] for row in run.scores()}
    target = 1 - ERROR_MARGIN * float(1 - np.sort(list(confidence.values()))[30:].mean()) - 1e-6
    app.app(["sort", str(run.path), "--out", str(tmp_path), "--min-precision", str(target)], standalone_mode=False)
    assert "30 under _review" in capsys.readouterr().out
    least_confident = sorted(confidence, key=confidence.get)[:30]
    assert set(read_images(tmp_path / "_review")) == {(root / name).read_bytes() for name in least_confident}
    result = sort(run, root / "unlabeled", out=tmp_path, min_precision=target)
    assert (result.review_count, result.filed + result.set_aside, result.removed_count) == (30, 60, 0)
    assert sort(run, out=tmp_path).removed_count == 30
    assert len(read_images(tmp_path)) == 90 and not (tmp_path / "_review").exists()


def test_audit_sheet_sets_threshold_or_reports_missing_rows(photo_run, tmp_path):
    run, sheet, output_directory = photo_run[1], tmp_path / "sample.csv", tmp_path / "sorted"
    outcomes = {row["id"]: row["outcome"] for row in run.scores()}
    fill_sheet(sheet, suggest(run, 10, random=True), outcomes.get)
    with pytest.raises(InputError, match=r"about \d+ more rows.*--count \d+"):
        sort(run, out=output_directory, min_precision=0.9, audit=sheet)
    assert not output_directory.exists()
    least_confident = [row["id"] for row in sorted(run.scores(), key=lambda row: row["confidence"])[:20]]
    labels = outcomes | {name: "red" if outcomes[name] != "red" else "_unseen" for name in least_confident}
    fill_sheet(sheet, suggest(run, 90, random=True), labels.get)
    assert 13 <= sort(run, out=output_directory, min_precision=0.9, audit=sheet).review_count <= 15


@pytest.mark.parametrize(
    ("options", "message"),
    [({"min_precision": value}, "must be a fraction") for value in (0, 98, float("nan"), "0.9")]
    + [({"audit": "sample.csv"}, "needs --min-precision"), ({"min_precision": 0.9}, "no calibrated confidence")],
)
def test_invalid_precision_options_are_rejected(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        sort(FORMAT_1_RUN, out=tmp_path / "sorted", **options)


@pytest.mark.parametrize(("low", "expected_warning_count"), [(0.44, 1), (0.75, 0)])
def test_min_precision_warns_if_accuracy_range_is_wide(low, expected_warning_count):
    estimate = {"low": low, "high": 0.85, "unknown_reason": None}
    with log_scope(quiet=True) as warnings:
        check_calibrated(SimpleNamespace(result={"pool_accuracy": estimate}, settings=Settings(solver="exact")))
    assert len(warnings) == expected_warning_count
