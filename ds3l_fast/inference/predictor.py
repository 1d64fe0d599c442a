"""Loads a run's model as a function of pixels, on the faster of ONNX Runtime and torch."""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from ds3l_fast.core.tensor_io import load_tensors, select_by_prefix
from ds3l_fast.data.decode_options import get_decode_options
from ds3l_fast.inference.onnx_classifier import OnnxClassifier, load_classifier_model
from ds3l_fast.models import onnx_backend
from ds3l_fast.models.feature_cache import FLOAT32, INT8, CachedBackbone
from ds3l_fast.runs.migrations import has_legacy_model
from ds3l_fast.runs.pool_reference import read_pool_reference
from ds3l_fast.runs.run import Run
from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.listing import UNSEEN_LABEL
from ds3l_fast.standalone.predict_loop import PoolOutputs, Predictor
from ds3l_fast.standalone.predictions import ModelOutput

if TYPE_CHECKING:
    from torch import nn

    from ds3l_fast.models.classifier import OpenSetClassifier

MAX_SMALL_BATCH_FILES = 64  # ONNX Runtime processes this many in less time than importing torch and timm takes
ONNX_BATCH_SIZE = 64
# An image is near a decision boundary if |seen_score|, or the gap between its two largest probabilities, is smaller.
SEEN_SCORE_MARGIN, PROBABILITY_MARGIN = 0.5, 0.3
PixelFunction = Callable[[np.ndarray], ModelOutput]


def load_predictor(run: Run, module: "nn.Module | None", device: str, is_small_batch: bool) -> Predictor:
    """Load the model of `run`. Every backend gives the outcomes of an export, except for rare images near a boundary.

    Args:
        run: A finished run.
        module: For a run that trained a custom module, a module of the same architecture.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        is_small_batch: There are at most MAX_SMALL_BATCH_FILES images, so start-up time matters more than throughput.

    Raises:
        InputError: `run` is unfinished or damaged, or was not trained on images.
    """
    if _prefers_onnx(run, device, is_small_batch):
        return _load_onnx_predictor(run, is_small_batch)
    from ds3l_fast.inference.torch_backend import build_torch_pipelines  # imports torch

    model = load_image_classifier(run, module, device)
    predict_pixels, predict_float32 = build_torch_pipelines(model, run.settings)
    if predict_float32:
        predict_pixels = add_float32_recheck(run, predict_pixels, predict_float32)
    return Predictor(
        model.classes,
        model.shape,
        model.white_levels,
        model.batch_size,
        predict_pixels,
        get_decode_options(run.settings),
    )


def load_image_classifier(run: Run, module: "nn.Module | None", device: str) -> "OpenSetClassifier":
    """Return `run.load(module, device)`, or raise InputError if the model does not take grayscale or RGB images."""
    model = run.load(module, device)
    if len(model.shape) != 3 or model.shape[0] not in (1, 3):
        raise InputError(
            f"{run.path} was trained on inputs of shape {model.shape}, not on grayscale or RGB images. "
            "Call Run.load() and pass your tensors to the model."
        )
    return model


def add_float32_recheck(run: Run, predict_fast: PixelFunction, predict_float32: PixelFunction) -> PixelFunction:
    """Return a function that calls `predict_fast`, and then `predict_float32` on the images near a boundary.

    Pool images of `run` are not rechecked, since `predict_batches` returns their stored outputs.
    """
    pool_outputs = PoolOutputs(read_pool_reference(run).pool_outputs, run.config["classes"] or [UNSEEN_LABEL])

    def predict_pixels(pixels: np.ndarray) -> ModelOutput:
        outputs = predict_fast(pixels)
        needs_recheck = is_near_boundary(outputs.probabilities, outputs.seen_score)
        for index in np.flatnonzero(needs_recheck):
            needs_recheck[index] = pool_outputs.find_prediction("", pixels[index]) is None
        if needs_recheck.any():
            for output, float32_output in zip(outputs, predict_float32(pixels[needs_recheck]), strict=True):
                output[needs_recheck] = float32_output
        return outputs

    return predict_pixels


def is_near_boundary(probabilities: np.ndarray, seen_score: np.ndarray) -> np.ndarray:
    """Return an [N] mask of the outcomes that int8 or bfloat16 may have changed.

    Args:
        probabilities: [N, classes].
        seen_score: [N].
    """
    padded = np.pad(probabilities, ((0, 0), (1, 0)))  # a single class has no second largest probability
    second_largest, largest = np.sort(padded)[:, -2:].T
    is_class_uncertain = (seen_score >= 0) & (largest - second_largest < PROBABILITY_MARGIN)
    return (np.abs(seen_score) < SEEN_SCORE_MARGIN) | is_class_uncertain


def _prefers_onnx(run: Run, device: str, is_small_batch: bool) -> bool:
    if not onnx_backend.supports_onnx(run.settings) or has_legacy_model(run.config):
        return False
    if run.settings.precision == "float64" or "int8" in run.dropped:  # the second: ONNX Runtime failed in training
        return False
    if is_small_batch:  # probing for a GPU would import torch
        return device in ("auto", "cpu")
    from ds3l_fast.core.device import resolve_backbone_device, resolve_device

    return run.settings.precision == "mixed" and resolve_backbone_device(device, resolve_device(device)).type == "cpu"


def _load_onnx_predictor(run: Run, is_small_batch: bool) -> Predictor:
    arrays: dict[str, Any]
    arrays, metadata = load_tensors(run.get_result_path("model.safetensors"), "numpy")
    weights, image_size = select_by_prefix("frozen.", arrays), run.settings.image_size
    backbone_digest = onnx_backend.compute_backbone_digest(run.settings, weights)
    classify_features = _load_classifier(select_by_prefix("solution.", arrays), is_small_batch)

    def build_pipeline(load_model: Callable[[], bytes], precision: str) -> PixelFunction:
        load_backbone = cache(lambda: onnx_backend.OnnxBackbone(load_model()))  # only on a cache miss
        backbone = CachedBackbone(
            lambda pixels: load_backbone()(pixels), run.settings, backbone_digest, precision, onnx_backend.FEATURE_SHAPE
        )
        return lambda pixels: classify_features(backbone(pixels))

    predict_pixels = build_pipeline(lambda: onnx_backend.build_onnx_model(weights, image_size, use_int8=False), FLOAT32)
    if run.settings.precision == "mixed" and (int8_model := _find_int8_model(weights, image_size, backbone_digest)):
        predict_pixels = add_float32_recheck(run, build_pipeline(lambda: int8_model, INT8), predict_pixels)
    shape = tuple(metadata["shape"])
    return Predictor(
        metadata["classes"],
        shape,
        metadata["white_levels"],
        ONNX_BATCH_SIZE,
        predict_pixels,
        get_decode_options(run.settings),
    )


def _find_int8_model(weights: dict[str, np.ndarray], image_size: int, backbone_digest: str) -> bytes | None:
    """Return None if int8 is inaccurate for `weights` on this machine."""
    try:
        return onnx_backend.load_int8_model(weights, image_size, onnx_backend.get_onnx_cache(backbone_digest))
    except ArithmeticError:
        return None


def _load_classifier(solution: dict[str, np.ndarray], is_small_batch: bool) -> Callable[[np.ndarray], ModelOutput]:
    """ONNX Runtime starts faster than torch, but classifies one image at a time."""
    if is_small_batch and (onnx_model := load_classifier_model(onnx_backend.FEATURE_SHAPE)):
        return OnnxClassifier(onnx_model, solution)
    from ds3l_fast.inference.torch_backend import build_feature_classifier  # imports torch

    return build_feature_classifier(solution)
