"""Detects train-test leakage: near-duplicates of held-out images, even if resized, re-encoded, mirrored or cropped."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ds3l_fast.core.logging import logger
from ds3l_fast.data.crop_search import find_transformed_copies
from ds3l_fast.data.sketches import LUMA_WEIGHTS
from ds3l_fast.data.split import ImageDataset

# A near-duplicate's sketch is closer than both of these fractions: of the held-out image's contrast, and of the median
# nearest-neighbor distance. The second bound is for datasets in which all images look alike.
MAX_CONTRAST_FRACTION = 0.06
MAX_SPACING_FRACTION = 0.25
MIN_LUMA_CORRELATION = 0.8  # distinct tiles of one flat color are within both bounds, but are uncorrelated
MAX_PAIRS_PER_BLOCK = 2**23
MAX_CROP_SEARCH_PAIRS = 5 * 10**8  # about five minutes on one core


def _normalize_luma(sketches: Tensor) -> Tensor:
    """Return the luma of flattened `sketches`, with zero mean and unit length."""
    luma = sketches.new_tensor(LUMA_WEIGHTS) @ sketches.unflatten(1, (3, -1))
    return F.normalize(luma - luma.mean(1, keepdim=True), eps=1e-2)


class NearDuplicateFinder:
    """Searches for the images of `held_out`. Both sketch tensors have a row for each row of the datasets' storage."""

    def __init__(self, held_out: ImageDataset, sketches: Tensor, luma_sketches: Tensor) -> None:
        self._luma_sketches, self._held_out_rows = luma_sketches, held_out.rows
        assert held_out.digests is not None
        self._ids, self._sketches = held_out.ids, sketches.flatten(1)
        self._references = references = self._sketches[held_out.rows].float()
        self._id_by_digest = dict(zip(map(np.ndarray.tobytes, held_out.digests), held_out.ids, strict=True))
        distances = torch.cdist(references[:: max(len(references) // 256, 1)], references)
        spacing = distances.masked_fill(distances < 4, torch.inf).amin(1).median()
        contrast = (references - references.mean(1, keepdim=True)).norm(dim=1)
        self._max_distances = (MAX_CONTRAST_FRACTION * contrast).clamp(max=MAX_SPACING_FRACTION * spacing)
        self._reference_luma = _normalize_luma(references)

    def find_duplicates(self, images: ImageDataset) -> dict[int, str]:
        """Map the index of each near-duplicate in `images` to the id of its held-out image."""
        assert images.digests is not None
        duplicates = self._find_transformed_copies(images)
        for block in torch.arange(len(images)).split(min(MAX_PAIRS_PER_BLOCK // len(self._references) + 1, 4096)):
            sketches = self._sketches[images.rows[block]].float()
            excess = torch.cdist(sketches, self._references) - self._max_distances
            is_candidate = excess.amin(1) < 0
            is_uncorrelated = _normalize_luma(sketches[is_candidate]) @ self._reference_luma.T < MIN_LUMA_CORRELATION
            min_excess, nearest = excess[is_candidate].masked_fill(is_uncorrelated, torch.inf).min(1)
            indices, reference_ids = block[is_candidate][min_excess < 0], self._ids[nearest[min_excess < 0].numpy()]
            duplicates |= dict(zip(indices.tolist(), reference_ids, strict=True))
        digests = enumerate(digest.tobytes() for digest in images.digests)
        return duplicates | {index: self._id_by_digest[key] for index, key in digests if key in self._id_by_digest}

    def _find_transformed_copies(self, images: ImageDataset) -> dict[int, str]:
        if len(images) * len(self._ids) > MAX_CROP_SEARCH_PAIRS:
            logger.warning(
                f"Mirrored and cropped copies were not searched for: {len(images):,} images times {len(self._ids):,} "
                f"held-out images exceed {MAX_CROP_SEARCH_PAIRS:,} pairs. Hold out fewer images."
            )
            return {}
        copies = find_transformed_copies(self._luma_sketches[images.rows], self._luma_sketches[self._held_out_rows])
        return {index: self._ids[reference] for index, reference in copies.items()}
