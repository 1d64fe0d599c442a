"""Pools of frozen features whose best weights differ, sampled from an image collection."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ds3l_fast.bench.studies.open_set.features import CLASS_TOKEN_INDEX, read_pixels
from ds3l_fast.bench.studies.open_set.tasks import SEEN_CLASS_FRACTION, ImageCollection
from ds3l_fast.data.sampling import sample_indices
from ds3l_fast.data.split import ImageDataset, Split

RATIOS = {"0": 0.0, "0.3": 0.3, "0.6": 0.6, "0.9": 0.9, "1": 1.0}
POOL_KINDS = (*RATIOS, "similar", "corrupted")
MAX_POOL_SIZE, EXTRA_LABELS_PER_CLASS, CORRUPTED_COUNT = 500, 30, 400


class FeatureSource(NamedTuple):
    classes: np.ndarray  # [images]
    features: Tensor  # [images + CORRUPTED_COUNT, width]: the images, then the corrupted copies
    originals: np.ndarray  # [CORRUPTED_COUNT]: the index of each copy's source image


class LookaheadTask(NamedTuple):
    split: Split
    extra_labeled: ImageDataset  # like `test`, disjoint from `split`
    test: ImageDataset


def make_feature_source(collection: ImageCollection) -> FeatureSource:
    originals = sample_indices(len(collection.paths), CORRUPTED_COUNT).numpy()
    pixels = _corrupt_images(read_pixels([collection.paths[row] for row in originals]).read_batch())
    corrupted_features = collection.extractor.extract_features(
        ImageDataset(pixels, torch.arange(CORRUPTED_COUNT), originals.astype(str))
    ).read_batch()
    return FeatureSource(
        collection.classes,
        torch.cat([collection.features, corrupted_features])[:, CLASS_TOKEN_INDEX].float(),
        originals,
    )


def _corrupt_images(pixels: Tensor) -> Tensor:
    """Corrupt `pixels` [N, C, H, W] in rotation by blur, noise, darkening, and truncation below the top third."""
    generator = torch.Generator().manual_seed(0)
    corruptions: list[Callable[[Tensor], Tensor]] = [
        lambda x: F.interpolate(F.avg_pool2d(x, 12), x.shape[2:], mode="bilinear"),
        lambda x: x + 80 * torch.randn(x.shape, generator=generator),
        lambda x: x / 16,
        lambda x: x.index_fill(2, torch.arange(x.shape[2] // 3, x.shape[2]), 128),
    ]
    images = [corruptions[index % len(corruptions)](image[None].float()) for index, image in enumerate(pixels)]
    return torch.cat(images).clamp(0, 255).byte()


def _select_seen_classes(source: FeatureSource, kind: str, rng: np.random.Generator) -> np.ndarray:
    num_classes = source.classes.max() + 1
    order, seen_count = rng.permutation(num_classes), round(SEEN_CLASS_FRACTION * num_classes)
    if kind != "similar":
        return order[:seen_count]
    means = torch.stack(
        [source.features[:-CORRUPTED_COUNT][torch.from_numpy(source.classes == index)].mean(0) for index in order]
    )
    distances, unseen = torch.cdist(means, means).fill_diagonal_(torch.inf), []
    for _ in range(num_classes - seen_count):  # split the closest remaining pair into a seen and an unseen class
        pair = sorted(divmod(int(distances.argmin()), num_classes))
        distances[pair], distances[:, pair] = torch.inf, torch.inf
        unseen.append(pair[0])
    return np.delete(order, unseen)


def sample_task(source: FeatureSource, kind: str, seed: int) -> LookaheadTask:
    """Sample a task with 6 labels per class for an even `seed`, and 20 for an odd one.

    `kind` is the pool's unseen ratio, or "similar" or "corrupted", which describe 60% of the pool.
    """
    rng, labels_per_class = np.random.default_rng(seed), (6, 20)[seed % 2]
    seen = _select_seen_classes(source, kind, rng)
    truth = np.full(source.classes.max() + 1, -1)
    truth[seen] = np.arange(len(seen))
    truth = truth[source.classes]
    available = rng.permutation(np.setdiff1d(np.arange(len(truth)), source.originals))
    indices_by_class = [available[truth[available] == index] for index in range(len(seen))]
    subsets = (
        np.split(rows, np.cumsum([labels_per_class, EXTRA_LABELS_PER_CLASS, len(rows) // 3]))
        for rows in indices_by_class
    )
    labeled, extra_labeled, test, useful = map(np.concatenate, zip(*subsets, strict=True))
    is_seen_original = truth[source.originals] >= 0
    if kind == "corrupted":
        harmful = len(truth) + np.flatnonzero(is_seen_original)
    else:
        useful, harmful = np.concatenate([useful, source.originals[is_seen_original]]), np.flatnonzero(truth < 0)
    ratio = RATIOS.get(kind, 0.6)
    pool_size = int(min(MAX_POOL_SIZE, len(harmful) / max(ratio, 1e-9), len(useful) / max(1 - ratio, 1e-9)))
    useful, harmful = (
        rng.permutation(useful)[: pool_size - int(ratio * pool_size)],
        rng.permutation(harmful)[: int(ratio * pool_size)],
    )
    pool = torch.from_numpy(rng.permutation(np.concatenate([useful, harmful])))
    rows = torch.arange(len(source.features))
    targets = F.pad(torch.from_numpy(truth), (0, CORRUPTED_COUNT), value=-1)
    images = ImageDataset(source.features, rows, rows.numpy().astype(str), targets)
    split = Split(
        classes=[str(index) for index in seen],
        labeled=images[torch.from_numpy(labeled)],
        pool=ImageDataset(source.features, pool, pool.numpy().astype(str)),
        seen=images.targets[pool] >= 0,
    )
    return LookaheadTask(split, images[torch.from_numpy(extra_labeled)], images[torch.from_numpy(test)])
