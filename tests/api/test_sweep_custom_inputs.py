"""`sweep` on a directory with a module factory, and `eval_ood` on runs of several modules."""

import json
import shutil
from functools import partial

import pytest
import torch
from torch import nn

from ds3l_fast import InputError, Run, eval_ood, review, sweep, train
from ds3l_fast.api.sweep_inputs import build_module
from ds3l_fast.runs.object_signatures import compute_signature, describe_objects
from tests.support.images import make_class_directories

GRID = [0.0, 0.5], ["supervised", "pi:oracle"], [1]
OPTIONS = {"seen_classes": ["red", "blue"], "labels_per_class": 3, "pool_size": 12, "protocol": "fixed-seen"}
OPTIONS |= {"image_size": 8, "steps": 4, "engine": "reference", "device": "cpu", "quiet": True}


def make_network(activation=nn.ReLU, width=8):
    return nn.Sequential(nn.Flatten(), nn.Linear(192, width), activation(), nn.Linear(width, 2))


@pytest.fixture(scope="module")
def finished_sweep(tmp_path_factory):
    source, directory = make_class_directories(tmp_path_factory.mktemp("classes")), tmp_path_factory.mktemp("sweep")
    return source, directory, sweep(source, *GRID, model=make_network, out=directory, jobs=1, **OPTIONS)


def copy_run(finished_sweep, destination, module, seed, name="pi-oracle-ratio0.5-seed1", **overrides):
    """Copy a run of the sweep, as if it had trained `module` with `seed`."""
    path = shutil.copytree(finished_sweep[1] / name, destination) / "config.json"
    overrides |= {"seed": seed, "objects": describe_objects({"model": module})}
    path.write_text(json.dumps(json.loads(path.read_text()) | overrides))


def test_sweep_run_equals_standalone_run(finished_sweep, tmp_path):
    source, directory, table = finished_sweep
    options = OPTIONS | {"base": "pi", "weights": "oracle", "ratio": 0.5, "seed": 1}
    run = train(source, model=build_module(make_network, 1), out=tmp_path, **options)
    assert run.scores() == Run(directory / "pi-oracle-ratio0.5-seed1").scores()
    assert (run.result["pool_images"], run.result["auc"]["weight"]) == (24, 1)
    assert table.rows[-1]["accuracy"].mean == 100 * run.result["test_accuracy"]
    assert "oracle + pi - supervised" in (directory / "accuracy.tex").read_text()


def test_zca_statistics_are_not_shared_between_pools(finished_sweep, tmp_path):
    source, options = finished_sweep[0], OPTIONS | {"model": "strided-4", "zca": True, "steps": 2}
    sweep(source, GRID[0], ["supervised"], [0], out=tmp_path / "sweep", jobs=1, **options)
    run = train(source, base="supervised", ratio=0.5, out=tmp_path / "run", **options)
    assert run.scores() == Run(tmp_path / "sweep/supervised-ratio0.5-seed0").scores()


def test_benchmark_run_cannot_be_reviewed(finished_sweep):
    with pytest.raises(InputError, match="seen_classes"):
        review(finished_sweep[1] / "supervised-ratio0-seed1", port=0, browser=False)


def test_finished_runs_are_reused_only_for_same_inputs(finished_sweep, tmp_path):
    source, directory, _ = finished_sweep
    run_sweep = partial(sweep, ratios=GRID[0], methods=GRID[1], seeds=GRID[2], out=directory, **OPTIONS)
    assert run_sweep(source, model=make_network, dry_run=True) is None
    with pytest.raises(InputError, match="different module: signature"):
        run_sweep(source, model=partial(make_network, nn.Tanh))
    with pytest.raises(InputError, match="different module: weights"):
        run_sweep(source, model=build_module(make_network, 7))
    (shutil.copytree(source, tmp_path / "changed") / "red/0.png").unlink()
    with pytest.raises(InputError, match="images have changed"):
        run_sweep(tmp_path / "changed", model=make_network)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": lambda: "cnn"}, "must return an nn.Module, got str"),
        ({"model": nn.Linear}, "called with no arguments"),
        ({"seen_classes": None}, "--seen-classes"),
        ({"pool_size": 100}, "needs 100 unlabeled images"),
        ({"out": "runs"}, "would become a class"),
    ],
)
def test_invalid_sweep_is_refused_before_training(finished_sweep, options, message, monkeypatch):
    monkeypatch.chdir(finished_sweep[0])
    with pytest.raises(InputError, match=message):
        sweep(".", *GRID, **{"model": make_network} | OPTIONS | options)


def test_signature_depends_on_structure_attributes_and_code():
    def make_module(forward, scale=1.0):
        module = type("Net", (nn.Module,), {"forward": forward})()
        module.scale = scale
        return module

    modules = [make_network(), make_network(nn.Tanh), make_network(width=9), make_network().requires_grad_(False)]
    modules += [make_module(lambda _, x: x.relu(), scale) for scale in (1.0, 2.0)]
    modules += [make_module(lambda _, x: x.tanh()), nn.LazyLinear(2)]
    assert len(set(map(compute_signature, modules))) == len(modules)
    assert compute_signature(make_network().eval()) == compute_signature(modules[0])
    assert describe_objects({"model": modules[-1], "transform": torch.flip}).keys() == {"model", "transform"}


def test_modules_have_separate_rows_and_baselines(finished_sweep, tmp_path):
    for seed in 0, 1:
        for activation in nn.ReLU, nn.Tanh:
            copy_run(finished_sweep, tmp_path / f"{activation.__name__}{seed}", make_network(activation), seed)
    copy_run(finished_sweep, tmp_path / "baseline", make_network(), 1, "supervised-ratio0.5-seed1")
    relu_row, tanh_row = eval_ood(tmp_path, measures=["auc"]).rows
    assert (relu_row["runs"], tanh_row["runs"], relu_row["ratio"]) == (2, 2, 0.5)
    assert relu_row["method"] == f"quick pi oracle model={compute_signature(make_network())}" != tanh_row["method"]
    assert relu_row["softmax"] is not None and tanh_row["softmax"] is None


def test_pretrained_and_random_weights_have_separate_rows(finished_sweep, tmp_path):
    pretrained = make_network()
    for seed in 0, 1, 2:
        copy_run(finished_sweep, tmp_path / f"pretrained{seed}", pretrained, seed)
        copy_run(finished_sweep, tmp_path / f"random{seed}", make_network(), seed)
    assert [row["runs"] for row in eval_ood(tmp_path, measures=["auc"]).rows] == [3, 3]


def test_unrecorded_modules_are_not_merged(finished_sweep, tmp_path):
    for seed in 0, 1:
        copy_run(finished_sweep, tmp_path / str(seed), None, seed)
    assert [row["runs"] for row in eval_ood(tmp_path, measures=["auc"]).rows] == [1, 1]


@pytest.mark.parametrize("content", [b'{"model_type": "bert"}', b'{"format_version": "1.0"}', b"[]", b"// \xff"])
def test_config_of_another_program_is_skipped(finished_sweep, tmp_path, content):
    copy_run(finished_sweep, tmp_path / "run", make_network(), 0)
    (tmp_path / "config.json").write_bytes(content)
    assert len(eval_ood(tmp_path, measures=["auc"]).rows) == 1
