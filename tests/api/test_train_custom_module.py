"""`train` on the caller's own module and tensors."""

import pytest
import torch
from torch import nn

from ds3l_fast import InputError, Split, train
from ds3l_fast.core.tensor_io import load_tensors, serialize_tensors
from ds3l_fast.data import limits

OPTIONS = {"steps": 12, "quiet": True, "guard": False, "device": "cpu"}


class HeadDeclaredFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.body = nn.Linear(16, 3), nn.Linear(8, 16)

    def forward(self, x):
        return self.head(self.body(x).relu())


@pytest.fixture
def split():
    torch.manual_seed(0)
    labels = torch.arange(90) % 3
    x = 4 * torch.eye(8)[labels] + torch.randn(90, 8)
    return Split.from_tensors((x[:12], labels[:12]), x[12:])


def make_dropout_network():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 3)).eval()


def test_custom_module_learns_seen_classes(tmp_path):
    torch.manual_seed(0)
    labels = torch.arange(400) % 4
    x = 4 * torch.eye(8)[labels] + torch.randn(400, 8) / 2
    seen_indices = (labels < 3).nonzero()[:, 0]
    labeled, test = ((x[indices], labels[indices]) for indices in (seen_indices[:9], seen_indices[9:70]))
    module = make_dropout_network()
    run = train(Split.from_tensors(labeled, x[100:], test=test), model=module, out=tmp_path, **OPTIONS | {"steps": 60})
    assert run.result["test_accuracy"] > 0.95
    assert run.load(module)(x[:3])[0].argmax(1).tolist() == [0, 1, 2]


def test_training_preserves_module_and_random_state(split, tmp_path):
    module = make_dropout_network()
    initial_weight, random_state = module[0].weight.clone(), torch.get_rng_state()
    train(split, model=module, out=tmp_path, **OPTIONS)
    assert module[0].weight.equal(initial_weight) and not module.training
    assert torch.get_rng_state().equal(random_state)


def test_wrong_logit_count_is_rejected(split, tmp_path):
    with pytest.raises(InputError, match=r"must return 3 logits.*\[5\]"):
        train(split, model=nn.Linear(8, 5), out=tmp_path, **OPTIONS)


@pytest.mark.parametrize("engine", ["fused", "reference"])
def test_frozen_batch_norm_keeps_its_statistics(split, engine, tmp_path):
    norms = nn.BatchNorm1d(8).requires_grad_(False), nn.BatchNorm1d(8).eval(), nn.BatchNorm1d(8)
    for norm in norms:
        norm.running_mean.fill_(0.25)
    module = nn.Sequential(nn.Linear(8, 8), *norms, nn.Linear(8, 3))
    run = train(split, model=module, out=tmp_path, engine=engine, **OPTIONS)
    assert [bool((norm.running_mean == 0.25).all()) for norm in run.load(module).net[1:4]] == [True, True, False]
    assert run.settings.engine == engine


def test_embedding_is_input_of_last_executed_linear_layer(split, tmp_path):
    run = train(split, model=HeadDeclaredFirst(), out=tmp_path, **OPTIONS)
    model, x = run.load(HeadDeclaredFirst()), split.pool.read_batch()
    assert model.embed_inputs(x)[1].equal(model.net.body(x).relu())


def test_model_file_without_embedding_layer_uses_last_declared_layer(split, tmp_path):
    """Format 1 did not store the layer, and fitted the graph to the input of the last declared one."""
    run = train(split, model=HeadDeclaredFirst(), out=tmp_path, **OPTIONS)
    tensors, metadata = load_tensors(tmp_path / "model.safetensors")
    del metadata["embedding_layer"]
    (tmp_path / "model.safetensors").write_bytes(serialize_tensors(tensors, metadata))
    x = split.pool.read_batch()
    assert run.load(HeadDeclaredFirst()).embed_inputs(x)[1].equal(x)


def test_class_tables_over_memory_limit_are_rejected(monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "get_memory_limit", lambda: 8 * 2**30)
    limits.check_memory(10_000, {"labeled": 20_000, "pool": 2_000})
    split = Split.from_tensors((torch.zeros(10_000, 2), torch.arange(10_000)), torch.zeros(100_000, 2))
    with pytest.raises(InputError, match="110,000 images of 10,000 classes need.*fewer classes"):
        train(split, model=nn.Linear(2, 10_000), out=tmp_path, **OPTIONS)
