"""Loads a directory of the user's images as a `Split`."""

from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ds3l_fast.core.distributed import SINGLE_PROCESS, DistributedContext
from ds3l_fast.core.labels import UNSEEN
from ds3l_fast.core.logging import logger
from ds3l_fast.core.settings import Settings
from ds3l_fast.data import image_warnings
from ds3l_fast.data.decode_options import get_decode_options
from ds3l_fast.data.image_reader import ImageReader, PixelSink
from ds3l_fast.data.leakage import NearDuplicateFinder
from ds3l_fast.data.limits import check_memory
from ds3l_fast.data.sketches import SKETCH_OFFSET
from ds3l_fast.data.source_layout import SourceLayout, scan_source_layout
from ds3l_fast.data.split import ImageDataset, Split
from ds3l_fast.labels.path_matching import get_relative_id
from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.listing import UNSEEN_LABEL

MAX_DARK_VALUE = 16  # out of 255: the maximum of 12-bit data that is read as 16-bit


def load_directory_split(
    settings: Settings,
    sink: PixelSink | None = None,
    distributed: DistributedContext = SINGLE_PROCESS,
    layout: SourceLayout | None = None,
) -> Split:
    """Read the source directory, and drop unreadable pool images and near-duplicates of held-out images.

    Args:
        settings: Gives the source, the subsets' paths and the image size.
        sink: Receives the pixels of the files that are not in the cache. The split then stores no pixels.
        distributed: The ranks that share the decoding.
        layout: The files to read. By default, all of the source.
    """
    root, layout = Path(settings.source), layout or scan_source_layout(settings)
    if not layout.classes and (settings.solver_traits.is_iterative or not settings.uses_pool):
        raise InputError(
            f"{root} has no labeled class, which solver={settings.solver} with base={settings.base} requires. "
            "Train with the default options to cluster its images, or name the labels with --labeled."
        )
    files_by_subset = {subset: list(labels) for subset, labels in layout.labels.items()} | {"pool": layout.pool}
    image_counts = {subset: len(files) for subset, files in files_by_subset.items()}
    check_memory(len(layout.classes), image_counts, settings.solver)
    files = list(dict.fromkeys(chain(*files_by_subset.values())))
    reader = ImageReader(files, settings.image_size, sink, distributed, get_decode_options(settings))
    subsets = _read_subsets(reader, files_by_subset, layout, root, settings.white_level)
    unreadable = [(reader.files[row], f"unreadable: {reason}") for row, reason in reader.errors.items()]
    if unreadable:
        example = f"{get_relative_id(unreadable[0][0], root)} ({next(iter(reader.errors.values()))})"
        logger.warning(
            f"Unreadable pool images skipped: {len(unreadable):,}, such as {example}. skipped.csv lists them."
        )
    sketches = reader.sketches.to_tensor()
    if leaked := _drop_leaked_images(subsets, sketches, reader.luma_sketches.to_tensor()):
        logger.warning(f"Copies of held-out images excluded from training: {len(leaked):,}. skipped.csv lists them.")
    _check_labeled_images(subsets["labeled"], layout.classes)
    _warn_about_dark_images(subsets, sketches)
    properties_by_id = {get_relative_id(files[row], root): properties for row, properties in reader.properties.items()}
    image_warnings.warn_about_strips(properties_by_id, len(files), settings.image_size)
    image_warnings.warn_about_unread_channels(properties_by_id)
    image_warnings.warn_about_mixed_depths(reader.white_levels)
    return Split(
        layout.classes,
        **subsets,
        skipped=[(get_relative_id(file, root), reason) for file, reason in layout.skipped + unreadable] + leaked,
        pool_labels=_index_pool_labels(layout, [reader.files[row] for row in subsets["pool"].rows.tolist()]),
        white_levels=reader.white_levels,
    )


def _index_pool_labels(layout: SourceLayout, pool_files: list[Path]) -> dict[int, int | None]:
    class_indices: dict[str, int | None] = {name: index for index, name in enumerate(layout.classes)}
    class_indices[UNSEEN_LABEL] = None
    labels = (layout.pool_labels.get(file) for file in pool_files)
    return {index: class_indices[label] for index, label in enumerate(labels) if label}


def _read_subsets(
    reader: ImageReader, files_by_subset: dict[str, list[Path]], layout: SourceLayout, root: Path, white_level: int
) -> dict[str, Any]:
    """Return each subset's readable images. The pool is read last, so an error in another subset is raised early."""
    row_by_file = {file: row for row, file in enumerate(reader.files)}
    rows_by_subset = {subset: [row_by_file[file] for file in files] for subset, files in files_by_subset.items()}
    read_count = 0
    for subset, rows in rows_by_subset.items():
        new_rows = [row for row in rows if row >= read_count]  # a file can be in two subsets
        reader.read_files(new_rows)
        read_count += len(new_rows)
        if subset != "pool" and (errors := list(reader.errors.items())):
            first_rows = {reason: row for row, reason in reversed(errors)}
            examples = "; ".join(
                f"{get_relative_id(reader.files[row], root)} ({reason})" for reason, row in list(first_rows.items())[:5]
            )
            raise InputError(f"Cannot read {len(errors)} of the {subset} images, such as {examples}.")
    reader.unify_white_levels(
        {*rows_by_subset["labeled"], *rows_by_subset["pool"]} if reader.properties else (), white_level
    )

    class_indices, subsets = {name: index for index, name in enumerate(layout.classes)}, {}
    for subset, rows in rows_by_subset.items():
        readable_rows = [row for row in rows if row not in reader.errors]
        files = [reader.files[row] for row in readable_rows]
        labels = None
        if subset != "pool":
            labels = torch.tensor([class_indices.get(layout.labels[subset][file], UNSEEN) for file in files]).long()
        ids = np.array([get_relative_id(file, root) for file in files], object)
        subsets[subset] = reader.make_dataset(readable_rows, ids, labels)
    return subsets


def _check_labeled_images(labeled: ImageDataset, classes: list[str]) -> None:
    """Raise if dropping leaked images emptied a class, and warn about likely labeling mistakes."""
    label_counts = dict(zip(classes, labeled.targets.bincount(minlength=len(classes)).tolist(), strict=True))
    if empty_classes := [name for name, count in label_counts.items() if not count]:
        raise InputError(f"Every labeled image of class {empty_classes[0]!r} is also a test or validation image.")
    if singletons := [name for name, count in label_counts.items() if count == 1]:
        logger.warning(f"These classes have one labeled image each; check their spelling: {', '.join(singletons[:10])}")
    assert labeled.digests is not None
    first_by_digest: dict[bytes, tuple[str, int]] = {}
    for image_id, label, digest in zip(labeled.ids, labeled.targets.tolist(), labeled.digests, strict=True):
        first_id, first_label = first_by_digest.setdefault(digest.tobytes(), (image_id, label))
        if first_label != label:
            logger.warning(f"{first_id} and {image_id} are the same image in two classes.")
            return


def _warn_about_dark_images(subsets: dict[str, ImageDataset], sketches: Tensor) -> None:
    """Detects what white levels cannot correct, such as 12-bit values that were shifted into 8 bits."""
    for subset, images in subsets.items():
        max_values = sketches[images.sample_subset(1000).rows].flatten(1).float().amax(1) + SKETCH_OFFSET
        if (max_values <= MAX_DARK_VALUE).float().mean() > 0.5:
            logger.warning(f"Most {subset} images are nearly black. If they should not be, save them with 8 bits.")


def _drop_leaked_images(
    subsets: dict[str, ImageDataset], sketches: Tensor, luma_sketches: Tensor
) -> list[tuple[str, str]]:
    """Remove near-duplicates of held-out images from `subsets` in place, and return their ids and reasons.

    Test images are also removed from the validation set, because model selection uses it.
    """
    reasons: dict[str, str] = {}
    for held_out, other_subsets in ("test", ("labeled", "pool", "val")), ("val", ("labeled", "pool")):
        if held_out not in subsets:
            continue
        finder = NearDuplicateFinder(subsets[held_out], sketches, luma_sketches)
        for subset in filter(subsets.get, other_subsets):
            images = subsets[subset]
            duplicates = finder.find_duplicates(images)
            reasons |= {images.ids[index]: f"a copy of {original}" for index, original in sorted(duplicates.items())}
            retained_indices = [index for index in range(len(images)) if index not in duplicates]
            subsets[subset] = images[torch.tensor(retained_indices, dtype=torch.long)]
        if "val" in subsets and not subsets["val"]:
            del subsets["val"]
    return list(reasons.items())
