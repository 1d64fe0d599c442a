"""Updates a review session in the background: with the unread images, and then with every change to the source."""

import secrets
import threading
import time
from collections.abc import Callable
from typing import Any

from ds3l_fast.core.logging import log_scope
from ds3l_fast.review_app.dataset import ReviewDataset
from ds3l_fast.review_app.loader import SourceLoader
from ds3l_fast.review_app.new_batch import NewBatch
from ds3l_fast.review_app.relocation import LabelRelocator
from ds3l_fast.review_app.row_order import DatasetChanges, compare_datasets, preserve_rows
from ds3l_fast.review_app.session import ReviewSession
from ds3l_fast.standalone.errors import summarize_error

POLL_INTERVAL_SECONDS = 2.0
MAX_POLL_DUTY_CYCLE = 0.03  # a large source is polled less often, so that listing it takes this fraction of the time
MIN_BATCH_SIZE = 30  # fewer added images are tested together with later ones
MAX_LISTED_IMAGES = 100  # in the details of a notice


class SourceWatcher:
    """Polls the source in a thread, since file system events do not work on network drives.

    Args:
        session: The session to update.
        loader: The loader that `dataset` came from.
        dataset: The session's current dataset.
        on_initial_read: For a source that has no run yet: called once all of its initial images are in `session`.
    """

    def __init__(
        self,
        session: ReviewSession,
        loader: SourceLoader,
        dataset: ReviewDataset,
        on_initial_read: Callable[[], None] | None = None,
    ) -> None:
        self._session, self._loader, self._on_initial_read = session, loader, on_initial_read
        self._digests = self._get_digests(dataset)  # of the session's images, in the order of their rows
        self._relocator = LabelRelocator(loader, self._digests)
        self._batch: NewBatch | None = None  # the one that added images join
        self.announced_batch: NewBatch | None = None  # the latest one that is unlike the pool
        self._batch_count, self._is_outdated, self._scan_seconds = 0, False, 0.0
        self._notices: dict[str, dict[str, Any]] = {}
        self._update_lock = threading.Lock()
        session.notice_providers.append(lambda: list(self._notices.values()))
        self._thread = threading.Thread(target=self._poll_source, name="watch", daemon=True)
        self._thread.start()

    @property
    def progress(self) -> dict[str, Any] | None:
        return self._loader.progress

    def close(self) -> None:
        self._loader.stop_event.set()
        self._thread.join()

    def update_session(self) -> None:
        """Block until the session has all current files of the source. A failure becomes a notice."""
        with self._update_lock, log_scope(quiet=True):
            try:
                self._read_changes()
                self._set_notice("error", None)
            except Exception as error:  # the page keeps its images, and the next poll tries again
                text = f"Changes to the images cannot be loaded: {summarize_error(error)}"
                self._set_notice("error", {"id": text, "severity": "error", "text": text})
                self._loader.progress = None

    def _poll_source(self) -> None:
        interval = 0.0
        while not self._loader.stop_event.wait(interval):
            start_time = time.monotonic()
            self.update_session()
            idle_seconds = time.monotonic() - start_time if "error" in self._notices else self._scan_seconds
            interval = max(POLL_INTERVAL_SECONDS, min(idle_seconds / MAX_POLL_DUTY_CYCLE, 60))

    def _read_changes(self) -> None:
        loader, has_changed, previous_digests = self._loader, False, self._digests
        while not loader.stop_event.is_set():
            start_time = time.monotonic()
            self._is_outdated |= loader.scan_files() or loader.has_pending_files
            self._scan_seconds = time.monotonic() - start_time
            if not self._is_outdated:
                break
            loader.read_stage()
            if loader.stop_event.is_set():
                return
            self._session.update_store(self._relocator.relocate_labels)
            self._replace_dataset()
            self._is_outdated, has_changed = False, True
        loader.reset_progress()
        self._set_notice("unreadable", _build_unreadable_notice(loader.errors))
        if self._digests is not previous_digests and not self._on_initial_read:
            self._set_notice("changes", _build_change_notice(compare_datasets(previous_digests, self._digests)))
        if self._on_initial_read and not loader.stop_event.is_set():
            callback, self._on_initial_read = self._on_initial_read, None
            callback()
        if self._batch and not has_changed and (self._batch.difference or len(self._batch.ids) >= MIN_BATCH_SIZE):
            self._batch = None  # its last image has arrived

    def _replace_dataset(self) -> None:
        dataset, layout = self._loader.load_dataset()
        changes = compare_datasets(self._digests, self._get_digests(dataset))
        if not any(changes):
            return
        if changes.added and not (self._batch or self._on_initial_read):
            self._batch_count += 1
            self._batch = NewBatch(str(self._batch_count), *self._session.fitter.get_last_full_fit())
        if batch := self._batch:
            batch.add_images(dataset, changes.added)
            self.announced_batch = batch if batch.difference else self.announced_batch
        dataset = preserve_rows(dataset, list(self._digests), changes)
        self._session.replace_dataset(dataset, layout, changes)
        self._digests = self._get_digests(dataset)
        if batch and batch.difference:
            self._set_notice("batch", batch.build_notice())

    def _get_digests(self, dataset: ReviewDataset) -> dict[str, bytes]:
        """A file that appeared after the last scan has no digest yet, so its id stands in for one."""
        return {image_id: self._loader.digests.get(image_id) or ascii(image_id).encode() for image_id in dataset.ids}

    def _set_notice(self, key: str, notice: dict[str, Any] | None) -> None:
        notices = {name: value for name, value in self._notices.items() if name != key}
        self._notices = notices | ({key: notice} if notice else {})


def _build_change_notice(changes: DatasetChanges) -> dict[str, Any]:
    counts = ", ".join(f"{len(ids):,} {name}" for name, ids in changes._asdict().items() if ids)
    details = [f"{previous_id}: moved to {image_id}" for previous_id, image_id in changes.moved.items()]
    for name in "removed", "modified", "added":
        details += [f"{image_id}: {name}" for image_id in getattr(changes, name)[:MAX_LISTED_IMAGES]]
    text = f"The images have changed: {counts}."
    return {"id": secrets.token_hex(8), "severity": "info", "text": text, "details": details[:MAX_LISTED_IMAGES]}


def _build_unreadable_notice(errors: dict[str, str]) -> dict[str, Any] | None:
    details = [f"{image_id}: {reason}" for image_id, reason in sorted(errors.items())[:MAX_LISTED_IMAGES]]
    text = f"Files that cannot be read, and are not shown: {len(errors):,}."
    return {"id": text, "severity": "warning", "text": text, "details": details} if errors else None
