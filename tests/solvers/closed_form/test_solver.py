"""Complete runs on a frozen backbone, for which the closed-form solver is the default."""

import json
import shutil

import pytest
import timm
import torch
from safetensors.torch import save_file

from ds3l_fast import InputError, Run, predict, train
from ds3l_fast.reports.html_report import HtmlReport
from tests.support.images import SMALL_RUN, make_photos, write_image


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    torch.manual_seed(0)
    save_file(timm.create_model("test_vit").state_dict(), path := tmp_path_factory.mktemp("vit") / "w.safetensors")
    return {"model": "test_vit", "init": path, "image_size": 32, "precision": "float32", "quiet": True, "device": "cpu"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A source directory with a duplicate, labels for pool images, and an unseen class among the test images."""
    root = make_photos(tmp_path_factory.mktemp("source"))
    shutil.copy(root / "labeled/red/0.PNG", root / "unlabeled/copy.png")
    (root / "labeled.csv").write_text("path,label\nunlabeled/deep 0/3.jpg,red\nunlabeled/<i>0.webp,_unseen\n")
    for index in range(4):
        write_image(root / f"test/yellow/{index}.png", (230, 230, 30), 2000 + index)
    return root


@pytest.fixture(scope="module")
def run(source, options, tmp_path_factory):
    return train(source, out=tmp_path_factory.mktemp("run"), **options)


def test_seen_class_is_accepted_and_unseen_class_is_rejected(run):
    yellow = [row for row in run.scores() if "<i>" in row["id"]]
    red = [row for row in run.scores() if "deep 0" in row["id"]]
    assert sum(row["unseen"] for row in yellow) >= 27 and sum(row["unseen"] for row in red) <= 3
    assert {row["prediction"] for row in red} == {"red"}


def test_exactly_rejected_images_are_clustered(run):
    assert all(bool(row["group"]) == bool(row["unseen"]) for row in run.scores())
    assert sum(cluster["images"] for cluster in run.result["groups"]) == run.result["unseen_images"]


def test_duplicate_refers_to_its_original(run):
    duplicate_of = {row["id"]: row["duplicate_of"] for row in run.scores()}
    assert duplicate_of["unlabeled/copy.png"] == "labeled/red/0.PNG"
    assert not duplicate_of["unlabeled/deep 0/3.jpg"]  # a labeled pool image is not a duplicate of itself


def test_open_set_test_accuracy_includes_unseen_classes(source, run):
    is_correct = [
        row.unseen if "/yellow/" in row.id else not row.unseen and f"/{row.prediction}/" in row.id
        for row in predict(run, source / "test")
    ]
    assert len(is_correct) == 16 and run.result["test_sorted_right"] == sum(is_correct) / 16 > 0.8
    assert sum(row["test"] for row in run.result["per_class"]) == 12
    assert any("yellow" in warning for warning in run.result["warnings"])


def test_predict_reproduces_pool_outcomes(source, run, without_pool_outputs):
    for actual, expected in zip(predict(run, source / "unlabeled"), run.scores(), strict=True):
        assert (actual.prediction, actual.unseen) == (expected["prediction"], expected["unseen"])


def test_embedding_table_has_one_row_per_image(run):
    table = run.embedding_table
    assert len(table.ids) == len(set(table.ids)) == len(table.embedding) == 12 + 91
    assert (table.labels >= 0).sum() == len(table.held_out_rows) == 13
    assert (table.held_out.argmax(1) == table.labels[table.held_out_rows]).all()


def test_report_renders_without_source_directory(run, tmp_path):
    moved = shutil.copytree(run.path, tmp_path / "moved")
    config = json.loads((moved / "config.json").read_text())
    (moved / "config.json").write_text(json.dumps(config | {"source": str(tmp_path / "missing")}))
    thumbnail_count = HtmlReport(Run(moved)).render().count("data:image/jpeg")
    assert thumbnail_count == (moved / "report.html").read_text(encoding="utf-8").count("data:image/jpeg") > 10


def test_wrong_label_is_listed_as_issue(options, photos, tmp_path):
    (photos / "labeled.csv").write_text("path,label\nunlabeled/deep 2/1.jpg,red\n")
    (issue,) = train(photos, out=tmp_path / "run", **options).scores("label_issues.csv")
    assert (issue["id"], issue["label"], issue["suggested"]) == ("unlabeled/deep 2/1.jpg", "red", "синий")


def test_config_reproduces_scores_regardless_of_test_labels(source, run, tmp_path):
    root = shutil.copytree(source, tmp_path / "photos")
    (root / "test/red").rename(root / "test/unknown")
    rerun = train(root, config=run.path / "config.json", out=tmp_path / "run", quiet=True)
    assert rerun.scores() == run.scores() and rerun.result["test_sorted_right"] < 0.8


def test_steps_option_overrides_solver_in_config(run, tmp_path):
    rerun = train(config=run.path / "config.json", steps=2, guard=False, out=tmp_path / "run", quiet=True)
    assert rerun.settings.solver == "steps" and rerun.read_metrics()[-1]["step"] == 2


def test_single_class_trains_with_closed_form_solver_only(tmp_path):
    for index in range(6):
        write_image(tmp_path / f"photos/labeled/red/{index}.png", (200, 40, 40), index)
        write_image(tmp_path / f"photos/unlabeled/{index}.png", (40, 40, 200), 10 + index)
    frozen = {"model": "test_vit", "init": "random", "finetune": False, "image_size": 32, "device": "cpu"}
    run = train(tmp_path / "photos", out=tmp_path / "exact", quiet=True, **frozen)
    assert all(row.unseen for row in predict(run, tmp_path / "photos/unlabeled"))
    with pytest.raises(InputError, match="at least two labeled classes"):
        train(tmp_path / "photos", out=tmp_path / "steps", **SMALL_RUN)
