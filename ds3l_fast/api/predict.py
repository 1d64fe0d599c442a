"""`predict`: classifies image files, and rejects those of unseen classes."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

from ds3l_fast.analysis.drift import DriftMonitor
from ds3l_fast.api.label_studio_output import LabelStudioOutput, is_label_studio_format
from ds3l_fast.api.prediction_output import PredictionOutput
from ds3l_fast.core.cache import trim_cache
from ds3l_fast.core.formatting import format_count
from ds3l_fast.core.logging import iterate_in_log_scope, log_scope, logger, use_log_scope
from ds3l_fast.inference.predictor import MAX_SMALL_BATCH_FILES, load_predictor
from ds3l_fast.labels.label_studio import Task
from ds3l_fast.runs.pool_reference import read_pool_reference
from ds3l_fast.runs.run import Run
from ds3l_fast.standalone.errors import InputError, NoReadableImageError
from ds3l_fast.standalone.listing import expand_input_paths, validate_input_paths
from ds3l_fast.standalone.predict_loop import PredictionBatch, Predictor, predict_batches
from ds3l_fast.standalone.predictions import Prediction

if TYPE_CHECKING:
    from torch import nn


def predict(
    run: Run | str | Path,
    paths: str | Path | Iterable[str | Path],
    out: str | Path | None = None,
    *,
    model: "nn.Module | None" = None,
    device: str = "auto",
    format: str | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> list[Prediction] | int:
    """Classify image files, and reject those of unseen classes.

    Unreadable files are skipped. A warning is logged if the images are distributed unlike the run's pool.

    Args:
        run: A finished run, or its directory.
        paths: Image files, and directories that are searched recursively.
        out: A .csv, .json or .jsonl file for the predictions. They are then streamed, not held in memory.
        model: For a run that was trained on a custom `nn.Module`, a module of the same architecture.
        device: The device that runs the model, such as "cpu" or "cuda". "auto" selects one.
        format: "label-studio" writes tasks with pre-annotations to `out`, a .json file, and their labeling interface
            next to it as .xml.
        overwrite: Replace `out` even if it was edited, or `predict` did not write it.
        quiet: Suppress notices and warnings.

    Returns:
        One `Prediction` per readable image or, with `out`, their number.

    Raises:
        InputError: `paths` contains no readable image, or `out` would be overwritten.
    """
    if is_label_studio_format(format):
        task_output, run = LabelStudioOutput(out, overwrite), run if isinstance(run, Run) else Run(run)
        paths = validate_input_paths(paths)
        rows = stream_predictions(run, paths, model=model, device=device, quiet=quiet)
        tasks = (Task(Path(row.id), row.outcome, row.confidence) for row in rows)
        with log_scope(quiet=quiet):
            return task_output.write_tasks(tasks, run.config["classes"], map(Path, paths))
    output = None if out is None else PredictionOutput(out, overwrite)
    rows = stream_predictions(run, paths, model=model, device=device, quiet=quiet)
    with log_scope(quiet=quiet):
        return output.write_rows(rows) if output else list(rows)


@use_log_scope
def stream_predictions(
    run: Run | str | Path,
    paths: str | Path | Iterable[str | Path],
    *,
    model: "nn.Module | None" = None,
    device: str = "auto",
    quiet: bool = False,
) -> Iterator[Prediction]:
    """Return an iterator that computes the rows of `predict` lazily. The arguments are those of `predict`."""
    if hasattr(paths, "__dlpack__"):  # a tensor or an array
        raise InputError(
            f"paths must be files or directories, got {type(paths).__name__}. "
            "For tensors, call the model that Run.load() returns."
        )
    input_paths = validate_input_paths(paths)
    files = iter(expand_input_paths(input_paths, logger.info))
    leading_files = list(islice(files, MAX_SMALL_BATCH_FILES + 1))
    run = run if isinstance(run, Run) else Run(run)
    is_small_batch, files = len(leading_files) <= MAX_SMALL_BATCH_FILES, chain(leading_files, files)
    predictor = load_predictor(run, model, device, is_small_batch)
    if is_small_batch:
        return _flatten_batches(predict_with_drift_check(run, predictor, files, input_paths))
    from ds3l_fast.inference.stored_predictions import StoredPredictions  # imports torch

    stored = StoredPredictions(predictor, read_pool_reference(run).pool_outputs)
    new_files = stored.filter_new_files(files)
    batches = predict_with_drift_check(run, predictor, new_files, input_paths, allows_empty=lambda: stored.count > 0)
    return stored.merge_rows(_flatten_batches(batches))


def _flatten_batches(batches: Iterator[PredictionBatch]) -> Iterator[Prediction]:
    return (row for batch in iterate_in_log_scope(batches) for row in batch.predictions)


def predict_with_drift_check(
    run: Run,
    predictor: Predictor,
    files: Iterable[str],
    input_paths: list[str],
    allows_empty: Callable[[], bool] = lambda: False,
) -> Iterator[PredictionBatch]:
    """Yield predictions for `files`, and warn at the end if they look unlike the pool of `run`.

    A pool image of `run` gets its row of scores.csv. `files` were expanded from `input_paths`. If none is
    readable, that is an error unless `allows_empty` then returns true.
    """
    reference = read_pool_reference(run)
    monitor = reference.drift and DriftMonitor(reference.drift)
    skipped_count = 0

    def report_skipped(message: str) -> None:
        nonlocal skipped_count
        skipped_count += 1
        logger.info(message)

    observe_new_images = monitor.update if monitor else None
    try:
        yield from predict_batches(
            predictor, files, input_paths, reference.pool_outputs, report_skipped, observe_new_images
        )
    except NoReadableImageError:
        if not allows_empty():
            raise
    trim_cache()
    if skipped_count:
        logger.warning(f"Skipped {format_count(skipped_count, 'unreadable image')}.")
    if monitor and (difference := monitor.describe_drift()):
        logger.warning(
            f"These images look unlike the pool that the run was trained on: {difference}. They may show a new class "
            "or new conditions, so their confidence is unreliable. Add them to the pool, and train again."
        )
