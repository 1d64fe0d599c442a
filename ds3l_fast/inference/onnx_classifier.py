"""The closed-form classifier on ONNX Runtime, which lets `predict` run without importing torch.

One cached ONNX model serves all runs with the same feature shape, because a run's tensors are among its inputs.
"""

from collections.abc import Sequence
from importlib.metadata import version

import numpy as np

from ds3l_fast.core.cache import Cache, compute_code_digest
from ds3l_fast.core.logging import logger
from ds3l_fast.standalone.errors import Ds3lError, summarize_error
from ds3l_fast.standalone.parallel import map_in_threads
from ds3l_fast.standalone.predictions import ModelOutput

CLASSIFIER_KEY = b"classifier"
# The code that `convert_classifier` traces.
CLASSIFIER_MODULES = (
    "ds3l_fast.inference.model_export",
    "ds3l_fast.models.onnx_export",
    "ds3l_fast.solvers.closed_form.model",
    "ds3l_fast.ood.knn_graph",
    "ds3l_fast.ood.knn_search",
)


def load_classifier_model(feature_shape: Sequence[int]) -> bytes | None:
    """Return the ONNX classifier for features of `feature_shape` [layers, width]. The first call converts it.

    Return None if it cannot be converted, or cannot be cached.
    """
    code_digest = compute_code_digest(*CLASSIFIER_MODULES)
    cache = Cache(f"onnx classifier {list(feature_shape)} {code_digest} {version('onnxruntime')}", quiet=True)
    if (onnx_model := cache.get([CLASSIFIER_KEY])[0]) or not cache.available:
        return onnx_model
    logger.info("Converting the classifier to ONNX. The result is cached for all runs.")
    from ds3l_fast.inference import model_export  # imports torch

    try:
        onnx_model = model_export.convert_classifier(feature_shape)
    except (Ds3lError, MemoryError):
        raise
    except Exception as error:  # the exporter's errors have no common base class
        logger.info(f"Cannot convert the classifier to ONNX, so it runs on torch: {summarize_error(error)}")
        return None
    cache.put({CLASSIFIER_KEY: onnx_model})
    return onnx_model


class OnnxClassifier:
    """Maps features [N, layers, width] to outputs, given the serialized `onnx_model` and a run's `tensors`."""

    def __init__(self, onnx_model: bytes, tensors: dict[str, np.ndarray]) -> None:
        from ds3l_fast.standalone.onnx_runtime import open_session  # slow to import

        self._session, self._tensors = open_session(onnx_model, threads=1), tensors

    def __call__(self, features: np.ndarray) -> ModelOutput:
        row_outputs = map_in_threads(self._run_row, features)
        return ModelOutput(*map(np.concatenate, zip(*row_outputs, strict=True)))

    def _run_row(self, row: np.ndarray) -> Sequence[np.ndarray]:
        return self._session.run(None, self._tensors | {"features": row[None]})
