"""The default backbone on ONNX Runtime, and the cache of its int8 model. This module does not import torch."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import numpy as np
from PIL import Image

from ds3l_fast.core.cache import Cache, compute_code_digest
from ds3l_fast.core.settings import BUILTIN_DATASETS, DEFAULT_BACKBONE, TENSOR_SOURCE, Settings
from ds3l_fast.core.tensor_io import compute_checksum
from ds3l_fast.standalone.parallel import map_in_threads

FEATURE_SHAPE = 10, 384  # layers, width
INT8_KEY = b"int8"  # the entry of `get_onnx_cache`
MAX_INT8_ERROR = 0.2  # relative L2 error of the features. It is typically 0.05
BACKBONE_MODULES = "ds3l_fast.models.timm_backbone", "ds3l_fast.models.frozen_backbone"
GRAPH_MODULES = "ds3l_fast.models.vit_graph", "ds3l_fast.models.onnx_graph"


def supports_onnx(settings: Settings) -> bool:
    """Return whether `settings` select the only backbone and solver for which the int8 error has been measured."""
    has_image_files = settings.source not in (*BUILTIN_DATASETS, TENSOR_SOURCE)
    return has_image_files and settings.model == DEFAULT_BACKBONE and settings.solver_traits.uses_multilayer_features


def compute_backbone_digest(settings: Settings, weights: Mapping[str, Any]) -> str:
    """Return a digest of all that determines the features except the precision: `settings`, `weights` and the code."""
    code_digest = compute_code_digest(*BACKBONE_MODULES)
    dependencies = settings.model, settings.image_size, settings.solver, version("timm"), code_digest
    return compute_checksum(weights, repr(dependencies))


def get_onnx_cache(backbone_digest: str, quiet: bool = True) -> Cache:
    """Return the cache of the serialized int8 model of one backbone. `quiet` suppresses warnings about the cache."""
    code_digest = compute_code_digest(*GRAPH_MODULES)
    return Cache(f"onnx backbone {backbone_digest} {code_digest} {version('onnxruntime')}", quiet)


def build_onnx_model(weights: Mapping[str, np.ndarray], image_size: int, use_int8: bool) -> bytes:
    """Return the result of `build_vit_model`."""
    from ds3l_fast.models.vit_graph import build_vit_model  # imports onnx, which a cached model does not need

    return build_vit_model(weights, image_size, use_int8)


def load_int8_model(weights: Mapping[str, np.ndarray], image_size: int, cache: Cache) -> bytes:
    """Return the int8 model of the backbone with `weights`. A new one is checked, and added to `cache`.

    Raises:
        ArithmeticError: Its features differ from the float32 features by more than MAX_INT8_ERROR.
    """
    if int8_model := cache.get([INT8_KEY])[0]:
        return int8_model
    coarse_pixels = np.random.default_rng(0).integers(0, 256, (7, 7, 3), np.uint8)
    image = Image.fromarray(coarse_pixels).resize((image_size, image_size), Image.Resampling.BILINEAR)
    pixels = np.asarray(image).transpose(2, 0, 1)[None]

    def build_and_run_model(use_int8: bool) -> tuple[bytes, np.ndarray]:
        onnx_model = build_onnx_model(weights, image_size, use_int8)
        return onnx_model, OnnxBackbone(onnx_model)(pixels)

    (int8_model, actual), (_, expected) = map_in_threads(build_and_run_model, (True, False), chunk_size=1)
    relative_error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    if not relative_error <= MAX_INT8_ERROR:
        raise ArithmeticError(f"the features differ from float32 by {relative_error:.0%}")
    cache.put({INT8_KEY: int8_model})
    return int8_model


class OnnxBackbone:
    """Maps uint8 images [N, 3, H, W] to features, given the serialized ONNX model `onnx_model`.

    Each image is a separate call on one thread, so its features do not depend on the rest of the batch.
    """

    def __init__(self, onnx_model: bytes) -> None:
        from ds3l_fast.standalone.onnx_runtime import open_session  # not needed if all features are cached

        self._session = open_session(onnx_model, threads=1)

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        return np.concatenate(list(map_in_threads(self._run_image, pixels, chunk_size=1)))

    def _run_image(self, image: np.ndarray) -> np.ndarray:
        return self._session.run(None, {"images": image[None]})[0]
