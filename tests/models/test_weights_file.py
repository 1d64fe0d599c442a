"""`init=FILE` loads every tensor of the model, or is refused."""

import pytest
import timm
import torch
from safetensors.torch import save_file

from ds3l_fast import InputError
from ds3l_fast.models.timm_backbone import TimmBackbone


def make_state_dict(name="test_resnet", **options):
    return {
        key: torch.rand_like(tensor) if tensor.is_floating_point() else tensor
        for key, tensor in timm.create_model(name, num_classes=7, **options).state_dict().items()
    }


def add_prefix(prefix, tensors):
    return {prefix + key: tensor for key, tensor in tensors.items()}


def load_backbone(checkpoint, directory, name="test_resnet"):
    torch.save(checkpoint, path := directory / "weights.pt")
    return TimmBackbone(name, str(path), 32).timm


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext"])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda tensors: tensors,
        lambda tensors: add_prefix("module.", tensors),
        lambda tensors: add_prefix("frozen.timm.", tensors) | {"solution.weight": torch.ones(1)},
        lambda tensors: {"state_dict": add_prefix("model.backbone.", tensors), "epoch": 3},
        lambda tensors: {"model_state_dict": tensors, "optimizer": {"state": {0: {"step": torch.ones(1)}}}},
    ],
    ids=["plain", "data-parallel", "run", "lightning", "checkpoint"],
)
def test_every_tensor_is_loaded(name, wrap, tmp_path):
    expected = make_state_dict(name)
    actual = load_backbone(wrap(expected), tmp_path, name).state_dict()
    assert all(torch.equal(tensor, expected[key]) for key, tensor in actual.items())


def test_position_embedding_is_resized(tmp_path):
    expected = make_state_dict("test_vit")
    save_file(add_prefix("encoder.", expected), path := tmp_path / "weights.safetensors")
    model = TimmBackbone("test_vit", str(path), 32).timm
    assert model.pos_embed.shape != expected["pos_embed"].shape and torch.equal(model.cls_token, expected["cls_token"])


@pytest.mark.parametrize(
    ("make_checkpoint", "message"),
    [
        (dict, "holds no tensors"),
        (lambda: {"other.weight": torch.ones(1)}, "lacks .* tensors"),
        (lambda: {key: value for key, value in make_state_dict().items() if key != "bn1.running_var"}, "lacks 1 of"),
        (lambda: make_state_dict(layers=[2, 1, 1, 1]), "has layers that .* such as layer1.1"),
        (lambda: make_state_dict() | {"bn1.weight": torch.ones(1)}, "size mismatch for bn1.weight"),
        (lambda: {"student": make_state_dict(), "teacher": make_state_dict()}, "two models"),
        (lambda: torch.nn.Linear(1, 1), "Cannot read"),
    ],
    ids=["empty", "unrelated", "partial", "deeper", "wider", "ambiguous", "pickled-module"],
)
def test_mismatched_file_is_refused(make_checkpoint, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_backbone(make_checkpoint(), tmp_path)
