"""The training step with the caller's transforms, weighting network and base method, and with a separate outer set."""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from ds3l_fast import InputError, Run, Settings, Split, register_method, sweep, train
from ds3l_fast.core.fallbacks import FallbackLog
from ds3l_fast.meta.inputs import StepFlags
from ds3l_fast.models.classifier import NeuralClassifier
from ds3l_fast.solvers.base import CustomComponents
from ds3l_fast.solvers.iterative import guarded_training, methods
from ds3l_fast.solvers.iterative.batches import compute_schedule
from ds3l_fast.solvers.iterative.outer_set import partition_labeled
from ds3l_fast.solvers.iterative.preflight import build_validated_trainer
from ds3l_fast.solvers.iterative.trainer import Trainer
from tests.support.trainers import assert_trainers_match

LABELS = torch.arange(80) % 2
INPUTS = torch.randn(80, 2, 4, generator=torch.Generator().manual_seed(0)) + LABELS.view(-1, 1, 1)
SPLIT = Split.from_tensors((INPUTS[:20], LABELS[:20]), INPUTS[40:], val=(INPUTS[20:40], LABELS[20:40]))
OPTIONS = {"precision": "float64", "compile": "off", "steps": 100, "start": 0.0, "labeled_batch": 8, "device": "cpu"}
OPTIONS |= {"unlabeled_batch": 8, "augment": "signals", "threshold": 0.0, "engine": "reference", "meta_every": 1}
META_FLAGS = StepFlags(unlabeled=True, meta=True)
METHOD_SOURCE = """
LOSS = "kl"

def defaults(recipe):
    return {"coefficient": 0.125}

def pair(batch):
    x = batch.make_view(0)
    return x + batch.draw_normal(*x.shape[1:]), batch.predict_teacher(x)
"""


@pytest.fixture(autouse=True)
def isolate_method_registry(monkeypatch):
    monkeypatch.setattr(methods, "_REGISTERED_METHODS", {})


def make_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv1d(2, 3, 3), nn.Tanh(), nn.Flatten(), nn.Linear(6, 2))


def make_trainer(components=None, split=SPLIT, build=Trainer, **options):
    settings = Settings(source="tensors", model="module", **OPTIONS | options)
    classifier = NeuralClassifier(settings, split.classes, split.labeled.shape, make_network())
    return build(settings, classifier, split, FallbackLog(strict=False), components=components or CustomComponents())


def list_inputs(tensor):
    return {tuple(row) for row in tensor.flatten(1).tolist()}


@pytest.mark.parametrize(
    ("input_size", "options"),
    [
        (1, {"gate_input": "loss", "outer_holdout": 0.3}),
        (6, {"gate_input": "embedding", "outer_val": True, "augment": "transform", "base": "pi"}),
    ],
    ids=str,
)
def test_engines_match_with_custom_components(input_size, options):
    weight_net = nn.Sequential(nn.Linear(input_size, 3), nn.BatchNorm1d(3), nn.Linear(3, 1), nn.Sigmoid())
    transform = (lambda x: x + torch.randn_like(x)) if "augment" in options else None
    components = CustomComponents(transform, weight_net=weight_net)
    fused, reference = (make_trainer(components, engine=engine, **options) for engine in ("fused", "reference"))
    assert_trainers_match(fused, reference, 3)
    assert fused.settings.engine == "fused"
    assert (fused.state.weight_net.theta - fused.objective.weight_net.initial_parameters)[:3].abs().min() > 1e-4


def test_weight_of_each_pool_input_is_function_of_its_loss():
    trainer = make_trainer(gate_input="loss", augment="none", label_smoothing=0.0)
    logits = trainer.classifier.net(SPLIT.pool.read_batch().double()).detach()
    losses = F.cross_entropy(logits, logits.argmax(1), reduction="none")
    weights = trainer.build_weight_function()(SimpleNamespace(probabilities=logits, seen_score=torch.zeros(40)))
    torch.testing.assert_close(weights, torch.sigmoid(-losses))


def test_transforms_produce_weak_and_strong_views():
    components = CustomComponents(lambda x: x.add_(0.125), lambda x: x - 0.25)
    trainer = make_trainer(components, augment="transform", labeled_strength=0.0)
    (inputs, indices), objective, theta = (
        trainer.sample_step_inputs(0, META_FLAGS),
        trainer.objective,
        trainer.state.model.theta,
    )
    x, _, target = objective.prepare_unlabeled(theta, theta, inputs.unlabeled)
    assert x.equal((INPUTS[40:][indices] - 0.25).double())
    torch.testing.assert_close(target, trainer.classifier.net((INPUTS[40:][indices] + 0.125).double()).softmax(1))
    assert list_inputs(objective.prepare_labeled(inputs.labeled, inputs.labels).x) <= list_inputs(INPUTS[:20] + 0.125)


def test_cosine_schedule_matches_torch():
    settings, optimizer = Settings(steps=20, lr_schedule="cosine"), torch.optim.SGD([torch.zeros(1)], Settings.lr)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
    for step in range(20):
        assert compute_schedule(settings, step)[0] == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


def test_outer_set_changes_meta_gradient_but_not_model_update():
    flipped = replace(SPLIT, val=replace(SPLIT.val, labels=1 - SPLIT.val.labels))
    first, second = (make_trainer(split=split, outer_val=True) for split in (SPLIT, flipped))
    assert not torch.allclose(first.train_step().meta_grad, second.train_step().meta_grad)
    assert first.state.model.theta.equal(second.state.model.theta)


def test_holdout_is_not_trained_on_except_by_supervised_baseline():
    trainer = make_trainer(outer_holdout=0.3)
    batches = [trainer.sample_step_inputs(step, META_FLAGS)[0] for step in range(20)]
    inner = list_inputs(torch.cat([batch.labeled.images for batch in batches]))
    outer = list_inputs(torch.cat([batch.outer[0].images for batch in batches]))
    assert (len(inner), len(outer)) == (14, 6) and inner | outer == list_inputs(INPUTS[:20])
    trainer.reset(SPLIT.labeled, uses_pool=False)
    assert len(trainer.labeled) == 20


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 5)), max_size=30), st.floats(0.01, 0.9))
def test_holdout_keeps_every_class_and_splits_no_subject(rows, fraction):
    labels, subjects = zip(*[(0, 0), (1, 1), *rows], strict=True)
    ids = {"labeled": [f"{subject}_{index}" for index, subject in enumerate(subjects)]}
    labeled = Split.from_tensors((torch.zeros(len(labels), 1), labels), torch.zeros(1, 1), ids=ids).labeled
    inner, outer = partition_labeled(Settings(outer_holdout=fraction, subject_pattern="(.)_"), labeled)
    outer_ids = outer.ids if outer else []
    assert set(inner.targets.tolist()) == {0, 1} and len(inner) + len(outer_ids) == len(labels)
    assert not {name[0] for name in inner.ids} & {name[0] for name in outer_ids}


def test_model_selection_excludes_outer_validation_images(tmp_path, monkeypatch):
    selection_ids, select = [], guarded_training._select_on_validation_set
    monkeypatch.setattr(
        guarded_training,
        "_select_on_validation_set",
        lambda images, models: selection_ids.extend(images.ids) or select(images, models),
    )
    options = {"outer_val": True, "guard": True, "steps": 3}
    run = train(SPLIT, model=make_network(), out=tmp_path, quiet=True, **OPTIONS | options)
    assert run.result["guard"]["images"] == 10
    assert sorted([*selection_ids, *make_trainer(**options).outer.ids]) == sorted(SPLIT.val.ids)


def test_base_module_is_imported_only_if_caller_names_it(tmp_path, monkeypatch):
    (tmp_path / "lab_methods").mkdir()
    (tmp_path / "lab_methods/noisy_teacher.py").write_text(METHOD_SOURCE)
    monkeypatch.chdir(tmp_path)
    options = OPTIONS | {"model": make_network(), "quiet": True, "steps": 3, "guard": False, "engine": "fused"}
    run = train(SPLIT, base="lab_methods.noisy_teacher", out="run", **options)
    assert (run.settings.coefficient, run.settings.engine) == (0.125, "fused")
    assert run.read_metrics()[-1]["unlabeled_loss"] > 0
    del sys.modules["lab_methods.noisy_teacher"], sys.modules["lab_methods"]
    methods._REGISTERED_METHODS.clear()
    assert Run("run").load(make_network())(INPUTS)[0].shape == (80, 2)
    (tmp_path / "settings.json").write_text(json.dumps({"base": "lab_methods.noisy_teacher"}))
    with pytest.raises(InputError, match="add --base lab_methods.noisy_teacher"):
        train(SPLIT, config="settings.json", out="second", **options)
    assert "lab_methods" not in sys.modules


def test_untraceable_method_falls_back_to_reference_engine():
    def pair(batch):
        target = batch.predict_student(x := batch.make_view(1))
        return x, target.flip(1) if target.max() > 2 else target

    register_method("branching", SimpleNamespace(LOSS="masked", pair=pair))
    trainer = make_trainer(build=build_validated_trainer, base="branching", engine="fused")
    assert trainer.settings.engine == "reference" and trainer.train_step().meta_grad.isfinite().all()


@pytest.mark.parametrize(
    ("name", "loss", "pair", "message"),
    [
        ("vat", "kl", print, "built-in"),
        ("../custom", "kl", print, "name of a method"),
        ("custom", "hinge", print, "LOSS .* got 'hinge'"),
        ("custom", "kl", None, "must define"),
        ("custom", "kl", lambda batch: (batch.make_view(0), batch.ensemble[:, 0]), "of the shapes"),
        ("custom", "kl", lambda batch: (torch.randn_like(batch.make_view(0)), batch.ensemble), "draw_normal"),
    ],
)
def test_invalid_method_is_rejected(name, loss, pair, message):
    with pytest.raises(InputError, match=message):
        register_method(name, SimpleNamespace(LOSS=loss, pair=pair))
        make_trainer(base=name)


def test_sweep_passes_registered_method_to_workers(tmp_path, monkeypatch):
    def run_with_empty_registry(function, tasks, **_):
        monkeypatch.setattr(methods, "_REGISTERED_METHODS", {})
        return list(map(function, tasks))

    monkeypatch.setattr("ds3l_fast.api.sweep.map_in_processes", run_with_empty_registry)
    register_method("custom", SimpleNamespace(LOSS="kl", pair=methods.get_method("pi").pair))
    options = {"steps": 2, "engine": "reference", "pool_size": 20, "labeled_batch": 4, "unlabeled_batch": 4}
    table = sweep("digits", [0.5], ["custom"], [0], out=tmp_path, device="cpu", quiet=True, **options)
    assert len(table.rows) == 1 and Run(tmp_path / "custom-ratio0.5-seed0").settings.base == "custom"


def test_misspelled_base_lists_methods():
    with pytest.raises(InputError, match="one of fixmatch, .* got 'fixmach'"):
        train("digits", base="fixmach")
