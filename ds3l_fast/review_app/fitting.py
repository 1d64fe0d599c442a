"""Refits the closed-form solver in background threads, so that labeling never waits for a fit."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ds3l_fast.core.labels import UNLABELED, UNSEEN
from ds3l_fast.labels.annotations import ReviewAnnotations
from ds3l_fast.labels.store import RowLabels, list_classes
from ds3l_fast.review_app.dataset import ReviewDataset
from ds3l_fast.review_app.row_order import reorder_result
from ds3l_fast.review_app.snapshot import FitSnapshot
from ds3l_fast.solvers.closed_form.fitting import ClosedFormOptions, ClosedFormResult, fit, refit
from ds3l_fast.standalone.errors import summarize_error

FULL_FIT_DEBOUNCE_SECONDS = 3.0
FitFunction = Callable[[RowLabels], FitSnapshot]
FitRequest = tuple[int, RowLabels, tuple[FitFunction, FitFunction]]  # the id, and the incremental and full fit


class ReviewFitter:
    """Fits the features of one dataset to any labels."""

    def __init__(self, dataset: ReviewDataset, annotations: ReviewAnnotations) -> None:
        self._dataset, self._annotations = dataset, annotations

    def run_full_fit(self, labels: RowLabels) -> FitSnapshot:
        """Fit exactly as `train` would."""
        result = fit(self._dataset.features, *(arguments := self._build_fit_arguments(labels)))
        self._full_result, self._is_unlabeled = result, arguments[0] == UNLABELED
        return self._build_snapshot(result, labels)

    def run_incremental_fit(self, labels: RowLabels) -> FitSnapshot:
        """Approximate a full fit by reusing the metric and kNN graph of the last one, which depend on its labels."""
        result = refit(self._full_result.embedding_index, *self._build_fit_arguments(labels))
        return self._build_snapshot(result, labels)

    def get_last_full_fit(self) -> tuple[ClosedFormResult, Tensor]:
        """Return the result, in the order of the features, and the mask of its unlabeled rows."""
        return self._full_result, self._is_unlabeled

    def _build_fit_arguments(self, labels: RowLabels) -> tuple[Tensor, int, ClosedFormOptions]:
        classes, options = list_classes(labels), self._dataset.options
        if options.validation is not None:
            validation_labels = _encode_class_names(self._dataset.validation_labels, classes)
            options = replace(options, validation=options.validation._replace(labels=validation_labels))
        encoded, indices = self._encode_row_labels(labels), self._dataset.feature_indices
        return encoded if indices is None else encoded[indices.argsort()], len(classes), options

    def _encode_row_labels(self, labels: RowLabels) -> Tensor:
        encoded = torch.full((len(self._dataset.in_pool),), UNLABELED)
        encoded[list(labels)] = _encode_class_names(list(labels.values()), list_classes(labels))
        return encoded

    def _build_snapshot(self, result: ClosedFormResult, labels: RowLabels) -> FitSnapshot:
        classes = list_classes(labels)
        if self._dataset.feature_indices is not None:
            result = reorder_result(result, self._dataset.feature_indices)
        exclusions = self._annotations.encode_exclusions(self._dataset.ids, classes)
        return FitSnapshot(result, classes, self._encode_row_labels(labels).numpy(), self._dataset.in_pool, exclusions)


def _encode_class_names(names: list[str], classes: list[str]) -> Tensor:
    class_indices = {name: index for index, name in enumerate(classes)}
    return torch.tensor([class_indices.get(name, UNSEEN) for name in names], dtype=torch.long)


class RefitScheduler:
    """Runs an incremental fit after each request, and a full fit once requests pause for FULL_FIT_DEBOUNCE_SECONDS.

    Each kind of fit has its own thread, so an incremental fit never waits for a full one. Requests that arrive during
    a fit are coalesced into the latest.
    """

    def __init__(self, snapshot: FitSnapshot, run_incremental_fit: FitFunction, run_full_fit: FitFunction) -> None:
        self.snapshot, self.fit_count, self.error = snapshot, 0, ""
        self._labels: RowLabels = {}
        self._request_id, self._request_time = 0, 0.0
        self._snapshot_version = (0, True)  # the id of the request that `snapshot` answers, and whether by a full fit
        self._replacement_id = 0  # the request id that the last `replace_fitter` used, which needs no fit
        self._is_closed = False
        self._condition = threading.Condition()
        self._fit_functions = run_incremental_fit, run_full_fit  # indexed by `is_full`
        self._workers = [
            threading.Thread(target=self._run_worker, args=arguments, name="refit", daemon=True)
            for arguments in ((0.0, False), (FULL_FIT_DEBOUNCE_SECONDS, True))
        ]
        for worker in self._workers:
            worker.start()

    @property
    def is_stale(self) -> bool:
        """Whether `snapshot` predates the latest request."""
        return self._snapshot_version < (self._request_id, False)

    @property
    def is_provisional(self) -> bool:
        """Whether a full fit of the latest request has yet to replace `snapshot`."""
        return self._snapshot_version < (self._request_id, True)

    def request_fit(self, labels: RowLabels) -> None:
        with self._condition:
            self._labels, self._request_id, self._request_time = labels, self._request_id + 1, time.monotonic()
            self._condition.notify_all()

    def replace_fitter(self, snapshot: FitSnapshot, fitter: ReviewFitter) -> None:
        """Continue with `fitter` and its full fit `snapshot`. The results of earlier requests are discarded."""
        with self._condition:
            self._fit_functions = fitter.run_incremental_fit, fitter.run_full_fit
            self._request_id = self._replacement_id = self._request_id + 1
            self.snapshot, self.error, self.fit_count = snapshot, "", self.fit_count + 1
            self._snapshot_version = self._request_id, True
            self._condition.notify_all()

    def wait_for_fit(self, full: bool = False) -> None:
        """Block until `snapshot` answers the latest request: with `full`, by a full fit."""
        with self._condition:
            self._condition.wait_for(lambda: self._snapshot_version >= (self._request_id, full))

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
        for worker in self._workers:
            worker.join()

    def _run_worker(self, debounce_seconds: float, is_full: bool) -> None:
        request_id = 0
        while request := self._wait_for_request(request_id, debounce_seconds):
            (request_id, labels, fit_functions), snapshot, message = request, None, ""
            try:
                snapshot = fit_functions[is_full](labels)
            except Exception as error:  # the page keeps the previous snapshot and shows the message
                message = f"Your labels are saved, but the images could not be sorted again: {summarize_error(error)}"
            with self._condition:
                if (request_id, is_full) > self._snapshot_version:
                    self.snapshot, self.error, self.fit_count = snapshot or self.snapshot, message, self.fit_count + 1
                    self._snapshot_version = request_id, is_full
                    self._condition.notify_all()

    def _wait_for_request(self, last_request_id: int, debounce_seconds: float) -> FitRequest | None:
        """Return the latest request after `last_request_id` once it is `debounce_seconds` old, or None on `close`."""
        with self._condition:
            while not self._is_closed:
                remaining_seconds = self._request_time + debounce_seconds - time.monotonic()
                is_pending = self._request_id > max(last_request_id, self._replacement_id)
                if is_pending and remaining_seconds <= 0:
                    return self._request_id, self._labels, self._fit_functions
                self._condition.wait(remaining_seconds if is_pending else None)
            return None
