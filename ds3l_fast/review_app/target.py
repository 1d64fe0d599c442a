"""Resolves the argument of `review`, a run or a directory of images, and opens a session on it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ds3l_fast.core.formatting import quote_path
from ds3l_fast.core.logging import logger
from ds3l_fast.core.settings import CUSTOM_MODULE, Settings
from ds3l_fast.data.label_recovery import find_default_table, recreate_deleted_table
from ds3l_fast.data.source_layout import SourceLayout, scan_source_layout
from ds3l_fast.labels.table_editor import lock_label_table
from ds3l_fast.review_app.dataset import build_label_store, load_embedding_dataset
from ds3l_fast.review_app.loader import SourceLoader
from ds3l_fast.review_app.run_saver import RunSaver
from ds3l_fast.review_app.session import ReviewSession
from ds3l_fast.review_app.startup_relocation import relocate_recorded_labels
from ds3l_fast.review_app.watcher import SourceWatcher
from ds3l_fast.runs.config import normalize_options
from ds3l_fast.runs.pool import has_directory_source
from ds3l_fast.runs.run import Run
from ds3l_fast.solvers import presets
from ds3l_fast.standalone.errors import InputError


class ReviewTarget(NamedTuple):
    run: Run | None  # None for a directory of images
    settings: Settings
    layout: SourceLayout
    table: Path
    loader: SourceLoader | None  # None for a run of the iterative solver, whose saved embeddings are used
    notices: list[dict[str, Any]]


@contextmanager
def lock_review_target(path: Run | str | Path, labels: str | Path | None, device: str | None) -> Iterator[ReviewTarget]:
    """Validate the arguments of `review`, and hold the lock on the label table. No image is decoded."""
    run = None
    if not isinstance(path, Run) and Path(path).is_dir() and not Path(path, "config.json").exists():
        settings = presets.resolve_settings(normalize_options({"source": Path(path), "device": device}))
    else:
        _check_reviewable(run := path if isinstance(path, Run) else Run(path))
        settings = replace(run.settings, device=device or ("cpu" if run.settings.device == "cpu" else "auto"))
    recreate_deleted_table(settings)
    table = Path(os.path.abspath(Path(labels).expanduser() if labels else find_default_table(settings)))  # noqa: PTH100
    with lock_label_table(table):
        notices = relocate_recorded_labels(settings, table)
        layout = scan_source_layout(settings)
        loader = SourceLoader(settings, layout) if settings.solver_traits.uses_multilayer_features else None
        yield ReviewTarget(run, settings, layout, table, loader, notices)


@contextmanager
def start_session(target: ReviewTarget) -> Iterator[ReviewSession]:
    """Read the first images of `target`, and yield a session to which a background thread adds the others."""
    run, settings, layout, table, loader, notices = target
    if loader:
        loader.read_first_stage(run.embedding_table.ids if run else ())
        dataset, layout = loader.load_dataset()
    else:
        assert run is not None
        dataset = load_embedding_dataset(run, settings)
    store = build_label_store(settings, layout, dataset.ids, table)
    saver = RunSaver(run, settings, dataset.ids, None if store.is_read_by_run else table)
    session = ReviewSession(Path(settings.source), dataset, store, saver)
    session.notice_providers.append(lambda: notices)
    logger.info(f"Labels are written to {table}.")
    with ExitStack() as stack:
        stack.callback(session.scheduler.close)
        if loader:
            session.watcher = SourceWatcher(session, loader, dataset, None if run else session.start_initial_save)
            stack.callback(session.watcher.close)
        yield session


def _check_reviewable(run: Run) -> None:
    source = run.settings.source
    if not has_directory_source(run):
        raise InputError(f"{run.path} was trained on {source}, which has no image files. Review a run on a directory.")
    if run.settings.is_benchmark:
        raise InputError(
            f"{run.path} draws its labels from class directories (seen_classes), so they cannot be edited."
        )
    if run.settings.model == CUSTOM_MODULE:
        raise InputError(f"{run.path} was trained on a custom module, which the page cannot train again.")
    if not Path(source).is_dir():
        raise InputError(
            f"The images of {run.path} were in {source}, which no longer exists. If they have moved, "
            f"review a new run: ds3l train NEW_SOURCE --config {quote_path(run.path / 'config.json')}"
        )
    _ = run.embedding_table  # raises for an unfinished or damaged run, before any image is read
