"""Queries on a finished run's unlabeled pool: outcomes, ids and file locations. This module does not import torch."""

import os
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from ds3l_fast.core.labels import UNLABELED
from ds3l_fast.core.settings import BUILTIN_DATASETS, SUBSET_SETTINGS, TENSOR_SOURCE, Settings
from ds3l_fast.data.source_layout import SplitLocation, find_split_locations
from ds3l_fast.labels.annotations import ReviewAnnotations
from ds3l_fast.runs import migrations
from ds3l_fast.runs.run import Run
from ds3l_fast.runs.score_rows import escape_id
from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.listing import UNSEEN_LABEL


def has_directory_source(run: Run) -> bool:
    """Return whether `run` was trained on image files, and not on a built-in dataset or tensors."""
    return run.settings.source not in (*BUILTIN_DATASETS, TENSOR_SOURCE)


def check_has_files(run: Run) -> None:
    """Raise InputError unless `run` was trained on image files."""
    if not has_directory_source(run):
        source = "tensors" if run.settings.source == TENSOR_SOURCE else f"the built-in dataset {run.settings.source}"
        raise InputError(
            f"{run.path} was trained on {source}, so its pool has no files. "
            "scores.csv has the outcome of each image. To sort other files, pass their paths after the run."
        )


def has_embedding_table(run: Run) -> bool:
    """Return whether `run.embedding_table` is available."""
    return not migrations.predates_embedding_table(run.config)


def get_outcome(row: dict[str, Any]) -> str:
    """Return the predicted class of a `row` of scores.csv, or UNSEEN_LABEL if the image was rejected."""
    return UNSEEN_LABEL if row["unseen"] else row["prediction"]


def get_labeled_pool_mask(run: Run, scores: list[dict[str, Any]]) -> np.ndarray:
    """Return a mask of the rows of `scores` that `run` had a label for, directly or through a duplicate."""
    table = run.embedding_table
    original_rows = table.original_rows
    return np.isin(original_rows, original_rows[table.labels != UNLABELED])[find_table_rows(run, scores)]


def get_training_labels(run: Run) -> dict[str, str]:
    """Return the label that `run` had for each pool image, directly or through a duplicate, by escaped id."""
    if not has_embedding_table(run):
        return {}
    table, classes = run.embedding_table, run.config["classes"]
    original_rows, is_labeled = table.original_rows, table.labels != UNLABELED
    labels_by_original = dict(zip(original_rows[is_labeled].tolist(), table.labels[is_labeled].tolist(), strict=True))
    labels = {}
    for row in np.flatnonzero(table.in_pool & np.isin(original_rows, original_rows[is_labeled])):
        index = table.labels[row] if is_labeled[row] else labels_by_original[original_rows[row]]
        labels[escape_id(table.ids[row])] = classes[index] if index >= 0 else UNSEEN_LABEL
    return labels


def find_history_tables(run: Run) -> list[Path]:
    """Return the tables, existing or not, whose histories may record samples of `run`, writable ones first."""
    if not (location := find_existing_locations(run.settings).get("labeled")):
        return []
    default_table = Path(run.settings.source, "labeled.csv")
    tables = [default_table, location.table] if location.table else [default_table]
    return sorted(dict.fromkeys(tables), key=lambda table: not os.access(table.parent, os.W_OK))


def relocate_source(settings: Settings, source: Path) -> Settings:
    """Return `settings` with the new `source`. Subset paths inside the old source move with it."""
    subset_paths = {name: Path(getattr(settings, name)) for name in SUBSET_SETTINGS}
    moved_paths: dict[str, Any] = {
        name: str(source / path.relative_to(settings.source))
        for name, path in subset_paths.items()
        if path.is_relative_to(settings.source)
    }
    sheets = tuple(
        str(source / path.relative_to(settings.source) if path.is_relative_to(settings.source) else path)
        for path in map(Path, settings.sheets)
    )
    return replace(settings, source=str(source), sheets=sheets, **moved_paths)


def find_existing_locations(settings: Settings) -> dict[str, SplitLocation]:
    """Return the locations of those subsets of `settings.source` that still exist, keyed by subset."""
    if settings.source in (*BUILTIN_DATASETS, TENSOR_SOURCE) or not Path(settings.source).is_dir():
        return {}
    cleared: dict[str, Any] = {name: "" for name in SUBSET_SETTINGS if not Path(getattr(settings, name)).exists()}
    return find_split_locations(replace(settings, **cleared))


def read_review_annotations(settings: Settings) -> ReviewAnnotations | None:
    """Return the annotations beside the label table of `settings`, or None if there is no table."""
    location = None if settings.is_benchmark else find_existing_locations(settings).get("labeled")
    return ReviewAnnotations(location.table) if location and location.table else None


def find_table_rows(run: Run, scores: list[dict[str, Any]]) -> np.ndarray:
    """Return the row in the embedding table of `run` for each row of `scores`."""
    table = run.embedding_table
    rows_by_id = {escape_id(table.ids[row]): row for row in np.flatnonzero(table.in_pool).tolist()}
    return np.array([rows_by_id[score_row["id"]] for score_row in scores], int)


def get_pool_ids(run: Run, scores: list[dict[str, Any]]) -> list[str]:
    """Return the unescaped id of each row of `scores`, which is recovered from the embedding table of `run`."""
    table_ids = run.embedding_table.ids if has_embedding_table(run) else []
    unescaped_ids = {escape_id(image_id): image_id for image_id in table_ids}
    return [unescaped_ids.get(row["id"], row["id"]) for row in scores]


def read_detectors(run: Run, scores: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    """Return the OOD scores `softmax`, `weight` and `seen_score` of `run`, each with one value per row of `scores`."""
    max_softmax = {}
    if has_embedding_table(run):  # a run without one has the largest class probability as its `confidence`
        table = run.embedding_table
        pool_ids = map(escape_id, compress(table.ids, table.in_pool))
        max_softmax = dict(zip(pool_ids, table.max_softmax.tolist(), strict=True))
    return {
        "softmax": np.array([max_softmax.get(row["id"], row["confidence"]) for row in scores]),
        "weight": np.array([row["weight"] for row in scores]),
        "seen_score": np.array([row["seen_score"] for row in scores]),
    }
