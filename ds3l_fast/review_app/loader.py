"""Reads a source directory in stages, so that the page need not wait for the last image, and detects changes to it."""

import time
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from threading import Event
from typing import Any

import torch

from ds3l_fast.core.device import resolve_device
from ds3l_fast.core.fallbacks import FallbackLog
from ds3l_fast.core.logging import log_scope
from ds3l_fast.core.settings import Settings
from ds3l_fast.data.decode_options import get_decode_options
from ds3l_fast.data.image_reader import ImageReader
from ds3l_fast.data.source_layout import SourceLayout, find_split_locations, scan_source_layout
from ds3l_fast.labels.path_matching import get_relative_id
from ds3l_fast.models.feature_extractor import FeatureExtractor
from ds3l_fast.review_app.dataset import ReviewDataset, load_feature_dataset
from ds3l_fast.standalone.files import compute_digest
from ds3l_fast.standalone.listing import iter_image_files

# A stage reads at least this many files, for at least this long. It also at least doubles the number of known files,
# which bounds the total cost of the fits after all stages.
MIN_STAGE_SIZE, MIN_STAGE_SECONDS = 160, 2.0
MIN_CHUNK_SIZE, MAX_CHUNK_SIZE, CHUNK_SECONDS = 16, 512, 0.5  # the progress is updated after each chunk
FileSignature = tuple[int, int, int]  # the size in bytes, the modification time in nanoseconds, and the inode


class SourceLoader:
    """Tracks which image files of the source in `settings` have been read. One thread at a time may call its methods.

    Attributes:
        digests: The pixel digest of each existing, readable file that has been read, by image id.
        errors: The reason why a file cannot be read, by image id.
        progress: The page's `progress` while files are being read, and otherwise None.
        stop_event: Makes `read_stage` return early.
    """

    def __init__(self, settings: Settings, layout: SourceLayout) -> None:
        self._settings, self._root, self._layout = settings, Path(settings.source), layout
        self._extractor = FeatureExtractor(settings, resolve_device(settings.device), FallbackLog(strict=False))
        self.digests: dict[str, bytes] = {}
        self.errors: dict[str, str] = {}
        self.progress: dict[str, Any] | None = None
        self.stop_event = Event()
        self._signatures: dict[str, FileSignature] = {}
        self._directories: dict[str, Path] = {}  # by subset
        self._pending_ids: deque[str] = deque()
        self._move_candidate_count = 0  # the pending files that have the size of a removed one
        self._read_count = 0  # since `progress` was last None

    @property
    def has_pending_files(self) -> bool:
        return bool(self._pending_ids)

    def has_file(self, image_id: str) -> bool:
        """Return whether the last scan found `image_id`."""
        return image_id in self._signatures

    def is_in_labeled_subset(self, image_id: str) -> bool:
        """Return whether `image_id` is under the directory of the labeled, validation or test images."""
        file = self._root / image_id
        return any(file.is_relative_to(path) for subset, path in self._directories.items() if subset != "unlabeled")

    def scan_files(self) -> bool:
        """Queue the new and modified files, and forget the removed ones. Return whether there were any of these."""
        locations = find_split_locations(self._settings)
        self._directories = {subset: location.directory for subset, location in locations.items() if location.directory}
        previous, self._signatures = self._signatures, dict(self._iter_signatures())
        if previous == self._signatures:
            return False
        removed_sizes = set()
        for image_id, signature in previous.items():
            if self._signatures.get(image_id) != signature:
                self.digests.pop(image_id, None)
                self.errors.pop(image_id, None)
                removed_sizes.add(signature[0])

        unread_ids = self._signatures.keys() - self.digests.keys() - self.errors.keys()
        move_candidates = {image_id for image_id in unread_ids if self._signatures[image_id][0] in removed_sizes}
        # The order of a hash makes every stage a random sample, and is the same after a restart.
        other_ids = sorted(unread_ids - move_candidates, key=compute_digest)
        self._pending_ids, self._move_candidate_count = deque([*move_candidates, *other_ids]), len(move_candidates)
        return True

    def read_first_stage(self, run_ids: Collection[str] = ()) -> None:
        """Read the labeled images, and those of `run_ids` that still exist or else a sample of the pool."""
        self.scan_files()
        pool_ids = {get_relative_id(file, self._root) for file in self._layout.pool}
        required_ids = {*run_ids, *(get_relative_id(file, self._root) for file in self._iter_labeled_files())}
        self._pending_ids = deque(sorted(self._pending_ids, key=lambda image_id: image_id not in required_ids))
        self._read_files(len(required_ids & self._signatures.keys()), 0)
        if not pool_ids & self.digests.keys() & set(run_ids):
            self.read_stage()
        while self._pending_ids and not pool_ids & self.digests.keys():
            self.read_stage()

    def read_stage(self) -> None:
        """Cache the features of the next pending files."""
        self._read_files(max(MIN_STAGE_SIZE, len(self.digests), self._move_candidate_count), MIN_STAGE_SECONDS)

    def load_dataset(self) -> tuple[ReviewDataset, SourceLayout]:
        """Return what `train` would load if the source had no pending files, and the layout of the whole source."""
        self._layout = layout = scan_source_layout(self._settings)
        pool = [
            file
            for file in layout.pool
            if file in layout.pool_labels or get_relative_id(file, self._root) in self.digests
        ]
        with torch.random.fork_rng([]):
            return load_feature_dataset(self._settings, replace(layout, pool=pool), self._extractor), layout

    def reset_progress(self) -> None:
        if not self._pending_ids:
            self.progress, self._read_count = None, 0

    def _read_files(self, min_count: int, min_seconds: float) -> None:
        """Read `min_count` pending files, and then more until `min_seconds` have passed."""
        end_count, end_time, chunk_size = self._read_count + min_count, time.monotonic() + min_seconds, MIN_CHUNK_SIZE
        while self._pending_ids and not self.stop_event.is_set():
            self._update_progress()
            remaining_count, start_time = end_count - self._read_count, time.monotonic()
            if remaining_count <= 0 and start_time >= end_time:
                return
            count = min(chunk_size, len(self._pending_ids), remaining_count if remaining_count > 0 else chunk_size)
            self._read_chunk([self._pending_ids[index] for index in range(count)])
            rate = count / max(time.monotonic() - start_time, 1e-3)
            chunk_size = min(max(round(rate * CHUNK_SECONDS), MIN_CHUNK_SIZE), MAX_CHUNK_SIZE)
            self._update_progress()

    def _read_chunk(self, ids: list[str]) -> None:
        """Read `ids`, which are at the front of the queue. They stay queued if this raises."""
        files, settings = [self._root / image_id for image_id in ids], self._settings
        reader = ImageReader(
            files, settings.image_size, self._extractor.cache_features, options=get_decode_options(settings)
        )
        with torch.random.fork_rng([]), log_scope(quiet=self._read_count > 0):  # the first chunk may download weights
            reader.read_files(range(len(files)))
        for row, image_id in enumerate(ids):
            self._pending_ids.popleft()
            if row in reader.errors:
                self.errors[image_id] = reader.errors[row]
            else:
                self.digests[image_id] = reader.digests[row].tobytes()
        self._read_count += len(ids)

    def _update_progress(self) -> None:
        total = self._read_count + len(self._pending_ids)
        self.progress = {"description": "Reading images", "done": self._read_count, "total": total}

    def _iter_labeled_files(self) -> Iterator[Path]:
        for labels in (*self._layout.labels.values(), self._layout.pool_labels):
            yield from labels

    def _iter_signatures(self) -> Iterator[tuple[str, FileSignature]]:
        """A table can label a file outside every subset directory, so labeled files are listed too."""
        file_lists = [*map(iter_image_files, self._directories.values()), self._iter_labeled_files()]
        for file in (file for files in file_lists for file in files):
            with suppress(OSError):  # a broken link, or a file that was removed just now
                stat = file.stat()
                yield get_relative_id(file, self._root), (stat.st_size, stat.st_mtime_ns, stat.st_ino)
