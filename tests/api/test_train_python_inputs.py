"""`train` with datasets, transforms, signals, a weighting network and a callback."""

import json
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ds3l_fast import InputError, Split, train
from ds3l_fast.runs.config import fingerprint_split
from ds3l_fast.solvers.presets import resolve_settings

OPTIONS = {"steps": 10, "quiet": True, "guard": False, "device": "cpu", "engine": "reference"}
LABELS = torch.arange(90) % 3  # the class 2 is unseen
INPUTS = 4 * torch.eye(8)[LABELS] + torch.randn(90, 8, generator=torch.Generator().manual_seed(0)) / 2
LABELED = INPUTS[:18][LABELS[:18] < 2], LABELS[:18][LABELS[:18] < 2]
SPLIT = Split.from_tensors(LABELED, INPUTS[18:], true_classes=LABELS[18:])


def make_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))


def make_weight_net(input_size, hidden_size=4):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(input_size, hidden_size), nn.Tanh(), nn.Linear(hidden_size, 1), nn.Sigmoid())


def add_noise(x):
    return x + torch.randn_like(x) / 10


def test_datasets_train_like_tensors_and_callback_receives_metrics(tmp_path):
    expected = train(SPLIT, model=make_network(), out=tmp_path / "tensors", **OPTIONS)
    loader, records = DataLoader(TensorDataset(INPUTS[18:], LABELS[18:]), 50, shuffle=True, drop_last=True), []
    arguments = {"labeled": TensorDataset(*LABELED), "unlabeled": loader, "callback": records.append}
    run = train(**arguments, model=make_network(), out=tmp_path / "datasets", **OPTIONS)
    assert run.scores() == expected.scores()
    assert len(records) == 10 and records == run.read_metrics()
    assert len(set(run.embedding_table.ids)) == 12 + 72


def test_true_classes_give_oracle_weights_and_auc(tmp_path):
    run = train(SPLIT, model=make_network(), out=tmp_path, weights="oracle", **OPTIONS)
    assert [row["weight"] for row in run.scores()] == (LABELS[18:] < 2).tolist()
    assert run.result["auc"]["weight"] == 1


@pytest.mark.parametrize("shape", [(3, 1, 64), (3, 64), (1, 4, 4, 4)], ids=str)
def test_signal_classes_that_mirror_each_other_are_learned(shape, tmp_path, capsys):
    torch.manual_seed(0)
    labels = torch.arange(120) % 2
    ramp = torch.linspace(-1, 1, shape[-1]).expand(shape)
    x = torch.stack([ramp, ramp.flip(-1)])[labels] + torch.randn(120, *shape) / 4
    convolution = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(shape) - 2](shape[0], 1, 1)
    module = nn.Sequential(convolution, nn.Flatten(), nn.Linear(64, 2))
    split = Split.from_tensors((x[:10], labels[:10]), x[10:60], test=(x[60:], labels[60:]))
    run = train(split, model=module, out=tmp_path, **OPTIONS | {"steps": 40, "lr": 0.03, "quiet": False})
    assert run.result["test_accuracy"] == 1
    assert run.load(module)(x[:4])[0].argmax(1).tolist() == [0, 1, 0, 1]
    assert "augment=signals, optimizer=muon" in capsys.readouterr().err.splitlines()[0]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("images", False)),
        ({"preset": "paper"}, ("images", False)),
        ({"model": "resnet18", "finetune": True}, ("images", False)),
        ({"augment": "photos"}, ("photos", True)),
        ({"mirrored": True}, ("photos", True)),
    ],
    ids=str,
)
def test_image_tensors_are_flipped_only_on_request(options, expected):
    settings = resolve_settings({"source": "tensors"} | options, (3, 32, 32))
    assert (settings.augment, settings.mirrored) == expected


@pytest.mark.parametrize(("gate_input", "input_size"), [("loss", 1), ("embedding", 16)])
def test_custom_components_resume_exactly(gate_input, input_size, tmp_path):
    def interrupt_training(record):
        if record["step"] == 7:
            raise KeyboardInterrupt

    options = OPTIONS | {"model": make_network(), "transform": add_noise, "weight_net": make_weight_net(input_size)}
    options |= {"gate_input": gate_input, "base": "pi", "outer_holdout": 0.3, "checkpoint_every": 5}
    options |= {"labeled_batch": 8, "unlabeled_batch": 16}
    expected = train(SPLIT, out=tmp_path / "expected", **options)
    assert len({row["weight"] for row in expected.scores()}) > 10
    with pytest.raises(KeyboardInterrupt):
        train(SPLIT, out=tmp_path / "run", callback=interrupt_training, **options)
    for name in ("transform", "weight_net"):
        with pytest.raises(InputError, match=f"requires the argument {name}"):
            train(SPLIT, out=tmp_path / "run", resume=True, **options | {name: None})
    with pytest.raises(InputError, match="checkpoint's weight_net has"):
        train(SPLIT, out=tmp_path / "run", resume=True, **options | {"weight_net": make_weight_net(input_size, 5)})
    run = train(SPLIT, out=tmp_path / "run", resume=True, **options)
    assert run.result["resumed_from_step"] == 5 and run.scores() == expected.scores()


def test_format_2_run_with_index_ids_resumes(tmp_path):
    run = train(SPLIT, model=make_network(), out=tmp_path, **OPTIONS)
    format_2_split = replace(SPLIT, labeled=replace(SPLIT.labeled, ids=SPLIT.pool.ids[:12]))
    config = run.config | {"format_version": 2, "data": fingerprint_split(format_2_split)}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert train(SPLIT, model=make_network(), out=tmp_path, resume=True, quiet=True).is_finished


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transform": lambda x: x[:4]}, r"input's shape, \[8\]; got \[4\]"),
        ({"transform": lambda x: x.convert("L")}, "transform failed on a torch.float32 tensor"),
        ({"transform": nn.Sequential(type("Normalize", (nn.Identity,), {})())}, "must not contain Normalize"),
        ({"transform": add_noise, "augment": "none"}, "not both"),
        ({"callback": []}, "callback must be callable"),
        ({"augment": "photos"}, r"shape \[8\] require augment=features"),
        ({"weight_net": make_weight_net(3)}, r"must map \[N, 1\]"),
        ({"weight_net": nn.Sequential(make_weight_net(1), nn.LogSigmoid())}, "non-negative weights"),
        ({"weight_net": nn.Sigmoid()}, "no parameter"),
        ({"weight_net": make_weight_net(1), "weights": "uniform"}, "requires weights='learned'"),
        ({"val": TensorDataset(*LABELED)}, "source is a Split"),
    ],
)
def test_invalid_argument_is_rejected(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(SPLIT, model=make_network(), out=tmp_path, **OPTIONS | options)
