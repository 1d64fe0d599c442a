"""Updates the label table to the files that were moved or removed while no review was running."""

import os
from pathlib import Path
from typing import Any

from ds3l_fast.core.file_digests import get_cached_digests, get_file_digests
from ds3l_fast.core.settings import Settings
from ds3l_fast.data.source_layout import find_split_locations, read_directory_labels
from ds3l_fast.labels.annotations import ReviewAnnotations
from ds3l_fast.labels.history_file import read_recorded_labels
from ds3l_fast.labels.path_matching import get_relative_id
from ds3l_fast.labels.table_editor import LabelTableEditor
from ds3l_fast.labels.tracked_table import TrackedTable
from ds3l_fast.review_app.lost_labels import MAX_LISTED_LABELS
from ds3l_fast.review_app.row_order import compare_datasets
from ds3l_fast.standalone.listing import iter_image_files


def relocate_recorded_labels(settings: Settings, table_path: Path) -> list[dict[str, Any]]:
    """Move the labels in the history of `table_path` by file content, and return notices for those that are not moved.

    The label of a missing file that has no match leaves the table, which `train` would refuse, but not the history.
    """
    root, recorded_labels = Path(settings.source), read_recorded_labels(table_path)
    files = {image_id: Path(os.path.normpath(root / image_id)) for image_id in recorded_labels}
    labeled_ids = [image_id for image_id, label in recorded_labels.items() if label]
    cached_digests = get_cached_digests([files[image_id] for image_id in labeled_ids])
    previous = {image_id: digest for image_id, digest in zip(labeled_ids, cached_digests, strict=True) if digest}
    current = dict(zip(previous, get_file_digests([files[image_id] for image_id in previous]), strict=True))
    missing_ids = {image_id for image_id, file in files.items() if not file.exists()}
    if previous == current and not missing_ids:
        return []

    locations = find_split_locations(settings)
    subsets, resolver = read_directory_labels(settings, locations)
    if previous != current:
        directories = [location.directory for location in locations.values() if location.directory]
        files |= {get_relative_id(file, root): file for path in directories for file in iter_image_files(path)}
        current = dict(zip(files, get_file_digests(list(files.values())), strict=True))
    images = {image_id: resolver.get_canonical_path(file) for image_id, file in files.items()}
    base_labels = {resolver.get_canonical_path(file): name for file, name in subsets["labeled"].labels.items()}
    editor = LabelTableEditor(table_path, resolver, locations["labeled"].directory, recorded_labels)
    table, table_labels = TrackedTable(editor, resolver, base_labels), editor.labels

    # If the user has edited the row of an existing file since it was recorded, the row describes the new content.
    moves = {
        old_id: new_id
        for old_id, new_id in compare_datasets(previous, current).moved.items()
        if old_id in missing_ids or table_labels.get(images[old_id]) == recorded_labels[old_id]
    }
    changes = {images[old_id]: "" for old_id in moves}
    subset_directories = [locations[name].directory for name in subsets]
    for old_id, new_id in moves.items():
        image, old_image = images[new_id], images[old_id]
        has_new_label = table_labels.get(image, "") not in ("", recorded_labels.get(new_id))
        is_in_labeled_subset = any(path and files[new_id].is_relative_to(path) for path in subset_directories)
        if not (has_new_label or is_in_labeled_subset):
            changes[image] = table_labels.get(old_image, recorded_labels[old_id])
    unmatched_ids = sorted(image_id for image_id in missing_ids - moves.keys() if images[image_id] in table_labels)
    editor.write_labels({images[image_id]: "" for image_id in unmatched_ids} | changes)
    table.write_labels(changes)
    annotations = ReviewAnnotations(table_path)
    annotations.update_values(annotations.plan_image_moves(moves))

    details = [
        f"{image_id}: {table_labels[images[image_id]]}" for image_id in unmatched_ids if recorded_labels[image_id]
    ]
    text = (
        f"Labeled images that are missing: {len(details):,}. Their labels are kept in the history of "
        f"{table_path.name}, and can be restored if the files return."
    )
    notice = {"id": text, "severity": "warning", "text": text, "details": details[:MAX_LISTED_LABELS]}
    return [notice] if details else []
