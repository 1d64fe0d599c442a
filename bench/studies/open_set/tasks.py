"""Open-set tasks sampled from image collections, and the metrics of a prediction."""

import argparse
import csv
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from ds3l_fast.bench.studies.open_set.bursts import render_frames, select_frames
from ds3l_fast.bench.studies.open_set.features import build_extractor, extract_features
from ds3l_fast.core.labels import UNLABELED, UNSEEN
from ds3l_fast.core.settings import DEFAULT_BACKBONE
from ds3l_fast.models.feature_extractor import FeatureExtractor
from ds3l_fast.solvers.closed_form.fitting import ClosedFormOptions, ClosedFormResult, fit

DEFAULT_COLLECTIONS = ["trashnet", "eurosat", "colorectal", "tomato"]
SEEN_CLASS_FRACTION = 0.6
OPEN_SET_COLLECTIONS = [*DEFAULT_COLLECTIONS, "clothing"]
POOL_KINDS = ("balanced", "clean", "skewed", "skewed-clean", "rare-unseen", "small", "bursts", "bursts-clean")
BURST_COLLECTIONS = ("trashnet", "tomato")
SMALL_POOL_SIZE = 60


class ImageCollection(NamedTuple):
    name: str
    paths: list[Path]
    classes: np.ndarray  # [images]
    features: Tensor  # [images, layers, width]
    extractor: FeatureExtractor
    subjects: np.ndarray | None = None  # [images], for bursts: the source image of each frame
    is_label_candidate: np.ndarray | None = None  # [images], for bursts: single frames, which are never in a pool


class OpenSetTask(NamedTuple):
    collection: ImageCollection
    seed: int
    labeled: np.ndarray  # indices into the collection, like `pool` and `test`
    pool: np.ndarray
    test: np.ndarray
    truth: np.ndarray  # for the whole collection: a seen class, or UNSEEN

    @property
    def num_classes(self) -> int:
        return int(self.truth.max()) + 1

    @property
    def indices(self) -> np.ndarray:
        return np.concatenate([self.labeled, self.pool])

    @property
    def labels(self) -> np.ndarray:
        """The labels of `indices`, with UNLABELED for the pool. A method may see no other ground truth."""
        return np.concatenate([self.truth[self.labeled], np.full(len(self.pool), UNLABELED)])

    def fit(self, options: ClosedFormOptions | None = None, labels: np.ndarray | None = None) -> ClosedFormResult:
        label_tensor = torch.from_numpy(self.labels if labels is None else labels)
        return fit(self.collection.features[self.indices], label_tensor, self.num_classes, options)


class TaskPrediction(NamedTuple):
    test_prediction: np.ndarray
    pool_prediction: np.ndarray
    pool_score: np.ndarray  # negative for a rejected image


class TaskMetrics(NamedTuple):
    """A task's metrics, in percent."""

    accuracy: float  # on the test images, with no rejection
    auc: float  # of the score on the pool; NaN if that is all seen or all unseen
    open_set_accuracy: float


def load_collection(data_directory: Path, name: str, extractor: FeatureExtractor) -> ImageCollection:
    """Read the collection `name` from `data_directory`, and extract its features. See docs/benchmarks/setup.md."""
    if name == "clothing":
        directory = data_directory / name
        with (directory / "truth.csv").open(encoding="utf-8") as file:
            items = [(directory / row["path"], row["label"]) for row in csv.DictReader(file)]
        items += [
            (path, path.parent.name) for subset in ("labeled", "test") for path in (directory / subset).glob("*/*")
        ]
    else:
        items = [(path, path.parent.name) for path in (data_directory / "collections" / name).glob("*/*")]
    if not items:
        raise SystemExit(f"There are no images in {data_directory / 'collections' / name}.")
    paths, names = zip(*sorted(items), strict=True)
    classes = np.unique(names, return_inverse=True)[1]
    return ImageCollection(name, list(paths), classes, extract_features(paths, extractor), extractor)


def make_burst_collection(collection: ImageCollection) -> ImageCollection:
    """Return a collection of synthetic frames, several for each subject, rendered from `collection`."""
    sources, is_label_candidate = select_frames(collection.classes)
    with tempfile.TemporaryDirectory() as directory:
        source_paths = [collection.paths[source] for source in sources]
        features = extract_features(render_frames(source_paths, Path(directory)), collection.extractor)
    classes = collection.classes[sources]
    return ImageCollection(
        collection.name, source_paths, classes, features, collection.extractor, sources, is_label_candidate
    )


def sample_task(
    collection: ImageCollection, seed: int, pool_kind: str | None = None, labels_per_class: int | None = None
) -> OpenSetTask:
    """Draw the seen classes, the labels and the pool of a task.

    Args:
        collection: The images. The burst kinds need one from `make_burst_collection`.
        seed: Random seed. The seen classes depend on it alone.
        pool_kind: One of POOL_KINDS; "unseen" for no seen class; or "mixed", the default: "balanced" after a
            quarter of each seen class is reserved as test images. The other kinds have no test images.
        labels_per_class: By default 5 for an even `seed` and 20 for an odd one.
    """
    rng, num_classes = np.random.default_rng(seed), collection.classes.max() + 1
    pool_kind, labels_per_class = pool_kind or "mixed", labels_per_class or (5, 20)[seed % 2]
    seen = rng.permutation(num_classes)[: round(SEEN_CLASS_FRACTION * num_classes)]
    truth = np.full(num_classes, UNSEEN)
    truth[np.sort(seen)] = np.arange(len(seen))
    fractions = _draw_pool_fractions(pool_kind, truth >= 0, seen[0], rng)
    labeled, test, unlabeled = [], [], []
    for label in range(num_classes):
        images = rng.permutation(np.flatnonzero(collection.classes == label))
        if label in seen:
            test_images, images = np.split(images, [len(images) // 4 if pool_kind == "mixed" else 0])
            test.append(test_images)
            is_candidate = collection.is_label_candidate
            labeled.append((images if is_candidate is None else images[is_candidate[images]])[:labels_per_class])
            images = images[~np.isin(images, labeled[-1])]
        if collection.is_label_candidate is not None:
            images = images[~collection.is_label_candidate[images]]
        count = (
            round(SMALL_POOL_SIZE / num_classes) if pool_kind == "small" else math.ceil(fractions[label] * len(images))
        )
        unlabeled.append(images[:count])
    shuffled = rng.permutation(np.concatenate(unlabeled))
    return OpenSetTask(
        collection, seed, np.concatenate(labeled), shuffled, np.concatenate(test), truth[collection.classes]
    )


def _draw_pool_fractions(kind: str, is_seen: np.ndarray, dominant_class: int, rng: np.random.Generator) -> np.ndarray:
    """Return [classes]: the fraction of each class's remaining images that a pool of this `kind` holds."""
    skewed = np.insert(rng.permutation(np.geomspace(1 / 3, 1 / 30, len(is_seen) - 1)), dominant_class, 1)
    fractions = skewed if kind.startswith("skewed") else np.ones(len(is_seen))
    if kind == "unseen":
        return fractions * ~is_seen
    return fractions * np.where(is_seen, 1, 0 if kind.endswith("clean") else 1 / 15 if kind == "rare-unseen" else 1)


def compute_open_set_accuracy(prediction: np.ndarray, score: np.ndarray, truth: np.ndarray) -> float:
    """Return the percentage of images that are classified correctly if seen, or rejected (`score` < 0) if unseen."""
    return 100 * float((np.where(score < 0, UNSEEN, prediction) == truth).mean())


def compute_metrics(task: OpenSetTask, answer: TaskPrediction) -> TaskMetrics:
    truth = task.truth[task.pool]
    seen = truth >= 0
    return TaskMetrics(
        100 * float((answer.test_prediction == task.truth[task.test]).mean()),
        100 * roc_auc_score(seen, answer.pool_score) if 0 < seen.mean() < 1 else np.nan,
        compute_open_set_accuracy(answer.pool_prediction, answer.pool_score, truth),
    )


def build_parser(
    description: str | None, seeds: int, collections: list[str] = DEFAULT_COLLECTIONS
) -> argparse.ArgumentParser:
    """Return a parser of the options that all studies share, with `seeds` and `collections` as defaults."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("--collections", nargs="+", default=collections)
    parser.add_argument("--seeds", type=int, default=seeds, help="how many tasks to sample from each collection")
    parser.add_argument("--first-seed", type=int, default=0, help="seeds from 100 up are for tuning")
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    parser.add_argument("--precision", default="mixed", choices=["mixed", "bfloat16", "float32"])
    return parser


def generate_tasks(
    arguments: argparse.Namespace, pool_kind: str | None = None, labels_per_class: int | None = None
) -> Iterator[OpenSetTask]:
    """Yield a task for each collection and seed in `arguments`. Burst kinds use only BURST_COLLECTIONS."""
    extractor = build_extractor(arguments.backbone, arguments.precision)
    has_bursts = pool_kind is not None and pool_kind.startswith("bursts")
    for name in arguments.collections:
        if has_bursts and name not in BURST_COLLECTIONS:
            continue
        collection = load_collection(arguments.data, name, extractor)
        if has_bursts:
            collection = make_burst_collection(collection)
        for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
            yield sample_task(collection, seed, pool_kind, labels_per_class)
