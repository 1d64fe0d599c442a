"""`sort`: copies a run's pool, or new images, into one directory per class and per cluster of rejected images."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ds3l_fast.core.file_digests import get_file_digests
from ds3l_fast.core.logging import logger, use_log_scope
from ds3l_fast.core.progress import track_progress
from ds3l_fast.core.settings import Settings
from ds3l_fast.data.source_layout import SPLIT_DIRECTORY_NAMES
from ds3l_fast.runs import pool
from ds3l_fast.runs.pool_files import locate_pool_files
from ds3l_fast.runs.run import Run
from ds3l_fast.standalone import file_sorter
from ds3l_fast.standalone.errors import InputError, NoReadableImageError
from ds3l_fast.standalone.file_sorter import FileAssignment, SortResult
from ds3l_fast.standalone.listing import UNSEEN_LABEL, expand_input_paths, validate_input_paths
from ds3l_fast.standalone.manifest import check_manifest_replaceable

if TYPE_CHECKING:
    from torch import nn


@use_log_scope
def sort(
    run: Run | str | Path,
    paths: str | Path | Iterable[str | Path] = (),
    *,
    out: str | Path,
    link: bool = False,
    min_precision: float | None = None,
    audit: str | Path | None = None,
    quiet: bool = False,
    source: str | Path | None = None,
    overwrite: bool = False,
    model: "nn.Module | None" = None,
    device: str = "auto",
) -> SortResult:
    """Copy or link the run's pool, or the images under `paths`, into `out/<class>/` and `out/_unseen/<group>/`.

    Args:
        run: A finished run, or its directory.
        paths: Image files and directories. By default, the run's pool.
        out: The output directory.
        link: Make symbolic links instead of copies.
        min_precision: Sort only the largest set of images whose expected precision exceeds this value, in (0, 1],
            by a margin. The other images go to `out/_review/`.
        audit: A labeled random sample of the pool. The threshold is then chosen so that `min_precision` holds with
            95% confidence.
        quiet: Suppress progress output.
        source: The current location of the run's source directory, if it has moved.
        overwrite: Replace a manifest.csv that was edited, or that `sort` did not write. An image is never replaced.
        model: For a run that was trained on a custom `nn.Module`, a module of the same architecture.
        device: The device that scores `paths`, such as "cpu" or "cuda". "auto" selects one.

    Returns:
        The number of images for each destination.

    Raises:
        InputError: An argument is invalid, or `audit` cannot certify `min_precision`. Nothing is written.
    """
    if min_precision is not None and not (isinstance(min_precision, Real) and 0 < min_precision <= 1):
        raise InputError(f"min_precision must be a fraction in (0, 1], such as 0.98, got {min_precision!r}.")
    if audit is not None and min_precision is None:
        raise InputError("--audit needs --min-precision. To only estimate the accuracy, use ds3l audit.")
    run = run if isinstance(run, Run) else Run(run)
    input_paths = validate_input_paths(paths)
    settings = pool.relocate_source(run.settings, Path(source).absolute()) if source else run.settings
    return sort_images(
        run,
        settings,
        Path(out),
        paths=input_paths,
        labels={},
        link=link,
        min_precision=min_precision,
        audit=audit,
        overwrite=overwrite,
        model=model,
        device=device,
    )


def sort_images(
    run: Run,
    settings: Settings,
    output_directory: Path,
    *,
    labels: Mapping[str, str],
    paths: Sequence[str] = (),
    link: bool = False,
    min_precision: float | None = None,
    audit: str | Path | None = None,
    overwrite: bool = False,
    model: "nn.Module | None" = None,
    device: str = "auto",
) -> SortResult:
    """Like `sort`, for validated arguments. `labels`, by image id, override destinations but not the threshold."""
    input_paths, classes = list(paths), run.config["classes"]
    check_output_directory(output_directory, classes, settings)
    if not overwrite:
        check_manifest_replaceable(output_directory)
    audited_threshold = None
    if min_precision is not None:
        from ds3l_fast.api import min_precision as selection  # scipy.stats is slow to import

        if audit is None:
            selection.check_calibrated(run)
        else:
            audited_threshold = selection.find_audited_threshold(run, Path(audit), min_precision, bool(input_paths))
    if input_paths:
        files = file_sorter.exclude_output_directory(
            output_directory, input_paths, expand_input_paths(input_paths, logger.info)
        )
        assignments = _assign_new_images(run, files, input_paths, model, device)
    else:
        assignments = _assign_pool_images(run, settings, model, device)
    if min_precision is not None:
        assignments = selection.mark_for_review(assignments, min_precision, audited_threshold)
    assignments = [_apply_label(item, labels[item.id]) if item.id in labels else item for item in assignments]
    if new_classes := {assignment.prediction for assignment in assignments if not assignment.unseen} - set(classes):
        classes = [*classes, *sorted(new_classes)]  # from `labels`, or from corrections in scores.csv
        check_output_directory(output_directory, classes, settings)
    with track_progress("Sorting", len(assignments), "images") as report_progress:
        return file_sorter.sort_files(
            assignments,
            classes,
            output_directory,
            link,
            overwrite=overwrite,
            compute_digests=get_file_digests,
            report_progress=report_progress,
        )


def check_output_directory(output_directory: Path, classes: list[str], settings: Settings) -> None:
    """Raise InputError if the next run on `settings` would read a destination as a subset, even one that is new."""
    if not (locations := pool.find_existing_locations(settings)):
        return
    source = Path(settings.source).resolve()
    names = "", UNSEEN_LABEL, file_sorter.REVIEW_DIRECTORY, *file_sorter.assign_class_directories(classes).values()
    for destination in ((output_directory / name).resolve() for name in names):
        if destination == source:
            raise InputError(f"Sorting into {output_directory} would add to {source}. Choose an --out outside it.")
        top_level_name = destination.relative_to(source).parts[0] if destination.is_relative_to(source) else ""
        for subset, (directory, *_) in locations.items():
            if top_level_name.lower() in SPLIT_DIRECTORY_NAMES[subset]:
                directory = source / top_level_name
            if directory and file_sorter.is_within_directory(destination, directory):
                raise InputError(
                    f"Sorting into {output_directory} would add to the {subset} images in {directory}. "
                    "Choose an --out outside it."
                )


def _apply_label(assignment: FileAssignment, label: str) -> FileAssignment:
    assignment = assignment._replace(confidence=1.0, needs_review=False)
    if label == UNSEEN_LABEL:
        return assignment._replace(unseen=1)
    return assignment._replace(prediction=label, unseen=0, group="")


def _assign_pool_images(run: Run, settings: Settings, module: "nn.Module | None", device: str) -> list[FileAssignment]:
    """Return an assignment for each pool file: its row of scores.csv, or a new prediction if its content is new."""
    pool.check_has_files(run)
    files, missing_ids = locate_pool_files(run, settings)
    if not files:
        raise InputError(
            f"The pool of {run.path} is not in {settings.source}: {missing_ids[0]} does not exist. "
            "Pass its current directory with --source."
        )
    if missing_ids:
        logger.warning(f"Missing pool images, which are not sorted: {len(missing_ids):,}, such as {missing_ids[0]}.")
    assignments = {
        path: FileAssignment(image_id, path, row["prediction"], row["unseen"], row["group"], row["confidence"])
        for image_id, path, row, _ in files
    }
    if changed_ids := {file.path: file.id for file in files if not file.is_verified}:
        logger.warning(
            f"Pool files that changed since training, and are classified again: {len(changed_ids):,}, such as "
            f"{next(iter(changed_ids.values()))}."
        )
        assignments = {path: assignment for path, assignment in assignments.items() if path not in changed_ids}
        for assignment in _assign_changed_images(run, list(changed_ids), module, device):
            path = assignment.original
            assignments[path] = assignment._replace(id=changed_ids[path])
    if skipped_count := run.result["skipped_images"]:
        logger.info(f"The {skipped_count:,} files in {run.path / 'skipped.csv'} were skipped, and are not sorted.")
    return [assignments[file.path] for file in files if file.path in assignments]


def _assign_changed_images(
    run: Run, paths: list[Path], module: "nn.Module | None", device: str
) -> list[FileAssignment]:
    files = list(map(str, paths))
    try:
        return _assign_new_images(run, files, files, module, device)
    except NoReadableImageError:  # each file has been reported, and the rest of the pool can be sorted
        return []


def _assign_new_images(
    run: Run, files: Iterable[str], input_paths: list[str], module: "nn.Module | None", device: str
) -> list[FileAssignment]:
    """Classify `files`. A rejected image joins the cluster of its nearest rejected pool image."""
    # Deferred, since sorting the pool does not need the model.
    from ds3l_fast.analysis.similarity import find_nearest_indices, normalize_rows
    from ds3l_fast.api.predict import predict_with_drift_check
    from ds3l_fast.inference.predictor import MAX_SMALL_BATCH_FILES, load_predictor

    files = list(dict.fromkeys(files))
    predictor = load_predictor(run, module, device, is_small_batch=len(files) <= MAX_SMALL_BATCH_FILES)
    member_clusters, member_embeddings = _read_cluster_members(run)
    member_embeddings = normalize_rows(member_embeddings) if member_clusters else member_embeddings
    assignments: list[FileAssignment] = []
    with track_progress("Classifying", len(files), "images") as report_progress:
        for predictions, embedding in predict_with_drift_check(run, predictor, files, input_paths):
            clusters = [""] * len(predictions)
            if member_clusters and (rejected := [index for index, row in enumerate(predictions) if row.unseen]):
                nearest = find_nearest_indices(embedding[rejected].astype(np.float32), member_embeddings, 1)[:, 0]
                for index, member in zip(rejected, nearest, strict=True):
                    clusters[index] = member_clusters[member]
            assignments += [
                FileAssignment(row.id, Path(row.id).absolute(), row.prediction, row.unseen, cluster, row.confidence)
                for row, cluster in zip(predictions, clusters, strict=True)
            ]
            report_progress(len(assignments))
    return assignments


def _read_cluster_members(run: Run) -> tuple[list[str], np.ndarray]:
    """Return the cluster name and the embedding [members, dimensions] of each pool image that is in a cluster."""
    if not pool.has_embedding_table(run):
        return [], np.empty((0, 0))
    table, cluster_by_id = run.embedding_table, {row["id"]: row["group"] for row in run.scores() if row["group"]}
    rows = [row for row, image_id in enumerate(table.ids) if image_id in cluster_by_id]
    return [cluster_by_id[table.ids[row]] for row in rows], table.embedding[rows]
