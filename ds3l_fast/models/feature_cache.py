"""A frozen backbone's features by pixel digest, shared by all commands. This module does not import torch."""

from collections.abc import Callable, Sequence

import numpy as np

from ds3l_fast.core.cache import Cache, compute_code_digest, trim_cache
from ds3l_fast.core.settings import Settings
from ds3l_fast.models import onnx_backend
from ds3l_fast.standalone.files import compute_digest

INT8, FLOAT32 = "int8", "torch.float32"  # values of `precision`, which is otherwise the name of a torch dtype
TRIM_INTERVAL = 8192  # `CachedBackbone` enforces the cache's size limit after this many new images
BackboneFunction = Callable[[np.ndarray], np.ndarray]  # from uint8 pixels [N, 3, H, W] to features


def get_feature_cache(backbone_digest: str, precision: str, quiet: bool = False) -> Cache:
    """Return the cache of the features that the backbone with `backbone_digest` computes in `precision`."""
    code_suffix = f" {compute_code_digest(*onnx_backend.GRAPH_MODULES)}" if precision == INT8 else ""
    return Cache(f"features {backbone_digest} {precision}{code_suffix}", quiet)


def get_storage_dtype(settings: Settings) -> type[np.floating]:
    return np.float16 if settings.solver_traits.uses_multilayer_features else np.float32


class CachedBackbone:
    """Calls `run_backbone` only on images whose features are not in the cache, and adds those to it.

    Features are always rounded to the storage dtype, so the result does not depend on the cache's content.

    Args:
        run_backbone: Computes features in `precision`.
        settings: The run's settings.
        backbone_digest: From `compute_backbone_digest`.
        precision: As for `get_feature_cache`.
        feature_shape: The shape of one image's features.
    """

    def __init__(
        self,
        run_backbone: BackboneFunction,
        settings: Settings,
        backbone_digest: str,
        precision: str,
        feature_shape: Sequence[int],
    ) -> None:
        self._run_backbone, self._feature_shape, self._dtype = run_backbone, feature_shape, get_storage_dtype(settings)
        self._cache, self._untrimmed_count = get_feature_cache(backbone_digest, precision, quiet=True), 0

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """Return the float32 features [N, *feature_shape] of `pixels`."""
        keys = [compute_digest(np.ascontiguousarray(image).data) for image in pixels]
        values = {key: value for key, value in zip(keys, self._cache.get(keys), strict=True) if value}
        if missing := {key: index for index, key in enumerate(keys) if key not in values}:
            features = self._run_backbone(pixels[list(missing.values())]).astype(self._dtype)
            new_values = {key: row.tobytes() for key, row in zip(missing, features, strict=True)}
            self._store_values(new_values)
            values |= new_values
        stored = np.frombuffer(b"".join(values[key] for key in keys), self._dtype)
        return stored.reshape(len(keys), *self._feature_shape).astype(np.float32)

    def _store_values(self, values: dict[bytes, bytes]) -> None:
        self._cache.put(values)
        self._untrimmed_count += len(values)
        if self._untrimmed_count >= TRIM_INTERVAL:
            self._untrimmed_count = 0
            trim_cache()
