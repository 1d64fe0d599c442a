"""Feature extraction with a frozen backbone, cached by image content."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

import numpy as np
import torch

from ds3l_fast.core.cache import Cache
from ds3l_fast.core.device import resolve_backbone_device, resolve_precision
from ds3l_fast.core.distributed import SINGLE_PROCESS, DistributedContext
from ds3l_fast.core.fallbacks import FallbackLog
from ds3l_fast.core.progress import track_progress
from ds3l_fast.core.settings import Settings
from ds3l_fast.data.memmap_buffer import MemmapBuffer
from ds3l_fast.data.split import ImageDataset
from ds3l_fast.models import onnx_backend
from ds3l_fast.models.backbone_weights import BackboneWeights, load_backbone_weights
from ds3l_fast.models.classifier import get_inference_batch_size
from ds3l_fast.models.feature_cache import INT8, get_feature_cache, get_storage_dtype
from ds3l_fast.models.frozen_backbone import FrozenBackbone
from ds3l_fast.standalone.errors import Ds3lError, summarize_error
from ds3l_fast.standalone.files import compute_digest

CACHE_LOOKUP_SIZE = 1024  # images per cache transaction


class FeatureExtractor:
    """Computes and caches features. The backbone is loaded only when an image is missing from the cache.

    Args:
        settings: Select the backbone, its weights and its precision.
        device: The training device.
        fallbacks: Records a fallback from int8, bfloat16 or the GPU.
        distributed: The processes among which the images are divided.

    Attributes:
        uses_int8: Whether the backbone runs in int8 on ONNX Runtime.
    """

    def __init__(
        self,
        settings: Settings,
        device: torch.device,
        fallbacks: FallbackLog,
        distributed: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        self._settings, self._device, self._fallbacks = settings, device, fallbacks
        self.distributed = distributed
        self._storage_dtype = get_storage_dtype(settings)
        backbone_device = resolve_backbone_device(settings.device, device)
        self._torch_dtype = resolve_precision(settings.precision, backbone_device)
        self.uses_int8 = (
            onnx_backend.supports_onnx(settings) and settings.precision == "mixed" and backbone_device.type == "cpu"
        )

    @cached_property
    def backbone(self) -> FrozenBackbone:
        torch.default_generator.manual_seed(self._settings.seed)  # for init="random"
        backbone = FrozenBackbone(self._settings)
        backbone.move_with_parity_check(self._settings.device, self._device, self._fallbacks)
        return backbone

    @cached_property
    def weights(self) -> BackboneWeights:
        return load_backbone_weights(self._settings, lambda: self.backbone)

    @property
    def precision(self) -> str:
        """The `precision` setting, or "float32" if bfloat16 has failed the backbone's parity check."""
        return "float32" if "precision" in self._fallbacks.dropped else self._settings.precision

    def extract_features(self, images: ImageDataset) -> ImageDataset:
        """Return `images` with memory-mapped features in place of pixels. Every rank must call this method."""
        buffer = MemmapBuffer(self._storage_dtype, self.weights.output_shape)
        batch_size, distributed = self._get_batch_size(images.shape), self.distributed
        with track_progress("Extracting features", len(images), "images") as update_progress:
            for rows in torch.arange(len(images)).split(CACHE_LOOKUP_SIZE):
                chunk = images[rows]
                keys = _compute_image_keys(chunk)
                features = distributed.all_gather_dict(self._read_cached_features(keys))
                missing = _find_missing_indices(keys, features)[distributed.rank :: distributed.world_size]
                local_features: dict[bytes, bytes] = {}
                for start in range(0, len(missing), batch_size):
                    indices = missing[start : start + batch_size]
                    pixels = chunk.read_batch(torch.tensor(indices)).cpu().numpy()
                    local_features |= self._extract_batch([keys[index] for index in indices], pixels)
                    update_progress(int(rows[indices[-1]]))
                features |= distributed.all_gather_dict(local_features)
                for row, key in zip(rows.tolist(), keys, strict=True):
                    buffer[row] = np.frombuffer(features[key], self._storage_dtype)
        return ImageDataset(buffer.to_tensor(), torch.arange(len(images)), images.ids, images.labels, images.digests)

    def cache_features(self, keys: list[bytes], pixels: list[np.ndarray]) -> None:
        """Cache the features of `pixels` under the digests `keys`. Called on reading, so no file is decoded twice."""
        if not keys:
            return
        missing = _find_missing_indices(keys, self._read_cached_features(keys))
        if not self._feature_cache.available:
            return
        batch_size = self._get_batch_size(pixels[0].shape)
        for start in range(0, len(missing), batch_size):
            indices = missing[start : start + batch_size]
            self._extract_batch([keys[index] for index in indices], np.stack([pixels[index] for index in indices]))

    def cache_onnx_models(self) -> None:
        """Ensure that the int8 model is cached for `predict`, even if this run has extracted no features."""
        if self.uses_int8 and not self._onnx_cache.touch([onnx_backend.INT8_KEY]) and self._onnx_cache.available:
            _ = self._run_backbone

    @cached_property
    def _feature_cache(self) -> Cache:
        return get_feature_cache(self.weights.digest, INT8 if self.uses_int8 else str(self._torch_dtype))

    @cached_property
    def _onnx_cache(self) -> Cache:
        return onnx_backend.get_onnx_cache(self.weights.digest, quiet=False)

    @cached_property
    def _run_backbone(self) -> Callable[[np.ndarray], np.ndarray]:
        if self.uses_int8:
            try:
                return onnx_backend.OnnxBackbone(self._load_int8_model())
            except (Ds3lError, MemoryError):
                raise
            except Exception as error:  # the errors of ONNX Runtime have no common base class
                self._fallbacks.record_fallback("int8", "int8 for the backbone", summarize_error(error))
                self.uses_int8 = False
                with suppress(AttributeError):
                    del self._feature_cache  # its namespace depends on `uses_int8`
        return self._run_torch_backbone

    @torch.no_grad()
    def _run_torch_backbone(self, pixels: np.ndarray) -> np.ndarray:
        return self.backbone(torch.from_numpy(pixels)).numpy()

    def _load_int8_model(self) -> bytes:
        arrays = {name: tensor.numpy() for name, tensor in self.weights.tensors.items()}
        return onnx_backend.load_int8_model(arrays, self._settings.image_size, self._onnx_cache)

    def _get_batch_size(self, shape: tuple[int, ...]) -> int:
        return get_inference_batch_size(shape, self._settings, self._device) * (4 if self.uses_int8 else 1)

    def _read_cached_features(self, keys: list[bytes]) -> dict[bytes, bytes]:
        return {key: value for key, value in zip(keys, self._feature_cache.get(keys), strict=True) if value}

    def _extract_batch(self, keys: list[bytes], pixels: np.ndarray) -> dict[bytes, bytes]:
        features = self._run_backbone(pixels).astype(self._storage_dtype)
        values = {key: row.tobytes() for key, row in zip(keys, features, strict=True)}
        self._feature_cache.put(values)
        return values


def _find_missing_indices(keys: list[bytes], features: dict[bytes, bytes]) -> list[int]:
    """Return one index into `keys` for each distinct key that is not in `features`."""
    return sorted({key: index for index, key in enumerate(keys) if key not in features}.values())


def _compute_image_keys(images: ImageDataset) -> list[bytes]:
    if images.digests is not None:
        return [digest.tobytes() for digest in images.digests]
    batches = (batch.cpu().contiguous() for batch in images.iter_batches(64))
    prefix = f"{images.shape} {images.storage.dtype}".encode()
    return [prefix + compute_digest(image.view(torch.uint8).numpy().data) for batch in batches for image in batch]
