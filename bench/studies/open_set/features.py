"""Extracts the studies' features with the extractor and the cache that `train` uses."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from ds3l_fast.core.device import resolve_device
from ds3l_fast.core.fallbacks import FallbackLog
from ds3l_fast.core.settings import Settings
from ds3l_fast.data.image_reader import ImageReader
from ds3l_fast.data.split import ImageDataset
from ds3l_fast.models.feature_extractor import FeatureExtractor

IMAGE_SIZE = 168
CLASS_TOKEN_INDEX = -3  # the layer that is the backbone's usual output, which the baselines use


def build_extractor(backbone: str, precision: str) -> FeatureExtractor:
    settings = Settings(source="directory", model=backbone, image_size=IMAGE_SIZE, solver="exact", precision=precision)
    return FeatureExtractor(settings, resolve_device(settings.device), FallbackLog(strict=False))


def read_pixels(paths: Sequence[Path], extractor: FeatureExtractor | None = None) -> ImageDataset:
    """Decode the images at `paths`. With an `extractor`, also cache their features as they are read."""
    reader, rows = ImageReader(paths, IMAGE_SIZE, extractor.cache_features if extractor else None), range(len(paths))
    reader.read_files(rows)
    return reader.make_dataset(rows, np.array(rows, str), None)


def extract_features(paths: Sequence[Path], extractor: FeatureExtractor) -> Tensor:
    """Return the float16 features [images, layers, width] of the images at `paths`."""
    return extractor.extract_features(read_pixels(paths, extractor)).read_batch()
