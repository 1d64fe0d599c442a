"""The terminal summary of a run."""

import re

import pytest

from ds3l_fast import Run
from ds3l_fast.reports.summary import format_summary
from tests.support.saved_runs import FORMAT_1_RUN


def override_result(run, **entries):
    return Run(run.path, run.result | entries)


def test_directory_summary_starts_with_accuracy(photo_run):
    text = format_summary(override_result(photo_run[1], test_sorted_right=0.5, test_seen_rejected=0.44))
    assert re.match(r"Expected accuracy: .*\nOpen-set accuracy: 50.0% of the test images \(.*, 44.0% rejected", text)


def test_directory_summary_ends_with_sort_command(photo_run):
    assert f"ds3l sort {photo_run[1].path}" in format_summary(photo_run[1]).splitlines()[-1]


def test_directory_summary_omits_compile_time(photo_run):
    assert "compil" not in format_summary(override_result(photo_run[1], compile_seconds=9.0))


def test_summary_reports_cluster_that_matches_class(photo_run):
    run = override_result(photo_run[1], doubts=[{"class": "red", "group": 2, "filed": 1, "images": 29}])
    assert re.search(r"cluster 2 \(29 images\) may belong to .* red.*atypical", format_summary(run))


@pytest.mark.parametrize(("label_counts", "is_reported"), [((3, 9, 200), True), ((3, 10, 10), False)])
def test_summary_asks_for_labels_if_median_class_has_few(label_counts, is_reported, photo_run):
    per_class = [photo_run[1].result["per_class"][0] | {"labeled": count} for count in label_counts]
    text = format_summary(override_result(photo_run[1], per_class=per_class))
    assert bool(re.search(r"median class has only \d+ labels.*ds3l suggest", text)) == is_reported


@pytest.mark.parametrize(("pool_size", "is_reported"), [(19, True), (20, False)])
def test_summary_reports_small_pool(pool_size, is_reported, photo_run):
    text = format_summary(override_result(photo_run[1], pool_images=pool_size, unseen_images=0))
    assert ("too small to detect unseen classes" in text) == is_reported


def test_summary_reports_fallbacks(photo_run):
    run = Run(photo_run[1].path)
    run.config["dropped"] = {"kernels": "no Triton"}
    assert "disabled the Triton kernels (no Triton)" in format_summary(run)


@pytest.mark.parametrize(
    ("image_count", "held_out", "ds3l_accuracy", "expected"),
    [
        (12, "folds", 10 / 12, "unclear"),
        (40, "folds", 1.0, "probably helped"),
        (400, "val", 0.9, "The unlabeled pool helped"),
    ],
)
def test_model_selection_conclusion_depends_on_sample_size(image_count, held_out, ds3l_accuracy, expected, photo_run):
    selection = {"delivered": "blend", "ds3l_share": 0.6, "chance_ds3l_better": 0.99, "supervised_accuracy": 0.75}
    selection |= {"images": image_count, "held_out": held_out, "ds3l_accuracy": ds3l_accuracy}
    text = format_summary(override_result(photo_run[1], guard=selection))
    assert expected in text
    assert ("rough" in text) == (image_count < 100)


def test_format_1_run_has_summary():
    text = format_summary(Run(FORMAT_1_RUN))
    assert re.match(r"Test accuracy: +91.02%\nAccepted: +171 of 500 .*\nRejected as OOD: +329", text)
