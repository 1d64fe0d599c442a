"""Loads the features and the label store of the run that is being reviewed."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds3l_fast.core.settings import Settings
from ds3l_fast.data.decode_options import get_decode_options
from ds3l_fast.data.image_folder import load_directory_split
from ds3l_fast.data.label_recovery import find_default_table
from ds3l_fast.data.limits import check_classes
from ds3l_fast.data.row_index import build_row_index, get_row_ids
from ds3l_fast.data.source_layout import SourceLayout, find_split_locations
from ds3l_fast.data.subjects import parse_subject_ids
from ds3l_fast.labels.history_file import read_recorded_labels
from ds3l_fast.labels.path_matching import PathResolver, get_relative_id
from ds3l_fast.labels.store import LabelStore
from ds3l_fast.labels.table_editor import LabelTableEditor
from ds3l_fast.models.feature_extractor import FeatureExtractor
from ds3l_fast.runs.run import Run
from ds3l_fast.solvers.closed_form.fitting import ClosedFormOptions
from ds3l_fast.solvers.closed_form.solver import build_options, extract_split_features
from ds3l_fast.standalone.bit_depth import WhiteLevels
from ds3l_fast.standalone.decode import DEFAULT_OPTIONS, DecodeOptions


class ReviewDataset(NamedTuple):
    """One row for each image. `features` and `options` are in the order of `train`, and so are the rows initially."""

    ids: list[str]
    in_pool: np.ndarray  # [rows], boolean
    features: Tensor  # [rows, layers, width]
    options: ClosedFormOptions
    validation_labels: list[str]  # names, since class indices change when a class is added
    white_levels: WhiteLevels
    decode_options: DecodeOptions = DEFAULT_OPTIONS
    feature_indices: Tensor | None = None  # [rows]: each row's index in `features`, if the orders differ


def load_embedding_dataset(run: Run, settings: Settings) -> ReviewDataset:
    """Return the saved embeddings of `run`, a run of the iterative solver, as features."""
    table = run.embedding_table
    features = torch.from_numpy(table.embedding.copy())[:, None]
    options = ClosedFormOptions(seed=settings.seed, subjects=parse_subject_ids(settings.subject_pattern, table.ids))
    return ReviewDataset(
        table.ids, table.in_pool, features, options, [], run.load().white_levels, get_decode_options(settings)
    )


def load_feature_dataset(settings: Settings, layout: SourceLayout, extractor: FeatureExtractor) -> ReviewDataset:
    """Load the features that `train` would use for the files of `layout`."""
    split = extract_split_features(load_directory_split(settings, extractor.cache_features, layout=layout), extractor)
    row_index = build_row_index(split)
    ids = get_row_ids(split, row_index)
    validation_label_by_id = {
        get_relative_id(file, Path(settings.source)): label for file, label in layout.labels.get("val", {}).items()
    }
    return ReviewDataset(
        ids=ids,
        in_pool=np.arange(len(ids)) >= len(row_index.labeled_only_indices),
        features=row_index.concatenate_rows(split.labeled.storage, split.pool.storage),
        options=build_options(settings, split),
        validation_labels=[validation_label_by_id[image_id] for image_id in split.val.ids] if split.val else [],
        white_levels=split.white_levels,
        decode_options=get_decode_options(settings),
    )


def get_base_labels(layout: SourceLayout, is_read_by_run: bool) -> dict[Path, str]:
    """Return the labels of `layout` that do not come from the edited table. `is_read_by_run` is as for `LabelStore`."""
    return layout.base_labels if is_read_by_run else layout.labels["labeled"] | layout.pool_labels


def build_label_store(settings: Settings, layout: SourceLayout, ids: list[str], table: Path) -> LabelStore:
    """Return a store for the images `ids` that starts from the labels in `layout` and writes to `table`."""
    locations, default_table = find_split_locations(settings), find_default_table(settings)
    labeled_directory = locations["labeled"].directory
    ignores_table = bool(settings.labeled and not locations["labeled"].table)  # that leaves labeled.csv unread
    is_read_by_run = table.resolve() == default_table.resolve() and not ignores_table
    directories = [location.directory for location in locations.values() if location.directory]
    resolver = PathResolver(Path(settings.source), directories, layout.known_classes)
    if is_read_by_run:
        editor = LabelTableEditor(default_table, resolver, labeled_directory, read_recorded_labels(default_table))
    else:
        editor = LabelTableEditor(table, resolver, recorded_ids=read_recorded_labels(table))
    return LabelStore(
        editor,
        resolver,
        ids,
        base_labels=get_base_labels(layout, is_read_by_run),
        is_read_by_run=is_read_by_run,
        held_out_classes={name for subset in ("val", "test") for name in layout.labels.get(subset, {}).values()},
        validate_classes=lambda classes: check_classes(classes, [1] * len(classes)),
    )
