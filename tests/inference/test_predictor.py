"""The default backbone on ONNX Runtime: int8 with a float32 recheck, without torch for a few images."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from ds3l_fast import Run, predict, sort, train
from ds3l_fast.core.fallbacks import FallbackLog
from ds3l_fast.inference import model_export, onnx_classifier, predictor
from ds3l_fast.models import onnx_backend
from ds3l_fast.models.feature_extractor import FeatureExtractor
from ds3l_fast.standalone import predict_loop
from tests.support.images import make_photos, write_image
from tests.support.processes import run_python, run_torchrun

OPTIONS = {"init": "random", "finetune": False, "image_size": 28, "device": "cpu", "quiet": True}


@pytest.fixture(scope="module")
def onnx_run(tmp_path_factory):
    """A source directory, and a run on it that has cached its int8 model."""
    root = make_photos(tmp_path_factory.mktemp("onnx"))
    return root, train(root, out=root / "run", **OPTIONS)


def disable_onnx(monkeypatch):
    monkeypatch.setattr(predictor, "_prefers_onnx", lambda *_: False)


def list_imported_modules(statement):
    process = run_python("-c", f"import ds3l_fast, json, sys; {statement}; print(json.dumps(list(sys.modules)))")
    assert process.returncode == 0, process.stderr
    return set(json.loads(process.stdout))


def build_extractor(run):
    return FeatureExtractor(run.settings, torch.device("cpu"), FallbackLog())


def load_int8_backbone(extractor):
    (onnx_model,) = onnx_backend.get_onnx_cache(extractor.weights.digest).get([onnx_backend.INT8_KEY])
    return onnx_backend.OnnxBackbone(onnx_model)


def make_pixels():
    return np.random.default_rng(0).integers(0, 256, (4, 3, 28, 28), np.uint8)


def assert_predictions_match(actual_rows, expected_rows):
    for actual, expected in zip(actual_rows, expected_rows, strict=True):
        assert (actual.id, actual.prediction, actual.unseen) == (expected.id, expected.prediction, expected.unseen)
        assert actual.seen_score == pytest.approx(expected.seen_score, abs=0.25)  # rounding can swap two neighbors
    differences = [abs(a.seen_score - b.seen_score) for a, b in zip(actual_rows, expected_rows, strict=True)]
    assert np.median(differences) < 1e-3


def test_int8_features_do_not_depend_on_batch(onnx_run):
    assert not onnx_run[1].dropped
    backbone, pixels = load_int8_backbone(build_extractor(onnx_run[1])), make_pixels()
    assert (backbone(pixels[2:3]) == backbone(pixels)[2:3]).all()


def test_small_batch_does_not_import_torch(onnx_run):
    root, run = onnx_run
    predict(run, root / "test")  # converts the classifier
    statement = f"assert len(ds3l_fast.predict({str(run.path)!r}, {str(root / 'test')!r})) == 12"
    assert "torch" not in list_imported_modules(statement)


def test_onnx_predictions_match_torch(onnx_run, monkeypatch, tmp_path):
    root, run = onnx_run
    monkeypatch.setattr(predictor, "SEEN_SCORE_MARGIN", np.inf)  # recheck every image in float32
    onnx_rows = predict(run, root / "test")
    disable_onnx(monkeypatch)
    monkeypatch.setenv("DS3L_CACHE", str(tmp_path))  # torch must not read the features of ONNX Runtime
    monkeypatch.setattr("ds3l_fast.models.frozen_backbone.resolve_precision", lambda *_: torch.float32)
    assert_predictions_match(onnx_rows, predict(run, root / "test"))


def test_large_batch_uses_int8_and_rechecks_near_boundary(onnx_run, monkeypatch, without_pool_outputs):
    root, run = onnx_run
    monkeypatch.setattr(predictor, "PROBABILITY_MARGIN", 0)

    def compute_scores(margin):
        monkeypatch.setattr(predictor, "SEEN_SCORE_MARGIN", margin)
        return np.array([row.seen_score for row in predict(run, root / "unlabeled", device="cpu")])

    float32_scores, int8_scores = compute_scores(np.inf), compute_scores(0)
    assert (float32_scores != int8_scores).mean() > 0.5
    margin = np.median(np.abs(int8_scores)) + 1e-3
    expected = np.where(np.abs(int8_scores) < margin, float32_scores, int8_scores)
    tolerance = 1e-4  # for the rounding of matrix products, which depends on the batch size
    assert min(np.abs(expected - scores).max() for scores in (int8_scores, float32_scores)) > 10 * tolerance
    np.testing.assert_allclose(compute_scores(margin), expected, atol=tolerance, rtol=0)


def test_torch_rechecks_bfloat16_near_boundary(onnx_run, monkeypatch):
    root, run = onnx_run
    disable_onnx(monkeypatch)
    monkeypatch.setattr("ds3l_fast.core.device.cpu_has_bfloat16", lambda: False)
    expected = [row.seen_score for row in predict(run, root / "test", device="cpu")]
    monkeypatch.setattr("ds3l_fast.core.device.cpu_has_bfloat16", lambda: True)
    for margin, should_match in (np.inf, True), (0, False):
        monkeypatch.setattr(predictor, "SEEN_SCORE_MARGIN", margin)
        actual = [row.seen_score for row in predict(run, root / "test", device="cpu")]
        assert (actual == pytest.approx(expected, abs=5e-4)) == should_match


@pytest.mark.parametrize("backend", ["onnx", "torch"])
def test_pool_images_get_their_saved_scores(onnx_run, backend, tmp_path, monkeypatch):
    root, run = onnx_run
    scores = run.scores()[:8]
    files = [shutil.copy(root / row["id"], tmp_path / f"renamed-{index}.jpg") for index, row in enumerate(scores)]
    if backend == "torch":
        disable_onnx(monkeypatch)
    rows = predict(run, files)
    assert [row.outcome for row in rows] == [row["outcome"] for row in scores]
    for name in "seen_score", "confidence":
        assert [getattr(row, name) for row in rows] == pytest.approx([row[name] for row in scores], 1e-6, 1e-6)


def test_large_batch_decodes_only_files_outside_pool(onnx_run, tmp_path, monkeypatch):
    root, run = onnx_run
    pool_files = [root / row["id"] for row in run.scores()[:6]]
    write_image(new_file := tmp_path / "new.png", (200, 40, 40), 8000)
    (broken_file := tmp_path / "broken.png").write_text("not an image")
    files = [*pool_files[:2], broken_file, pool_files[2], new_file, *pool_files[3:]]
    expected = predict(run, files)
    decoded_files, decode = [], predict_loop.decode
    monkeypatch.setattr(predict_loop, "decode", lambda file, *rest: decoded_files.append(file) or decode(file, *rest))
    monkeypatch.setattr("ds3l_fast.api.predict.MAX_SMALL_BATCH_FILES", 1)
    assert_predictions_match(predict(run, files, device="cpu"), expected)
    assert decoded_files == [str(broken_file), str(new_file)]
    assert predict(run, [*pool_files[:2], broken_file], device="cpu") == expected[:2]


@pytest.mark.parametrize(("seed", "commands"), list(enumerate(["predict sort train", "train sort predict"])))
def test_features_are_computed_once_across_commands(onnx_run, seed, commands, tmp_path, monkeypatch):
    root, run = onnx_run
    for index in range(5):
        write_image(tmp_path / f"new/{index}.png", (200, 40, 40), 7000 + 10 * seed + index)
    images, run_image = [], onnx_backend.OnnxBackbone._run_image
    monkeypatch.setattr(
        onnx_backend.OnnxBackbone, "_run_image", lambda self, image: images.append(image) or run_image(self, image)
    )
    monkeypatch.setattr(predictor, "is_near_boundary", lambda _, seen_score: np.zeros(len(seen_score), bool))
    functions = {
        "predict": lambda: predict(run, tmp_path / "new", quiet=True),
        "sort": lambda: sort(run, tmp_path / "new", out=tmp_path / "sorted", quiet=True),
        "train": lambda: train(root, unlabeled=tmp_path / "new", out=tmp_path / "run", **OPTIONS),
    }
    for command in commands.split():
        functions[command]()
        assert len(images) == 5


def test_large_batch_needs_no_cache_and_no_conversion(onnx_run, tmp_path, monkeypatch):
    root, run = onnx_run
    expected = predict(run, root / "test")
    monkeypatch.setenv("DS3L_CACHE", str(tmp_path))
    monkeypatch.setattr("ds3l_fast.api.predict.MAX_SMALL_BATCH_FILES", 1)
    monkeypatch.delattr(predictor, "load_classifier_model")
    assert_predictions_match(predict(run, root / "test", device="cpu"), expected)


def test_cached_run_repeats_scores_without_slow_imports(onnx_run, tmp_path):
    root, run = onnx_run
    modules = list_imported_modules(f"ds3l_fast.train({str(root)!r}, out={str(tmp_path)!r}, **{OPTIONS})")
    assert not modules & {"timm", "onnxruntime", "matplotlib", "sklearn", "torch._dynamo"}
    assert Run(tmp_path).scores() == run.scores()


@pytest.mark.slow
def test_two_ranks_match_single_process(onnx_run, tmp_path):
    root = shutil.copytree(onnx_run[0], tmp_path / "photos", ignore=shutil.ignore_patterns("run"))
    for file in root.glob("unlabeled/*.webp"):  # so that their features are not cached
        Image.open(file).rotate(180).save(file)
    flags = "--init", "random", "--frozen", "--image-size", 28, "--device", "cpu"
    process = run_torchrun("-m", "ds3l_fast", "train", root, "--out", tmp_path / "two", *flags)
    assert process.returncode == 0, process.stderr
    assert Run(tmp_path / "two").scores() == train(root, out=tmp_path / "one", **OPTIONS).scores()


def test_inaccurate_int8_conversion_falls_back_to_torch(photos, tmp_path, monkeypatch, cache_directory):
    monkeypatch.setattr(onnx_backend, "build_onnx_model", lambda _weights, _size, use_int8: b"" if use_int8 else b"1")
    monkeypatch.setattr(onnx_backend, "OnnxBackbone", lambda model: lambda _: np.full((1, 10, 384), len(model)))
    for name in "first", "second":  # the second run must not read the first one's features as int8 features
        run = train(photos, out=tmp_path / name, **OPTIONS)
        assert run.dropped == {"int8": "the features differ from float32 by 100%"}
        assert run.result["test_accuracy"] == 1


def test_run_on_cached_features_restores_evicted_int8_model(onnx_run, tmp_path, monkeypatch):
    root, run = onnx_run
    version = onnx_backend.version  # an upgrade of ONNX Runtime invalidates the model, not the features
    monkeypatch.setattr(onnx_backend, "version", lambda name: "99" if "onnx" in name else version(name))
    monkeypatch.setattr(onnx_backend, "build_onnx_model", lambda *_: b"backbone")
    monkeypatch.setattr(onnx_backend, "OnnxBackbone", lambda _: lambda _: np.ones(1))
    assert train(root, out=tmp_path, **OPTIONS).scores() == run.scores()
    cache = onnx_backend.get_onnx_cache(build_extractor(run).weights.digest)
    assert cache.get([onnx_backend.INT8_KEY]) == [b"backbone"]


def test_failed_classifier_conversion_falls_back_to_torch(onnx_run, monkeypatch, capsys):
    root, run = onnx_run
    expected = predict(run, root / "test")
    monkeypatch.setattr(onnx_classifier, "version", lambda _: "another version")
    monkeypatch.setattr(model_export, "convert_classifier", lambda _: 1 / 0)
    assert_predictions_match(predict(run, root / "test"), expected)
    assert "it runs on torch" in capsys.readouterr().err


def test_onnx_runtime_telemetry_is_disabled():
    code = "import os; del os.environ['ORT_DISABLE_TELEMETRY']; import ds3l_fast.standalone.onnx_runtime; "
    assert run_python("-c", code + "print(os.environ['ORT_DISABLE_TELEMETRY'])").stdout == "1" + os.linesep
