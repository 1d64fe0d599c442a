"""Measure the closed-form solver on imbalanced labels, duplicates, blank images and degenerate pools.

Usage: python -m ds3l_fast.bench.studies.open_set.edge_cases DATA
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageEnhance
from torch import Tensor

from ds3l_fast.bench.studies.open_set.features import extract_features
from ds3l_fast.bench.studies.open_set.results import ResultTable
from ds3l_fast.bench.studies.open_set.tasks import OpenSetTask, build_parser, generate_tasks, sample_task
from ds3l_fast.core.labels import UNLABELED
from ds3l_fast.solvers.closed_form.fitting import ClosedFormResult, fit
from ds3l_fast.solvers.closed_form.model import predict

NamedFractions = Iterator[tuple[str, float]]  # each fraction is in [0, 1]


def fit_with_extra_rows(
    task: OpenSetTask, extra_features: Tensor, labels: np.ndarray | None = None
) -> ClosedFormResult:
    """Fit `task` with `extra_features` appended. They are unlabeled unless `labels` is given."""
    all_labels = np.concatenate([task.labels, np.full(len(extra_features), UNLABELED) if labels is None else labels])
    return fit(
        torch.cat([task.collection.features[task.indices], extra_features]),
        torch.from_numpy(all_labels),
        task.num_classes,
    )


def extract_image_features(task: OpenSetTask, images: list[Image.Image]) -> Tensor:
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory) / f"{index}.jpg" for index in range(len(images))]
        for image, path in zip(images, paths, strict=True):
            image.save(path, quality=92)
        return extract_features(paths, task.collection.extractor)


def compute_fraction(mask: Tensor | np.ndarray) -> float:
    return float(mask.sum() / len(mask))


def measure_imbalanced_labels(task: OpenSetTask) -> NamedFractions:
    """Compare two labels per class with up to 200 for the first class."""
    sparse_task = sample_task(task.collection, task.seed, "mixed", 2)
    imbalanced_labels = sparse_task.labels
    imbalanced_labels[np.flatnonzero(sparse_task.truth[sparse_task.indices] == 0)[:200]] = 0
    truth = sparse_task.truth[sparse_task.test]
    for name, labels in ("2 labels per class", sparse_task.labels), ("Up to 200 for one class", imbalanced_labels):
        is_correct = (
            predict(sparse_task.fit(labels=labels).model, task.collection.features[sparse_task.test])[0]
            .argmax(1)
            .numpy()
            == truth
        )
        yield f"{name}: accuracy on that class", compute_fraction(is_correct[truth == 0])
        yield f"{name}: accuracy on all", compute_fraction(is_correct)


def measure_duplicates(task: OpenSetTask) -> NamedFractions:
    features = task.collection.features
    results = {
        "No duplicates": task.fit(),
        "Every image twice": fit_with_extra_rows(task, features[task.indices], task.labels),
        "The labeled images also in the pool": fit_with_extra_rows(task, features[task.labeled]),
    }
    for name, result in results.items():
        yield f"{name}: new seen images rejected", compute_fraction(predict(result.model, features[task.test])[1] < 0)
    for name in "No duplicates", "Every image twice":
        yield f"{name}: held-out accuracy", results[name].model_selection.selected_accuracy or 0


def measure_burst_frames(task: OpenSetTask) -> NamedFractions:
    """Add 60 frames of a labeled photo: cropped by up to two pixels per side, ±3% in brightness, and re-encoded."""
    rng, images = np.random.default_rng(task.seed), []
    with Image.open(task.collection.paths[task.labeled[0]]) as photo:
        for left, top, is_correct, bottom in rng.integers(1 + min(photo.size) // 64, size=(60, 4)).tolist():
            cropped = photo.convert("RGB").crop((left, top, photo.width - is_correct, photo.height - bottom))
            images.append(ImageEnhance.Brightness(cropped).enhance(rng.uniform(0.97, 1.03)))
    result = fit_with_extra_rows(task, extract_image_features(task, images))
    yield "60 frames of a labeled photo: rejected", compute_fraction(result.unseen[-60:])
    yield "60 frames of a labeled photo: marked as duplicates", compute_fraction(result.duplicate_of[-60:] >= 0)


def measure_blank_images(task: OpenSetTask) -> NamedFractions:
    images = [Image.new("RGB", (64, 64), (gray,) * 3) for gray in range(0, 256, 17)]
    yield (
        "Black, white and gray frames: rejected",
        compute_fraction(fit_with_extra_rows(task, extract_image_features(task, images)).unseen[-16:]),
    )


def measure_degenerate_pools(task: OpenSetTask) -> NamedFractions:
    for pool_kind, labels_per_class in ("unseen", 2), ("unseen", 3), ("clean", 1), ("clean", 2), ("clean", 3):
        degenerate_task = sample_task(task.collection, task.seed, pool_kind, labels_per_class)
        yield (
            f"All {pool_kind}, {labels_per_class} per class: rejected",
            compute_fraction(degenerate_task.fit().unseen[len(degenerate_task.labeled) :]),
        )


def measure_atypical_labels(task: OpenSetTask) -> NamedFractions:
    """Label the first class with the five images that are least similar to its mean."""
    members = task.indices[task.truth[task.indices] == 0]
    points = torch.nn.functional.normalize(task.collection.features[members].float().flatten(1))
    atypical = members[(points @ points.mean(0)).argsort()[:5].numpy()]
    labeled = np.concatenate([atypical, task.labeled[task.truth[task.labeled] != 0]])
    atypical_task = task._replace(labeled=labeled, pool=task.indices[~np.isin(task.indices, labeled)])
    result = atypical_task.fit()
    is_first_class = atypical_task.truth[atypical_task.indices] == 0
    is_accepted = compute_fraction(result.unseen[is_first_class]) < 0.5
    top_matches = result.find_cluster_class_matches(torch.from_numpy(atypical_task.labels))[:1]  # as in the summary
    is_reported = any(
        match.label == 0
        and compute_fraction(is_first_class[result.cluster_ood_samples().cluster_ids == match.cluster_id]) > 0.5
        for match in top_matches
    )
    yield "Atypical labels: most of the class is accepted", is_accepted
    yield "Atypical labels: that, or its cluster is reported as resembling it", is_accepted or is_reported
    yield (
        "Typical labels: a cluster is reported anyway",
        bool(task.fit().find_cluster_class_matches(torch.from_numpy(task.labels))),
    )


def main() -> None:
    arguments, results = build_parser(__doc__, seeds=3).parse_args(), ResultTable("Percent")
    for task in generate_tasks(arguments, "mixed", 5):
        synthetic_cases = measure_burst_frames(task), measure_blank_images(task)
        for case in (
            measure_imbalanced_labels(task),
            measure_duplicates(task),
            *synthetic_cases,
            measure_degenerate_pools(task),
            measure_atypical_labels(task),
        ):
            for name, value in case:
                results.add_metrics(name, task, 100 * value)
    print(results)


if __name__ == "__main__":
    main()
