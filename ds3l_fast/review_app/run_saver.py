"""Trains a new run on the current labels, and sorts it into directories, as one background task at a time."""

import secrets
import threading
from collections.abc import Callable, Mapping
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from ds3l_fast.api.sort import sort_images
from ds3l_fast.api.train import train
from ds3l_fast.core.formatting import format_count
from ds3l_fast.core.labels import UNLABELED
from ds3l_fast.core.logging import collect_nested_warnings, is_quiet, log_scope, logger
from ds3l_fast.core.settings import Settings
from ds3l_fast.runs.directory import DEFAULT_RUNS_DIRECTORY
from ds3l_fast.runs.pool import escape_id, get_outcome
from ds3l_fast.runs.run import Run
from ds3l_fast.standalone.errors import InputError, summarize_error
from ds3l_fast.standalone.listing import UNSEEN_LABEL

MAX_LISTED_IMAGES = 100  # in the details of a notice
Exclusions = Mapping[str, list[str]]  # the excluded classes, by image id


class TaskStatus(NamedTuple):
    is_running: bool = False
    has_failed: bool = False
    message: str = ""


class SortRequest(NamedTuple):
    directory: Path
    labels: Mapping[str, str]  # by image id: labels that override the run's predictions, and are not trained on
    min_precision: float | None = None
    write_audit_sheet: Callable[[Path], None] | None = None  # with `min_precision`: certify it on this sample


class RunOrigin(NamedTuple):
    """The run that a review starts from. For a directory of images, `path` is where its first run will be written."""

    path: Path
    settings: Settings
    classes: list[str]


class RunSaver:
    """Tracks the latest run of a review, and runs the task that replaces or sorts it.

    Args:
        run: The run that is being reviewed, which is never modified. None for a directory of images.
        settings: The settings of the review.
        ids: The images on the page, which may include some that were added after `run` was trained.
        table: The label table, if `settings` do not read it.
    """

    def __init__(self, run: Run | None, settings: Settings, ids: list[str], table: Path | None) -> None:
        self._original_run, self._ids, self._table = run, set(ids), table
        default_path = (
            DEFAULT_RUNS_DIRECTORY.absolute() / f"{Path(settings.source).name}-{datetime.now():%Y%m%d-%H%M%S}"
        )
        self.origin = (
            RunOrigin(run.path, settings, run.config["classes"]) if run else RunOrigin(default_path, settings, [])
        )
        self.latest_run: Run | None = None
        self._training_labels: dict[str, str] = {}
        self._training_exclusions: Exclusions = {}
        self._has_every_image = False
        self._image_version = self._training_image_version = 0  # increases when an id may refer to other pixels
        self._quiet = is_quiet()  # the worker thread does not inherit the log scope
        self.status = TaskStatus()
        self._notices: list[dict[str, Any]] = []
        self._worker: threading.Thread | None = None
        if run:
            self._set_latest_run(run)

    def replace_ids(self, ids: list[str], has_modified_images: bool) -> None:
        """Replace the page's images. `has_modified_images` tells whether an id may now refer to other pixels."""
        self._ids = set(ids)
        run_ids = set(self.latest_run.embedding_table.ids) if self.latest_run else None
        self._has_every_image = self._ids == run_ids
        self._image_version += has_modified_images

    def check_exclusions(self, exclusions: Exclusions) -> None:
        """Record whether the original run applied `exclusions`. A run does not store them, so its outcomes tell."""
        if exclusions and self._original_run:
            outcomes = {row["id"]: get_outcome(row) for row in self._original_run.scores()}
            self._training_exclusions = {
                image_id: classes
                for image_id, classes in exclusions.items()
                if image_id in self._training_labels or outcomes.get(escape_id(image_id)) not in classes
            }

    def is_up_to_date(self, labels_by_id: dict[str, str], exclusions: Exclusions) -> bool:
        """Return whether `latest_run` was trained on exactly `labels_by_id`, `exclusions` and the page's images."""
        return (
            self._has_every_image
            and self._image_version == self._training_image_version
            and labels_by_id == self._training_labels
            and exclusions == self._training_exclusions
        )

    def get_notices(self) -> list[dict[str, Any]]:
        """Return the result and the warnings of the last task. They stay until dismissed, or until the next task."""
        return self._notices

    def dismiss_notice(self, notice_id: str) -> None:
        self._notices = [notice for notice in self._notices if notice["id"] != notice_id]

    def start_task(self, run_directory: Path | None, sort_request: SortRequest | None, exclusions: Exclusions) -> None:
        """Train into `run_directory`, then sort the latest run as `sort_request` specifies. None skips that step."""
        if self.status.is_running:
            raise InputError("Wait for the task that is running.")
        self.status, self._notices = TaskStatus(is_running=True, message="Starting"), []
        self._worker = threading.Thread(
            target=self._run_task, args=(run_directory, sort_request, exclusions), name="save", daemon=True
        )
        self._worker.start()

    def wait_for_task(self, timeout: float | None = None) -> None:
        if self._worker:
            self._worker.join(timeout)

    def _run_task(self, run_directory: Path | None, sort_request: SortRequest | None, exclusions: Exclusions) -> None:
        summary, omitted_images, image_version = "", [], self._image_version
        with collect_nested_warnings() as warnings:
            try:
                if run_directory:
                    self.status = TaskStatus(is_running=True, message=f"Training {run_directory}")
                    self._set_latest_run(self._train_run(run_directory))
                    self._training_exclusions, self._training_image_version = exclusions, image_version
                    summary = f"Saved the run {run_directory}. "
                omitted_images = self._list_omitted_images()
                if sort_request:
                    self.status = TaskStatus(is_running=True, message=f"Copying images to {sort_request.directory}")
                    summary += self._sort_latest_run(sort_request)
                status = TaskStatus(message=summary.strip())
            except Exception as error:  # this thread has no caller, so a notice reports the error
                step = "Saving" if run_directory and not summary else "Sorting"
                status = TaskStatus(has_failed=True, message=f"{summary}{step} failed: {summarize_error(error)}")
        self._notices = [_build_notice("error" if status.has_failed else "success", status.message)]
        if omitted_images:
            text = f"Left out because of a missing or unusable file: {format_count(len(omitted_images), 'image')}."
            self._notices.append(_build_notice("warning", text, omitted_images[:MAX_LISTED_IMAGES]))
        self._notices += [_build_notice("warning", warning) for warning in dict.fromkeys(warnings)]
        self.status = status
        with log_scope(self._quiet):
            logger.info(status.message)

    def _train_run(self, run_directory: Path) -> Run:
        path, settings, _ = self.origin
        options: dict[str, Any] = (
            {"config": path / "config.json"} if self._original_run else {"source": settings.source}
        )
        if self._table and self._table.exists():  # it is created with its first label
            options["labeled"] = self._table
        # The page has its own notice for lost labels.
        return train(out=run_directory, device=settings.device, lost_labels="warn", quiet=True, **options)

    def _sort_latest_run(self, request: SortRequest) -> str:
        with TemporaryDirectory() as directory, log_scope(quiet=True):
            sheet = None
            if request.write_audit_sheet:
                request.write_audit_sheet(sheet := Path(directory, "audit-sample.csv"))
            run, min_precision = self.latest_run, request.min_precision
            assert run is not None
            result = sort_images(
                run, run.settings, request.directory, labels=request.labels, min_precision=min_precision, audit=sheet
            )
            return str(result)

    def _list_omitted_images(self) -> list[str]:
        """Return "<id>: <reason>" for each file that the latest run skipped, and for each image that it lacks."""
        run = self.latest_run
        assert run is not None
        reasons = {escape_id(image_id): "missing" for image_id in sorted(self._ids - set(run.embedding_table.ids))}
        if run.result["skipped_images"]:
            reasons |= {row["id"]: row["reason"] for row in run.scores("skipped.csv")}
        return [f"{image_id}: {reason}" for image_id, reason in reasons.items()]

    def _set_latest_run(self, run: Run) -> None:
        table, classes = run.embedding_table, run.config["classes"]
        self._training_labels = {
            table.ids[row]: classes[table.labels[row]] if table.labels[row] >= 0 else UNSEEN_LABEL
            for row in np.flatnonzero(table.labels != UNLABELED)
        }
        # The page of an iterative run keeps the images whose files are missing, and no new run can have those.
        is_retrained = run is not self._original_run and run.settings.solver_traits.is_iterative
        self._has_every_image = is_retrained or self._ids == set(table.ids)
        self.latest_run = run


def _build_notice(severity: str, text: str, details: list[str] | None = None) -> dict[str, Any]:
    notice_id = secrets.token_hex(8)
    return {"id": notice_id, "severity": severity, "text": text, "details": details, "dismiss_route": "dismiss_task"}
