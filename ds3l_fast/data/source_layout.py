"""Finds the files and labels of each subset of a source directory. Opens no image, and does not import torch."""

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from ds3l_fast.core.logging import logger
from ds3l_fast.core.settings import BUILTIN_DATASETS, Settings
from ds3l_fast.data.limits import MAX_IMAGES, check_classes
from ds3l_fast.data.subset_labels import (
    FileLabels,
    SplitLocation,
    SubsetLabels,
    apply_label_tables,
    read_class_directories,
    warn_about_merged_directories,
)
from ds3l_fast.labels.label_studio import is_json_table
from ds3l_fast.labels.label_values import check_number_spellings, resolve_label
from ds3l_fast.labels.path_matching import PathResolver
from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.listing import (
    UNSEEN_LABEL,
    check_label_spellings,
    iter_image_files,
    list_subdirectories,
    normalize_class_name,
)

SPLIT_DIRECTORY_NAMES = {
    "labeled": ("labeled", "labelled", "train"),
    "unlabeled": ("unlabeled", "unlabelled"),
    "val": ("val", "valid", "validation"),
    "test": ("test",),
}
ROBOFLOW_TABLE_NAME = "_classes.csv"  # inside a subset's directory


@dataclass
class SourceLayout:
    classes: list[str] = field(default_factory=list)
    labels: dict[str, FileLabels] = field(default_factory=dict)  # of "labeled", and any "val" and "test"; sorted
    pool: list[Path] = field(default_factory=list)
    pool_labels: FileLabels = field(default_factory=dict)  # a class or UNSEEN_LABEL, for each labeled pool file
    skipped: list[tuple[Path, str]] = field(default_factory=list)  # each file, and the reason
    base_labels: FileLabels = field(default_factory=dict)  # the training labels without the editable table
    known_classes: Collection[str] = ()  # see `PathResolver`


def find_split_locations(settings: Settings) -> dict[str, SplitLocation]:
    """Return each subset's location: its path in `settings`, or else its conventional name under the source.

    A source with neither class directories nor a pool directory is itself the pool directory.
    """
    root, user_paths = Path(settings.source), {subset: getattr(settings, subset) for subset in SPLIT_DIRECTORY_NAMES}
    assigned_paths = {Path(path) for path in user_paths.values() if path}
    entries = {entry.name.lower(): entry for entry in sorted(root.iterdir()) if entry not in assigned_paths}
    locations = {}
    for subset, names in SPLIT_DIRECTORY_NAMES.items():
        if user_paths[subset]:
            if not (path := Path(user_paths[subset])).exists():
                raise InputError(f"--{subset} names {path}, which does not exist.")
            is_directory = path.is_dir() or subset == "unlabeled"
            locations[subset] = _make_location(path, []) if is_directory else _make_location(None, [path])
            continue
        directory = next((entries[name] for name in names if name in entries and not entries[name].is_file()), None)
        if directory and directory.name.lower() != "train":  # next to labeled/, train.csv is another program's
            names = tuple(name for name in names if name != "train")
        tables = [entries[f"{name}.csv"] for name in names if f"{name}.csv" in entries][:1]
        if subset == "labeled" and "labeled.json" in entries:
            tables.append(entries["labeled.json"])
        locations[subset] = _make_location(directory, tables)
    labeled = locations["labeled"]
    sheets = dict.fromkeys([*labeled.sheets, *map(Path, settings.sheets)])
    locations["labeled"] = labeled._replace(sheets=tuple(sheet for sheet in sheets if sheet != labeled.table))
    if locations["unlabeled"].directory or _has_class_directories(locations["labeled"].directory):
        return locations
    # The whole source is the pool, so a subdirectory called train, val or test has no special meaning.
    for subset, location in locations.items():
        locations[subset] = location if user_paths[subset] else location._replace(directory=None)
    return locations | {"unlabeled": SplitLocation(root, None)}


def _has_class_directories(directory: Path | None) -> bool:
    return directory is not None and bool(list_subdirectories(directory))


def _make_location(directory: Path | None, tables: list[Path]) -> SplitLocation:
    """Of `tables`, at most one is a CSV. Exports of labeling tools become sheets, so that they are never edited."""
    sheets = [table for table in tables if is_json_table(table)]
    if directory and (directory / ROBOFLOW_TABLE_NAME).is_file():
        sheets.insert(0, directory / ROBOFLOW_TABLE_NAME)
    return SplitLocation(directory, next((table for table in tables if table not in sheets), None), tuple(sheets))


def check_source_exists(settings: Settings) -> None:
    """Raise InputError unless `settings.source` is a directory."""
    if not (root := Path(settings.source)).is_dir():
        raise InputError(f"SOURCE must be {', '.join(BUILTIN_DATASETS)} or an existing directory, got {root}.")


def scan_source_layout(settings: Settings) -> SourceLayout:
    """List the images and labels of the source directory in `settings`. Raise InputError if its layout is invalid."""
    check_source_exists(settings)
    root = Path(settings.source)
    locations = find_split_locations(settings)
    pool_directory = locations["unlabeled"].directory
    subsets, resolver = _read_subsets(settings, locations)
    placeholder_files = subsets["labeled"].placeholder_files
    if pool_directory is None and not placeholder_files:
        raise InputError(f"{root} has no unlabeled/ directory. Create one, or name it with --unlabeled.")
    layout = SourceLayout(
        labels={"labeled": {}}, base_labels=subsets["labeled"].base_labels, known_classes=resolver.known_classes
    )
    layout.skipped = [entry for subset in subsets.values() for entry in subset.skipped]
    user_labels = {name: subset.labels for name, subset in subsets.items()}
    layout.classes = sorted(set(user_labels["labeled"].values()) - {UNSEEN_LABEL})
    check_classes(layout.classes, [1] * len(layout.classes))
    for subset, labels in user_labels.items():
        if unknown_classes := sorted(set(labels.values()) - {*layout.classes, UNSEEN_LABEL}):
            examples = ", ".join(unknown_classes[:10])
            logger.warning(f"These classes in {subset} have no training labels, so they count as unseen: {examples}")
        if subset == "labeled":
            labels = {file: label for file, label in labels.items() if label != UNSEEN_LABEL}
        if labels:
            layout.labels[subset] = labels
    layout.pool = list(dict.fromkeys((_list_pool_files(pool_directory) if pool_directory else []) + placeholder_files))
    if pool_directory == root:
        held_out_files = {*layout.labels.get("val", ()), *layout.labels.get("test", ())}
        layout.pool = [file for file in layout.pool if file not in held_out_files]
    _add_pool_labels(layout, user_labels["labeled"], resolver)
    return layout


def read_directory_labels(
    settings: Settings, locations: dict[str, SplitLocation]
) -> tuple[dict[str, SubsetLabels], PathResolver]:
    """Return the labels from each subset's class directories, and a resolver for the tables at `locations`."""
    kept_classes = [normalize_class_name(name) for name in settings.keep_classes.split(",") if name.strip()]
    subsets = {
        name: read_class_directories(location.directory, kept_classes, settings.leaf_classes)
        for name, location in locations.items()
        if name != "unlabeled"
    }
    known_classes = set(kept_classes)
    for subset in subsets.values():  # the training set is first, so its spelling of a number takes precedence
        known_classes |= {resolve_label(name, known_classes) for name in set(subset.labels.values())}
    directories = [location.directory for location in locations.values() if location.directory]
    return subsets, PathResolver(Path(settings.source), directories, known_classes)


def _read_subsets(
    settings: Settings, locations: dict[str, SplitLocation]
) -> tuple[dict[str, SubsetLabels], PathResolver]:
    """Like `read_directory_labels`, but with the labels of the tables too."""
    subsets, resolver = read_directory_labels(settings, locations)
    warn_about_merged_directories(subsets["labeled"])
    for name, subset in subsets.items():
        apply_label_tables(subset, name, locations[name], resolver)
    labels = {label for subset in subsets.values() for label in subset.labels.values()}
    check_label_spellings(labels, settings.source)
    check_number_spellings(labels, resolver.known_classes, settings.source)
    return subsets, resolver


def _list_pool_files(directory: Path) -> list[Path]:
    files = list(islice(iter_image_files(directory, log=logger.warning), MAX_IMAGES + 1))
    if not files:
        raise InputError(f"{directory} holds no images. Put the unlabeled ones there.")
    if len(files) > MAX_IMAGES:
        raise InputError(f"{directory} holds more than the limit of {MAX_IMAGES:,} images. Train on a subset of it.")
    return files


def _add_pool_labels(layout: SourceLayout, labels: FileLabels, resolver: PathResolver) -> None:
    """A labeled pool image stays in the pool. An image that is labeled UNSEEN_LABEL joins it from any directory."""
    labeled_names = {file.name for file in labels}
    outside_pool = {resolver.get_canonical_path(file): file for file in labels}
    for file in layout.pool:
        if file.name in labeled_names and (labeled_file := outside_pool.pop(resolver.get_canonical_path(file), None)):
            layout.pool_labels[file] = labels[labeled_file]
    unseen_files = [file for file in outside_pool.values() if labels[file] == UNSEEN_LABEL]
    layout.pool += unseen_files
    layout.pool_labels |= dict.fromkeys(unseen_files, UNSEEN_LABEL)
