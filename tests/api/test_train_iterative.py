"""Complete runs of the iterative solver, and the predictions and exports that are made from them."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from safetensors.torch import save_file

from ds3l_fast import InputError, eval_ood, export, predict, train
from ds3l_fast.data.builtin import load_builtin_split
from ds3l_fast.solvers.iterative import model_selection
from tests.support.images import SMALL_RUN, SMALL_TENSOR_RUN
from tests.support.interruption import interrupt_training
from tests.support.processes import run_python

pytestmark = pytest.mark.slow

STANDALONE_PT2_SCRIPT = """
import json, sys, torch
sys.modules["ds3l_fast"] = None
extra_files = {"classes": ""}
model = torch.export.load(sys.argv[1], extra_files=extra_files).module()
outputs = [[output.tolist() for output in model(x)] for x in torch.load(sys.argv[2]).split([1, 6])]
print(json.dumps([json.loads(extra_files["classes"]), *outputs]))
"""


@pytest.fixture(scope="module")
def backbone_options(tmp_path_factory):
    weights_path = tmp_path_factory.mktemp("backbone") / "weights.safetensors"
    torch.manual_seed(0)
    save_file(timm.create_model("test_vit").state_dict(), weights_path)
    return SMALL_RUN | {"model": "test_vit", "init": weights_path, "image_size": 32, "precision": "float32"}


@pytest.fixture(scope="module")
def frozen_run(photo_run, backbone_options, tmp_path_factory):
    root = photo_run[0]
    return train(root, val=root / "test", test=root / "test", out=tmp_path_factory.mktemp("frozen"), **backbone_options)


@pytest.fixture(params=["frozen", "scratch"])
def exportable_run(request, frozen_run, photo_run):
    return frozen_run if request.param == "frozen" else photo_run[1]


def load_float32_classifier(run):
    classifier = run.load()
    classifier.settings = replace(classifier.settings, precision="float32")
    return classifier


def assert_outputs_close(actual, expected):
    for actual_output, expected_output in zip(actual, expected, strict=True):
        np.testing.assert_allclose(np.float32(actual_output), expected_output.float(), atol=5e-3)


def test_digits_trains_with_default_options(tmp_path):
    process = run_python("-m", "ds3l_fast", "train", "digits", "--device", "cpu", cwd=tmp_path)
    assert process.returncode == 0 and "Preset quick" in process.stderr and "uncompiled" in process.stderr
    assert "leaked" not in process.stderr
    (run_directory,) = (tmp_path / "runs").iterdir()
    result = json.loads((run_directory / "result.json").read_text())
    assert result["test_accuracy"] >= 0.9 and min(result["auc"]["weight"], result["auc"]["seen_score"]) > 0.9
    header = (run_directory / "scores.csv").read_text().splitlines()[0]
    assert header == "id,prediction,confidence,weight,seen_score,unseen,group,duplicate_of,outcome"


def test_test_labels_and_pool_ground_truth_do_not_affect_training(tmp_path):
    split = load_builtin_split("digits", 0.6, 0)
    corrupted_split = replace(split, seen=~split.seen, test=replace(split.test, labels=split.test.labels.flip(0)))
    run = train(split, out=tmp_path / "original", guard=False, **SMALL_TENSOR_RUN)
    corrupted_run = train(corrupted_split, out=tmp_path / "corrupted", guard=False, **SMALL_TENSOR_RUN)
    for name in "model.safetensors", "scores.csv":
        assert (run.path / name).read_bytes() == (corrupted_run.path / name).read_bytes()
    assert run.result["test_accuracy"] != corrupted_run.result["test_accuracy"]


def test_oracle_weights_equal_ground_truth(tmp_path):
    run = train("digits", out=tmp_path, weights="oracle", **SMALL_TENSOR_RUN | {"steps": 4})
    assert run.result["auc"]["weight"] == 1


def test_tensorboard_receives_metrics(tmp_path):
    train("digits", out=tmp_path, tensorboard=True, **SMALL_TENSOR_RUN | {"steps": 2})
    assert b"labeled_loss" in next((tmp_path / "tensorboard").iterdir()).read_bytes()


def test_guard_reports_accuracy_of_selected_model(photo_run):
    result = photo_run[1].result
    assert result["test_accuracy"] == result[f"{result['guard']['delivered']}_test_accuracy"] > 0.9
    assert result["guard"]["images"] == 12


def test_class_and_file_names_are_escaped(photo_run):
    root, run = photo_run
    page = (run.path / "report.html").read_text()
    assert "=green &lt;b&gt;" in page and "<i>" not in page and str(root) not in page
    assert ",'=green <b>," in (run.path / "scores.csv").read_text()


def test_seen_score_detects_unseen_class(photo_run):
    root, run = photo_run
    (row,) = eval_ood([run], root / "truth.csv", ["auc"]).rows
    assert row["seen_score"].mean < 5 and row["softmax"] is not None


@pytest.mark.parametrize(("min_win_probability", "selected_model"), [(-1, "ds3l"), (2, "supervised")])
def test_predict_reproduces_scores_of_selected_model(
    min_win_probability, selected_model, photos, tmp_path, monkeypatch, without_pool_outputs
):
    monkeypatch.setattr(model_selection, "MIN_WIN_PROBABILITY", min_win_probability)
    run = train(photos, out=tmp_path / "run", precision="float32", **SMALL_RUN)
    assert run.result["guard"]["delivered"] == selected_model
    weights = [row["weight"] for row in sorted(run.scores(), key=lambda row: row["seen_score"])]
    assert weights == sorted(weights) and weights[0] < weights[-1]  # both columns come from the selected model
    predictions = predict(shutil.copytree(run.path, tmp_path / "moved"), photos / "unlabeled")
    for actual, expected in zip(predictions, run.scores(), strict=True):
        assert (actual.id, actual.prediction) == (f"{photos}/{expected['id']}", expected["prediction"])
        assert actual.seen_score == pytest.approx(expected["seen_score"], abs=0.01)
        assert actual.confidence == pytest.approx(expected["confidence"], abs=0.01)


def test_predict_to_file_skips_non_images(photo_run, photos, tmp_path):
    assert predict(photo_run[1], [photos / "test", photos / "truth.csv"], tmp_path / "out.csv") == 12


def test_predict_does_not_overwrite_unrelated_file(photo_run, photos):
    with pytest.raises(InputError, match="does not hold predictions"):
        predict(photo_run[1], photos / "test", photos / "truth.csv")


def test_mirrored_model_is_flip_invariant(photo_run):
    model = load_float32_classifier(photo_run[1])
    images = torch.rand(5, *model.shape, generator=torch.Generator().manual_seed(0)) * torch.linspace(0, 1, 16)
    torch.testing.assert_close(model(images), model(images.flip(3)), atol=1e-4, rtol=1e-4)
    model.settings = replace(model.settings, mirrored=False)
    assert not torch.allclose(model(images)[0], model(images.flip(3))[0], atol=1e-4, rtol=1e-4)


def test_digit_augmentation_disables_mirrored_by_default(photo_run, tmp_path):
    run = train(photo_run[0], out=tmp_path / "run", augment="digits", guard=False, **SMALL_RUN | {"steps": 2})
    assert not run.settings.mirrored


def test_digit_augmentation_rejects_explicit_mirrored(photo_run, tmp_path):
    with pytest.raises(InputError, match="Set mirrored=false"):
        train(config=photo_run[1].path / "config.json", augment="digits", out=tmp_path / "run")


def test_frozen_backbone_run_is_accurate_and_has_thumbnails(frozen_run):
    assert frozen_run.result["test_accuracy"] > 0.9 and not frozen_run.settings.finetune
    page = (frozen_run.path / "report.html").read_text()
    assert page.count("data:image/jpeg") == page.count("<figure>") >= 3 * 10 + 2 * 10


def test_fine_tuning_updates_backbone_and_selects_on_val(frozen_run, backbone_options, photos, tmp_path):
    (photos / "test").rename(photos / "val")
    run = train(photos, out=tmp_path / "run", finetune=True, **backbone_options | {"steps": 4})
    assert run.result["guard"]["held_out"] == "val" and run.result["test_accuracy"] is None
    assert not run.load().net[0].timm.pos_embed.equal(frozen_run.load().frozen.timm.pos_embed)


def test_resume_rejects_changed_initial_weights(backbone_options, photos, tmp_path):
    interrupt_training(photos, tmp_path / "run", at_step=1, finetune=True, **backbone_options)
    with pytest.raises(InputError, match="init was .* and is now 'random'"):
        train(out=tmp_path / "run", resume=True, init="random")
    save_file(timm.create_model("test_vit").state_dict(), tmp_path / "other.safetensors")
    with pytest.raises(InputError, match="initial weights have changed"):
        train(out=tmp_path / "run", resume=True, init=tmp_path / "other.safetensors")


def test_pt2_export_runs_without_package(exportable_run, tmp_path):
    classifier, model_path = load_float32_classifier(exportable_run), export(exportable_run, tmp_path / "model.pt2")
    torch.save(images := torch.rand(7, *classifier.shape), tmp_path / "images.pt")
    process = run_python("-c", STANDALONE_PT2_SCRIPT, model_path, tmp_path / "images.pt")
    assert process.returncode == 0, process.stderr
    classes, *outputs = json.loads(process.stdout)
    assert classes == classifier.classes
    for batch, actual in zip(images.split([1, 6]), outputs, strict=True):
        assert_outputs_close(actual, classifier(batch))
    assert torch.export.load(model_path).module().to("meta")(images.to("meta"))[0].shape == (7, 3)


def test_onnx_export_matches_classifier(exportable_run, tmp_path):
    classifier = load_float32_classifier(exportable_run)
    session = onnxruntime.InferenceSession(export(exportable_run, tmp_path / "model.onnx"))
    assert str(Path(torch.__file__).parent).encode() not in (tmp_path / "model.onnx").read_bytes()
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == classifier.classes
    for batch in torch.rand(7, *classifier.shape).split([1, 6]):
        assert_outputs_close(session.run(None, {"images": batch.numpy()}), classifier(batch))


def test_exports_can_include_confidence(photo_run, tmp_path):
    run = photo_run[1]
    classifier = load_float32_classifier(run)
    images = torch.rand(7, *classifier.shape)
    program = torch.export.load(export(run, tmp_path / "model.pt2", confidence=True))
    session = onnxruntime.InferenceSession(export(run, tmp_path / "model.onnx", confidence=True))
    for *_, actual in program.module()(images), session.run(None, {"images": images.numpy()}):
        np.testing.assert_allclose(actual, classifier.predict(images).confidence, atol=5e-3)
