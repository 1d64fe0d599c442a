"""A frozen backbone's weights as plain tensors. The default backbone's are read or cached, to avoid importing timm."""

import hashlib
import json
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
from torch import Tensor

from ds3l_fast.core.cache import Cache, compute_code_digest
from ds3l_fast.core.settings import Settings
from ds3l_fast.models import dinov2, onnx_backend
from ds3l_fast.models.frozen_backbone import FrozenBackbone

METADATA_KEY, TENSORS_KEY = b"metadata", b"tensors"


class BackboneWeights(NamedTuple):
    tensors: dict[str, Tensor]  # the state dict, on the CPU
    parameter_names: list[str]  # the keys of `tensors` that are not buffers
    output_shape: list[int]  # of one image's features
    digest: str  # from `compute_backbone_digest`

    @classmethod
    def from_backbone(cls, backbone: FrozenBackbone, settings: Settings) -> "BackboneWeights":
        tensors = {name: tensor.cpu().contiguous() for name, tensor in backbone.state_dict().items()}
        parameter_names = [name for name, _ in backbone.named_parameters()]
        digest = onnx_backend.compute_backbone_digest(settings, tensors)
        return cls(tensors, parameter_names, list(backbone.output_shape), digest)

    def get_prefixed_tensors(self, parameters_only: bool = False) -> dict[str, Tensor]:
        """Return the tensors under their keys in a classifier's state dict. `parameters_only` omits buffers."""
        names = self.parameter_names if parameters_only else self.tensors
        return {f"frozen.{name}": self.tensors[name] for name in names}


def load_backbone_weights(settings: Settings, load_backbone: Callable[[], FrozenBackbone]) -> BackboneWeights:
    """Return the weights of the backbone that `settings` select. `load_backbone` is called only if necessary."""
    if not onnx_backend.supports_onnx(settings):
        return BackboneWeights.from_backbone(load_backbone(), settings)
    if settings.init == "pretrained" and settings.precision != "float64" and settings.image_size >= dinov2.PATCH_SIZE:
        tensors = dinov2.load_pretrained_tensors(settings.image_size)
        parameter_names = [name for name in tensors if name.startswith("timm.")]
        digest = onnx_backend.compute_backbone_digest(settings, tensors)
        return BackboneWeights(tensors, parameter_names, list(onnx_backend.FEATURE_SHAPE), digest)
    dependencies = settings.model, settings.image_size, _identify_init(settings), version("timm")
    cache = Cache(f"backbone weights {dependencies} {compute_code_digest(*onnx_backend.BACKBONE_MODULES, __name__)}")
    metadata, content = cache.get([METADATA_KEY, TENSORS_KEY])
    if metadata and content:
        return BackboneWeights(safetensors.torch.load(content), *json.loads(metadata))
    weights = BackboneWeights.from_backbone(load_backbone(), settings)
    cache.put({METADATA_KEY: json.dumps(weights[1:]).encode(), TENSORS_KEY: safetensors.torch.save(weights.tensors)})
    return weights


def _identify_init(settings: Settings) -> str:
    """Return a string that changes whenever `settings.init` would give other weights."""
    if settings.init == "random":
        return f"seed {settings.seed} of torch {version('torch')}"
    if settings.init == "pretrained" or not Path(settings.init).is_file():  # TimmBackbone reports a missing file
        return settings.init
    with Path(settings.init).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
