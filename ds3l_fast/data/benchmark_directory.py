"""A class-mismatch benchmark on a directory of class directories."""

from dataclasses import replace
from pathlib import Path

import torch

from ds3l_fast.core.distributed import DistributedContext
from ds3l_fast.core.settings import Settings
from ds3l_fast.data.benchmark import BenchmarkDefaults, draw_benchmark_indices, get_benchmark_options
from ds3l_fast.data.image_folder import load_directory_split
from ds3l_fast.data.image_reader import PixelSink
from ds3l_fast.data.sampling import sample_indices
from ds3l_fast.data.source_layout import SourceLayout, check_source_exists, find_split_locations
from ds3l_fast.data.split import Split
from ds3l_fast.data.subset_labels import FileLabels, read_class_directories, warn_about_merged_directories
from ds3l_fast.labels.path_matching import get_relative_id
from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.listing import UNSEEN_LABEL, normalize_class_name

DIRECTORY_DEFAULTS = BenchmarkDefaults(labels_per_class=10, max_pool_size=20_000)
TEST_FRACTION = 0.2  # of each seen class, if there is no test directory
MAX_LISTED_CLASSES = 20


def load_benchmark_split(settings: Settings, sink: PixelSink | None, distributed: DistributedContext) -> Split:
    """Read the images of `draw_benchmark_layout`. `sink` and `distributed` are as for `load_directory_split`."""
    layout, seen_files = draw_benchmark_layout(settings)
    split = load_directory_split(settings, sink, distributed, layout)
    seen_ids = {get_relative_id(file, Path(settings.source)) for file in seen_files}
    return replace(split, seen=torch.tensor([image_id in seen_ids for image_id in split.pool.ids]))


def find_class_root(settings: Settings) -> Path:
    """Return the parent of the class directories: the source's train/ or labeled/, or else the source itself."""
    check_source_exists(settings)
    return find_split_locations(settings)["labeled"].directory or Path(settings.source)


def draw_benchmark_layout(settings: Settings) -> tuple[SourceLayout, list[Path]]:
    """Return the files of each subset, and those pool files that are of seen classes. No image is opened.

    Raises:
        InputError: The source lacks one of `settings.seen_classes`, or has too few images.
    """
    directory = find_class_root(settings)
    options, locations = get_benchmark_options(settings), find_split_locations(settings)
    classes = sorted(set(map(normalize_class_name, options.seen_classes)))
    labels = _read_labels(directory, classes, settings)
    _check_classes_exist(classes, labels, directory)
    held_out: dict[str, FileLabels] = {}
    for subset in "val", "test":
        location = locations[subset]
        if getattr(settings, subset) and not location.directory:
            raise InputError(f"With seen_classes, --{subset} must be a directory of class directories, got {location}.")
        if location.directory:
            subset_labels = _read_labels(location.directory, classes, settings)
            _check_classes_exist(classes, subset_labels, location.directory)
            held_out[subset] = {file: name for file, name in subset_labels.items() if name in classes}
            labels = {file: name for file, name in labels.items() if not file.is_relative_to(location.directory)}
    if "test" not in held_out:
        held_out["test"] = _select_test_images(labels, classes)

    # In path order, the pool would be sorted by true class, and stratified batch sampling would exploit that.
    files = [file for file in labels if file not in held_out["test"]]
    files = [files[index] for index in torch.randperm(len(files), generator=torch.Generator().manual_seed(0)).tolist()]
    class_indices = {name: index for index, name in enumerate(classes)}
    targets = torch.tensor([class_indices.get(labels[file], -1) for file in files], dtype=torch.long)
    indices = draw_benchmark_indices(targets, classes, settings.ratio, settings.seed, options, DIRECTORY_DEFAULTS)
    labeled_files, pool_files = ([files[index] for index in subset.tolist()] for subset in indices)
    labels_by_subset = {"labeled": {file: labels[file] for file in sorted(labeled_files)}} | held_out
    layout = SourceLayout(classes, labels_by_subset, pool_files)
    return layout, [file for file in pool_files if labels[file] in class_indices]


def _read_labels(directory: Path, classes: list[str], settings: Settings) -> FileLabels:
    kept_classes = [normalize_class_name(name) for name in settings.keep_classes.split(",") if name.strip()]
    subset = read_class_directories(directory, kept_classes + classes, settings.leaf_classes)
    warn_about_merged_directories(subset)
    return subset.labels


def _check_classes_exist(classes: list[str], labels: FileLabels, directory: Path) -> None:
    available = sorted(set(labels.values()) - {UNSEEN_LABEL})
    if missing := sorted(set(classes) - set(available)):
        raise InputError(
            f"seen_classes names {missing[0]!r}, but {directory} has no such class directory with images. Its classes "
            f"{'include' if len(available) > MAX_LISTED_CLASSES else 'are'}: "
            f"{', '.join(available[:MAX_LISTED_CLASSES]) or 'none'}."
        )


def _select_test_images(labels: FileLabels, classes: list[str]) -> FileLabels:
    """Hold out TEST_FRACTION of each of `classes`. The selection depends on neither the seed nor the other classes."""
    files_by_class: dict[str, list[Path]] = {}
    for file, name in labels.items():
        files_by_class.setdefault(name, []).append(file)
    test_labels: dict[Path, str] = {}
    for name in classes:
        files = files_by_class[name]
        indices = sample_indices(len(files), max(round(TEST_FRACTION * len(files)), 1))
        test_labels |= {files[index]: name for index in indices.tolist()}
    return test_labels
