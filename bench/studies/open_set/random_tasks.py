"""A broad distribution of open-set tasks, on which `train_decision_network.py` trains."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds3l_fast.bench.studies.open_set.active_learning import STRATEGIES
from ds3l_fast.bench.studies.open_set.tasks import ImageCollection
from ds3l_fast.core.labels import UNLABELED, UNSEEN
from ds3l_fast.solvers.closed_form.fitting import ClosedFormOptions, ClosedFormResult, fit, refit

MAX_POOL_SIZE = 2500
FEW_SEEN_PROBABILITY = 0.06  # that the pool has few or no images of the seen classes
MANY_LABELS_PROBABILITY = 0.15  # that some classes have up to 100 times the labels of the others


class LabelingState(NamedTuple):
    """A fit to the labels that a user has given so far."""

    result: ClosedFormResult
    labels: Tensor  # [rows]
    truth: Tensor  # [rows + new images]: a class, or UNSEEN
    new_features: Tensor  # [new images, layers, width], which are not in the fit


def draw_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def make_gaussian_collection(rng: np.random.Generator) -> tuple[Tensor, np.ndarray]:
    """Return the features and classes of Gaussian clusters, which stand for features other than the backbone's."""
    num_classes, width = (
        round(draw_log_uniform(rng, 3, 30 if rng.random() < 0.8 else 400)),
        round(draw_log_uniform(rng, 8, 300)),
    )
    classes = np.repeat(np.arange(num_classes), min(max(3000 // num_classes, 12), 250))
    scales = rng.lognormal(0, rng.uniform(0, 0.7), width) * draw_log_uniform(rng, 0.08, 0.8) * width**0.25
    features = rng.normal(size=(num_classes, width))[classes] + scales * rng.normal(size=(len(classes), width))
    return torch.from_numpy(features).float()[:, None], classes


def draw_class_fractions(rng: np.random.Generator, is_seen: np.ndarray) -> np.ndarray:
    """Return [classes]: the relative size of each class in the pool."""
    fractions, shape = np.ones(len(is_seen)), rng.choice(["equal", "lognormal", "dominant"], p=[0.5, 0.15, 0.35])
    if shape == "lognormal":
        fractions = rng.lognormal(0, 0.8, len(is_seen))
    elif shape == "dominant":
        fractions = np.array([draw_log_uniform(rng, 1 / 30, 1 / 3) for _ in is_seen])
        fractions[0 if rng.random() < 0.9 else -1] = 1
    fractions[~is_seen] *= rng.choice([0, draw_log_uniform(rng, 1 / 20, 1 / 3), 1], p=[0.25, 0.12, 0.63])
    if rng.random() < FEW_SEEN_PROBABILITY and fractions[~is_seen].any():
        fractions[is_seen] *= rng.choice([0, 0.1])
    return fractions / fractions.max()


def draw_rows(rng: np.random.Generator, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Return a task's indices into `classes`, their true classes, and the number of labeled rows, which come first."""
    kept = rng.permutation(classes.max() + 1)
    if len(kept) > 10 or rng.random() < 0.3:
        kept = kept[: round(draw_log_uniform(rng, 3, len(kept)))]
    is_seen = np.arange(len(kept)) < max(round(rng.uniform(0.4, 0.8) * len(kept)), 1)
    fractions, label_count = (
        draw_class_fractions(rng, is_seen),
        draw_log_uniform(rng, 1.5 if rng.random() < 0.3 else 4, 30),
    )
    label_counts = label_count * (rng.lognormal(0, 0.8, len(kept)) if rng.random() < 0.2 else 1) * is_seen
    if rng.random() < MANY_LABELS_PROBABILITY:
        has_many = is_seen & (rng.random(len(kept)) < rng.uniform(0.2, 0.9))
        label_counts = np.where(has_many, draw_log_uniform(rng, 30, 200), np.minimum(label_counts, rng.integers(1, 7)))
    labeled, pool = [], []
    for label, fraction, count in zip(kept, fractions, np.ceil(label_counts).astype(int), strict=True):
        images = rng.permutation(np.flatnonzero(classes == label))
        labeled_images, images = np.split(images, [min(count, len(images) * 3 // 4)])
        labeled.append(labeled_images)
        pool.append(images[: int(np.ceil(fraction * len(images)))])
    pool_size = round(draw_log_uniform(rng, 4, 600)) if rng.random() < 0.4 else MAX_POOL_SIZE
    rows = np.concatenate([*labeled, rng.permutation(np.concatenate(pool))[:pool_size]])
    true_classes = classes[rows]
    if is_seen.sum() > 2 and rng.random() < 0.1:  # a class with two modes
        true_classes[true_classes == kept[1]] = kept[2]
    return rows, true_classes, sum(map(len, labeled))


def add_frame_noise(rng: np.random.Generator, features: Tensor, classes: np.ndarray, label_count: int) -> Tensor:
    """Return `features` with noise within each class. A pool image has less, like the mean of a burst."""
    by_class = np.lexsort((rng.random(len(classes)), classes))
    first, second = (np.lexsort((rng.random(len(classes)), classes))[by_class.argsort()] for _ in range(2))
    scales = rng.uniform(0.1, 0.35) * torch.where(torch.arange(len(classes)) < label_count, 1, 3**-0.5)
    return features.float() + scales[:, None, None] * (features[first].float() - features[second].float())


def generate_states(collection: ImageCollection | None, other: ImageCollection, seed: int) -> Iterator[LabelingState]:
    """Yield the fit of one random task, and then sometimes the fits after rounds of further labels.

    Args:
        collection: The images, or None for Gaussian clusters.
        other: Another collection, of which a few images sometimes stray into the pool.
        seed: Random seed of the task.
    """
    rng = np.random.default_rng(seed)
    all_features, classes = (collection.features, collection.classes) if collection else make_gaussian_collection(rng)
    rows, true_classes, label_count = draw_rows(rng, classes)
    features, options = all_features[rows], ClosedFormOptions(use_pool=rng.random() > 0.04)
    if collection and rng.random() < 0.2:
        foreign_rows = rng.permutation(len(other.classes))[: int(np.ceil(rng.uniform(0, 0.04) * len(rows)))]
        features = torch.cat([features, other.features[foreign_rows.tolist()]])
        true_classes = np.concatenate([true_classes, np.full(len(foreign_rows), classes.max() + 1)])
    row_count, seen_classes = len(features), true_classes[:label_count]
    if np.isin(true_classes[label_count:], seen_classes).mean() < 0.15:  # `predict` must still accept these classes
        new_rows = rng.permutation(np.setdiff1d(np.flatnonzero(np.isin(classes, seen_classes)), rows))[: row_count // 6]
        features = torch.cat([features, all_features[new_rows]])
        true_classes = np.concatenate([true_classes, classes[new_rows]])
    if rng.random() < 0.12:  # other backbones have one layer
        features = features[:, -rng.integers(1, 4) :][:, :1]
    if rng.random() < 0.15:
        features = add_frame_noise(rng, features, true_classes, label_count)
    features, new_features = features[:row_count], features[row_count:]
    is_labeled, given_classes = np.arange(row_count) < label_count, true_classes[:row_count].copy()
    if rng.random() < 0.08:
        is_flipped = is_labeled & (rng.random(len(features)) < 0.1)
        given_classes[is_flipped] = rng.choice(true_classes[:label_count], is_flipped.sum())
    nameable = np.unique(true_classes[:label_count] if rng.random() < 0.25 else true_classes)  # others become UNSEEN
    strategy = STRATEGIES[rng.choice(["suggested", "corrections", "random"], p=[0.4, 0.5, 0.1])]
    result = None
    for _ in range(1 + rng.choice(4, p=[0.45, 0.15, 0.2, 0.2])):
        names = np.intersect1d(given_classes[is_labeled], nameable)
        truth, given = (
            torch.from_numpy(np.where(np.isin(values, names), np.searchsorted(names, values), UNSEEN))
            for values in (true_classes, given_classes)
        )
        labels = given.where(torch.from_numpy(is_labeled), UNLABELED)
        if result is None or rng.random() < 0.25 or not options.use_pool:
            result = fit(features, labels, len(names), options)
        else:
            result = refit(result.embedding_index, labels, len(names), options)
        yield LabelingState(result, labels, truth, new_features)
        is_wrong = (
            result.probabilities.argmax(1).where(~result.unseen, UNSEEN) != truth[:row_count]
        ).numpy() & ~is_labeled
        count = round(draw_log_uniform(rng, 8, 90))
        if 3 * count > (~is_labeled).sum():
            return
        is_labeled[strategy(result, is_labeled, is_wrong, count, rng)] = True
