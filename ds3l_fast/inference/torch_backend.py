"""Inference with a loaded torch model."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from ds3l_fast.core.device import configure_cuda_math, resolve_precision
from ds3l_fast.core.settings import Settings
from ds3l_fast.models.classifier import OpenSetClassifier
from ds3l_fast.models.feature_cache import CachedBackbone
from ds3l_fast.models.frozen_backbone import FrozenBackbone
from ds3l_fast.models.onnx_backend import compute_backbone_digest
from ds3l_fast.solvers.closed_form.model import predict_with_embeddings
from ds3l_fast.standalone.predictions import ModelOutput

PixelFunction = Callable[[np.ndarray], ModelOutput]


def build_torch_pipelines(model: OpenSetClassifier, settings: Settings) -> tuple[PixelFunction, PixelFunction | None]:
    """Return `model` as a function of uint8 pixels [N, *model.shape], with cached features if its backbone is frozen.

    The second function uses float32. It is None unless the first computes multi-layer features in bfloat16.
    """
    if (backbone := model.frozen) is None:
        return partial(_classify_inputs, model), None
    digest = compute_backbone_digest(settings, {name: tensor.cpu() for name, tensor in backbone.state_dict().items()})

    def build_pipeline(dtype: torch.dtype) -> PixelFunction:
        run_backbone = partial(_run_backbone, backbone, dtype == torch.float32)
        extract_features = CachedBackbone(run_backbone, settings, digest, str(dtype), backbone.output_shape)
        feature_dtype = np.float64 if dtype == torch.float64 else np.float32
        return lambda pixels: _classify_inputs(model, extract_features(pixels).astype(feature_dtype))

    dtype = resolve_precision(backbone.precision, backbone.mean.device)
    needs_recheck = backbone.is_multilayer and dtype == torch.bfloat16
    return build_pipeline(dtype), build_pipeline(torch.float32) if needs_recheck else None


def build_feature_classifier(solution: dict[str, np.ndarray]) -> Callable[[np.ndarray], ModelOutput]:
    """Return the closed-form model with the tensors `solution`, as a function of features [N, layers, width]."""
    tensors = {name: torch.tensor(array) for name, array in solution.items()}

    def classify_features(features: np.ndarray) -> ModelOutput:
        outputs = predict_with_embeddings(tensors, torch.from_numpy(features))
        return ModelOutput(*(output.numpy() for output in outputs))

    return classify_features


def _run_backbone(backbone: FrozenBackbone, force_float32: bool, pixels: np.ndarray) -> np.ndarray:
    with configure_cuda_math():
        return backbone(torch.from_numpy(pixels), force_float32).numpy()


def _classify_inputs(model: OpenSetClassifier, inputs: np.ndarray) -> ModelOutput:
    with configure_cuda_math():
        outputs = model.compute_outputs(torch.from_numpy(inputs).to(model.device))
    return ModelOutput(*(output.cpu().numpy() for output in outputs))
