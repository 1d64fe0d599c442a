"""The default backbone without timm: its ONNX graph and its pretrained weights, against timm's."""

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

from ds3l_fast import InputError
from ds3l_fast.core.settings import DEFAULT_BACKBONE, Settings
from ds3l_fast.models import onnx_backend, vit_graph
from ds3l_fast.models.backbone_weights import BackboneWeights, load_backbone_weights
from ds3l_fast.models.frozen_backbone import FrozenBackbone

IMAGE_SIZE = 45  # not a multiple of the patch size
SETTINGS = Settings(
    source="photos",
    model=DEFAULT_BACKBONE,
    init="pretrained",
    solver="exact",
    image_size=IMAGE_SIZE,
    precision="float32",
)
PIXELS = np.random.default_rng(0).integers(0, 256, (2, 3, IMAGE_SIZE, IMAGE_SIZE), np.uint8)
FLOAT32_TOLERANCE, INT8_TOLERANCE = 1e-5, 0.03


@pytest.fixture(scope="module")
def weights_path(tmp_path_factory):
    """Random weights in the layout of the hub's file. With timm's initial LayerScale, the blocks would do nothing."""
    torch.manual_seed(0)
    tensors = timm.create_model(DEFAULT_BACKBONE, weight_init="skip").state_dict()
    for name, tensor in tensors.items():
        is_factor = tensor.ndim == 1 and not name.endswith("bias")
        tensor.normal_(float(is_factor), 0.2 if tensor.ndim == 1 else 0.03)
    save_file(tensors, path := tmp_path_factory.mktemp("dinov2") / "model.safetensors")
    return path


def patch_download(monkeypatch, path):
    def get_path(hub_id, _):
        assert hub_id == timm.get_pretrained_cfg(DEFAULT_BACKBONE).hf_hub_id
        return str(path)

    monkeypatch.setattr("ds3l_fast.models.weights_download.download_weights", get_path)


@pytest.fixture(scope="module")
def backbone(weights_path):
    with pytest.MonkeyPatch.context() as monkeypatch:
        patch_download(monkeypatch, weights_path)
        return FrozenBackbone(SETTINGS).requires_grad_(False)


def measure_error(backbone, use_int8, replaced_arrays=None):
    """Return the largest relative error of a layer of the ONNX features."""
    arrays = {name: tensor.numpy() for name, tensor in backbone.state_dict().items()} | (replaced_arrays or {})
    actual = onnx_backend.OnnxBackbone(vit_graph.build_vit_model(arrays, IMAGE_SIZE, use_int8))(PIXELS)
    expected = backbone(torch.from_numpy(PIXELS)).numpy()
    return (np.linalg.norm(actual - expected, axis=2) / np.linalg.norm(expected, axis=2)).max()


def test_float32_graph_matches_torch(backbone):
    assert measure_error(backbone, use_int8=False) < FLOAT32_TOLERANCE


def test_int8_graph_is_close_to_torch(backbone):
    assert FLOAT32_TOLERANCE < measure_error(backbone, use_int8=True) < INT8_TOLERANCE


def test_int8_tolerance_detects_missing_bias(backbone):
    assert measure_error(backbone, True, {"timm.blocks.7.mlp.fc2.bias": np.zeros(384, np.float32)}) > INT8_TOLERANCE


def test_pretrained_weights_equal_those_of_timm(backbone, weights_path, monkeypatch):
    patch_download(monkeypatch, weights_path)
    actual = load_backbone_weights(SETTINGS, lambda: pytest.fail("timm was used"))
    expected = BackboneWeights.from_backbone(backbone, SETTINGS)
    assert (actual.digest, actual.output_shape) == (expected.digest, expected.output_shape)
    assert sorted(actual.parameter_names) == sorted(expected.parameter_names)


def test_corrupt_pretrained_weights_are_refused(tmp_path, monkeypatch):
    (path := tmp_path / "model.safetensors").write_bytes(b"truncated")
    patch_download(monkeypatch, path)
    with pytest.raises(InputError, match="model.safetensors.*Delete it"):
        load_backbone_weights(SETTINGS, lambda: pytest.fail("timm was used"))
