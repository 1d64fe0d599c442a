"""A source directory with no labels, or with one labeled class."""

import csv

import pytest

import ds3l_fast
from ds3l_fast import InputError
from ds3l_fast.core.settings import Settings
from ds3l_fast.data.source_layout import scan_source_layout
from ds3l_fast.reports.summary import format_summary
from tests.support.images import FROZEN_BACKBONE, SMALL_RUN, get_color_name, make_unlabeled_photos, write_image


@pytest.fixture(scope="module")
def clustered_run(tmp_path_factory):
    source = make_unlabeled_photos(tmp_path_factory.mktemp("no_labels") / "photos")
    return source, ds3l_fast.train(source, out=source.parent / "run", quiet=True, **FROZEN_BACKBONE)


def compute_accuracy(run, classes):
    expected = [name if (name := get_color_name(row["id"])) in classes else "_unseen" for row in run.scores()]
    return sum(row["outcome"] == label for row, label in zip(run.scores(), expected, strict=True)) / len(expected)


def write_table(path, image_ids):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(
            [("path", "label"), *((image_id, get_color_name(image_id)) for image_id in image_ids)]
        )
    return path


def test_every_image_is_in_a_pure_cluster(clustered_run):
    source, run = clustered_run
    scores = run.scores()
    assert run.config["classes"] == [] and run.result["pool_accuracy"]["expected"] is None
    assert sorted(source / row["id"] for row in scores) == sorted(source.rglob("*.png"))
    assert {row["outcome"] for row in scores} == {"_unseen"}
    assert len({(row["group"], get_color_name(row["id"])) for row in scores}) == len(run.result["groups"])
    assert "Clusters:" in format_summary(run) and "<h2>Accepted" not in (run.path / "report.html").read_text()


def test_pool_and_new_images_are_sorted_by_cluster(clustered_run, tmp_path):
    write_image(tmp_path / "new/red-new.png", (200, 40, 40), 5000)
    assert ds3l_fast.sort(clustered_run[1], out=tmp_path / "sorted").set_aside == 60
    assert ds3l_fast.sort(clustered_run[1], tmp_path / "new", out=tmp_path / "sorted").set_aside == 1
    (new_file,) = tmp_path.glob("sorted/_unseen/*/red-new.png")
    assert {get_color_name(file.name) for file in new_file.parent.iterdir()} == {"red"}


def test_sorting_into_the_pool_is_refused(clustered_run):
    with pytest.raises(InputError, match="would add to the unlabeled images"):
        ds3l_fast.sort(clustered_run[1], out=clustered_run[0] / "sorted")


def test_suggested_labels_classify_the_same_pool(clustered_run, tmp_path):
    source = make_unlabeled_photos(tmp_path / "photos")
    write_table(source / "labeled.csv", [row.path for row in ds3l_fast.suggest(clustered_run[1], 9)])
    run = ds3l_fast.train(source, out=tmp_path / "run", quiet=True, **FROZEN_BACKBONE)
    assert run.result["pool_images"] == 60
    assert compute_accuracy(run, ("red", "green", "blue")) >= 0.95


def test_one_class_is_enough(clustered_run, tmp_path):
    table = write_table(tmp_path / "red.csv", [f"red-{index}.png" for index in range(6)])
    run = ds3l_fast.train(clustered_run[0], labeled=table, out=tmp_path / "run", quiet=True, **FROZEN_BACKBONE)
    assert compute_accuracy(run, ("red",)) >= 0.85


def test_explicit_test_set_is_not_in_the_pool(tmp_path):
    source = make_unlabeled_photos(tmp_path)
    write_table(source / "test.csv", ["red-0.png"])
    layout = scan_source_layout(Settings(source=str(source)))
    assert len(layout.pool) == 59 and list(layout.labels["test"]) == [source / "red-0.png"]


def test_iterative_solver_requires_labels(clustered_run, tmp_path):
    with pytest.raises(InputError, match="has no labeled class"):
        ds3l_fast.train(clustered_run[0], out=tmp_path / "run", **SMALL_RUN)
