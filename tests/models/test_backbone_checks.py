"""The checks of a pretrained backbone: its license, and its features on an accelerator."""

import pytest
import torch

from ds3l_fast.core.fallbacks import FallbackLog
from ds3l_fast.core.settings import DEFAULT_BACKBONE, Settings
from ds3l_fast.models import frozen_backbone
from ds3l_fast.models.timm_backbone import get_license_warning


@pytest.mark.parametrize("model", ["convnextv2_atto.fcmae", "convnextv2_atto"])
def test_non_commercial_weights_give_warning(model):
    assert "forbids commercial use" in get_license_warning(Settings(model=model, init="pretrained"))


@pytest.mark.parametrize(
    ("model", "init"), [("convnextv2_atto", "random"), (DEFAULT_BACKBONE, "pretrained"), ("small", "pretrained")]
)
def test_unrestricted_weights_give_no_warning(model, init):
    assert get_license_warning(Settings(model=model, init=init)) is None


@pytest.mark.parametrize(
    ("failing_precisions", "expected_fallbacks"),
    [((), []), (("mixed",), ["precision"]), (("mixed", "float32"), ["device"])],
)
@pytest.mark.parametrize("failure", ["wrong-features", "exception"])
def test_accelerator_features_must_match_cpu(failing_precisions, expected_fallbacks, failure, monkeypatch):
    """The fake accelerator is a CPU that fails in `failing_precisions`."""
    backbone = frozen_backbone.FrozenBackbone(Settings(model="test_vit", init="random", image_size=32, solver="exact"))
    device_history = ["cpu"]

    def corrupt_features(module, inputs, features):
        if device_history[-1] == "mps" and module.precision in failing_precisions:
            if failure == "exception":
                raise NotImplementedError("no such operator")
            return 0.7 * features
        return features

    backbone.register_forward_hook(corrupt_features)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(
        frozen_backbone, "resolve_precision", lambda name, _: torch.bfloat16 if name == "mixed" else torch.float32
    )
    monkeypatch.setattr(backbone, "to", lambda device: device_history.append(device.type) or backbone)
    monkeypatch.setattr(backbone, "cpu", lambda: device_history.append("cpu") or backbone)
    backbone.move_with_parity_check("auto", torch.device("cpu"), fallbacks := FallbackLog(strict=False))
    assert list(fallbacks.dropped) == expected_fallbacks
    assert device_history[-1] == ("cpu" if expected_fallbacks == ["device"] else "mps")
    assert backbone.precision == ("float32" if expected_fallbacks == ["precision"] else "mixed")
