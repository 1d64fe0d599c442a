"""Run directories of formats 1 and 2, finished or not, still open, predict, export and resume."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from ds3l_fast import InputError, Run, export, predict, sort, suggest, train
from ds3l_fast.data.builtin import load_builtin_split
from ds3l_fast.reports.summary import format_summary
from ds3l_fast.review_app import server
from ds3l_fast.runs.directory import RESULT_FILES, remove_entries
from ds3l_fast.runs.migrations import FORMAT_VERSION
from ds3l_fast.standalone.decode import decode
from tests.support.processes import run_python
from tests.support.saved_runs import FORMAT_1_RUN, copy_saved_runs

FORMAT_2_RUNS = ["format_2/exact", "format_2/steps"]
FINISHED_RUNS = ["format_1/finished", *FORMAT_2_RUNS]


@pytest.fixture
def root(tmp_path):
    return copy_saved_runs(tmp_path)


def write_pool_files(run, directory):
    """Return a file for each row of the scores of `run`. The images of `digits` are written into `directory`."""
    if run.settings.source != "digits":
        return [Path(run.settings.source) / row["id"] for row in run.scores()]
    directory.mkdir()
    images = load_builtin_split("digits", run.settings.ratio, run.settings.seed).pool.read_batch()
    paths = [directory / f"{index:03}.png" for index in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        Image.fromarray(image[0].numpy()).save(path)
    return paths


def assert_predict_matches_scores(run, files):
    for actual, expected in zip(predict(run, files, quiet=True), run.scores(), strict=True):
        assert (actual.prediction, actual.outcome) == (expected["prediction"], expected["outcome"])
        assert actual.seen_score == pytest.approx(expected["seen_score"], abs=0.05)
        assert actual.confidence == pytest.approx(expected["confidence"], abs=0.002)


def assert_export_matches_scores(run, files, path):
    metadata = {"input_shape": ""}
    model = torch.export.load(export(run, path, confidence=True), extra_files=metadata).module()
    pixels = np.stack([decode(str(file), json.loads(metadata["input_shape"]), {}).pixels for file in files])
    probabilities, seen_score, _, confidence = model(torch.from_numpy(pixels) / 255)
    scores = run.scores()
    assert [run.config["classes"][index] for index in probabilities.argmax(1)] == [row["prediction"] for row in scores]
    assert seen_score.tolist() == pytest.approx([row["seen_score"] for row in scores], abs=0.05)
    assert confidence.tolist() == pytest.approx([row["confidence"] for row in scores], abs=0.002)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_finished_run_predicts_saved_scores(root, name):
    run = Run(root / name)
    assert name.startswith(f"format_{run.config['format_version']}")
    assert_predict_matches_scores(run, write_pool_files(run, root / "pool"))


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_finished_run_exports_model_with_saved_scores(root, name):
    run = Run(root / name)
    assert_export_matches_scores(run, write_pool_files(run, root / "pool"), root / "model.pt2")


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_opening_and_resuming_finished_run_changes_no_file(root, name):
    files = read_files(root / name)
    run = train(out=root / name, resume=True, quiet=True)
    run.load()
    assert run.scores() and format_summary(run)
    assert read_files(root / name) == files


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_finished_run_has_current_keys(root, name, photo_run):
    run, current_run = Run(root / name), photo_run[1]
    assert run.result.keys() == json.loads((current_run.path / "result.json").read_text()).keys()
    assert ",".join(run.scores()[0]) == (current_run.path / "scores.csv").read_text("utf-8-sig").splitlines()[0]


def test_format_1_run_has_its_metrics():
    run = Run(FORMAT_1_RUN)
    assert run.read_metrics()[-1]["step"] == run.settings.steps
    assert run.result["test_accuracy"] == pytest.approx(0.9102, abs=1e-4)


def test_unfinished_format_1_run_resumes_predicts_and_exports(root):
    run = train(out=root / "format_1/unfinished", resume=True, quiet=True)
    assert (run.result["resumed_from_step"], run.config["format_version"]) == (70, FORMAT_VERSION)
    assert run.result["test_accuracy"] == pytest.approx(Run(FORMAT_1_RUN).result["test_accuracy"], abs=0.03)
    files = write_pool_files(run, root / "pool")
    assert_predict_matches_scores(run, files)
    assert_export_matches_scores(run, files, root / "model.pt2")


@pytest.mark.parametrize(("name", "expected_step"), [("unfinished", 11), ("exact", 0)])
def test_unfinished_format_2_run_resumes_predicts_and_exports(root, name, expected_step, without_pool_outputs):
    directory = root / "format_2" / name
    expected_scores = Run(directory if name == "exact" else directory.with_name("steps")).scores()
    if name == "exact":  # the closed-form solver has no checkpoints, so an interrupted run has only its config.json
        remove_entries(directory, *RESULT_FILES)
    run = train(out=directory, resume=True, quiet=True)
    assert (run.result["resumed_from_step"], run.config["format_version"]) == (expected_step, FORMAT_VERSION)
    for actual, expected in zip(run.scores(), expected_scores, strict=True):
        # The current closed-form solver is another model, which may name another nearest class for a rejected image.
        column = "outcome" if name == "exact" else "prediction"
        assert actual[column] == expected[column]
    files = write_pool_files(run, root / "pool")
    assert_predict_matches_scores(run, files)
    assert_export_matches_scores(run, files, root / "model.pt2")


def test_format_2_sorter_matches_saved_scores(root):
    run = Run(root / "format_2/exact")
    export(run, root / "sorter")
    process = run_python(root / "sorter/sort.py", root / "format_2/photos/unlabeled", "--out", root / "sorted")
    assert process.returncode == 0, process.stderr
    expected = {(row["outcome"], Path(row["id"]).name) for row in run.scores()}
    assert {(path.parent.name, path.name) for path in (root / "sorted").glob("*/*.jpg")} == expected


@pytest.mark.parametrize("name", FORMAT_2_RUNS)
def test_format_2_run_supports_suggest(root, name):
    assert len(suggest(root / name, 3, root / "next.csv")) == 3


@pytest.mark.parametrize("name", FORMAT_2_RUNS)
def test_format_2_run_supports_review(root, name):
    with server.open_review_session(Run(root / name), None, None) as session:
        state = session.get_state()
    assert "counts" in state and not state["error_message"]


def test_run_without_clusters_sorts_its_pool(root):
    directory = root / "format_2/steps"
    config, scores = directory / "config.json", directory / "scores.csv"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"format_version": 1}))
    scores.write_text("\n".join(line.rsplit(",", 2)[0] for line in scores.read_text().splitlines()))
    (directory / "pile.safetensors").unlink()
    assert sort(directory, out=root / "sorted").set_aside == len(list((root / "sorted/_unseen").glob("*.jpg"))) == 14


def test_format_1_run_sorts_new_images(root):
    result = sort(FORMAT_1_RUN, root / "format_2/photos/unlabeled", out=root / "sorted")
    assert result.filed + result.set_aside == len(list((root / "sorted").glob("*/*.jpg"))) == 24


def test_missing_embeddings_error_suggests_training_again():
    with pytest.raises(InputError, match="older ds3l.*ds3l train --config"):
        _ = Run(FORMAT_1_RUN).embedding_table


def test_config_that_predates_setting_keeps_its_legacy_value(photo_run, tmp_path):
    config = {name: value for name, value in photo_run[1].config.items() if name != "mirrored"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    rerun = train(config=tmp_path / "config.json", steps=2, guard=False, out=tmp_path / "run", quiet=True)
    assert photo_run[1].settings.mirrored and not rerun.settings.mirrored


@pytest.mark.parametrize(
    ("changes", "message"), [({"format_version": 99}, "Upgrade"), ({"model": "hf-hub:a/b"}, "timm name")]
)
def test_unsupported_config_is_rejected(tmp_path, changes, message):
    config = shutil.copytree(FORMAT_1_RUN, tmp_path / "run") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(InputError, match=message):
        Run(tmp_path / "run").load()
