"""The state of one review, and the operations that the page calls."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from ds3l_fast.data.source_layout import SourceLayout
from ds3l_fast.labels.annotations import ReviewAnnotations
from ds3l_fast.labels.path_matching import get_relative_id
from ds3l_fast.labels.store import LabelStore, RowLabels, list_classes
from ds3l_fast.review_app import edits, output_directories
from ds3l_fast.review_app.dataset import ReviewDataset, get_base_labels
from ds3l_fast.review_app.fitting import RefitScheduler, ReviewFitter
from ds3l_fast.review_app.lists import PAGE_SIZE, JsonObject, OpenLists, ReviewContent
from ds3l_fast.review_app.lost_labels import LostLabelNotifier
from ds3l_fast.review_app.row_order import DatasetChanges
from ds3l_fast.review_app.run_saver import RunSaver, SortRequest
from ds3l_fast.review_app.shortcuts import assign_shortcuts
from ds3l_fast.review_app.snapshot import RowList, View
from ds3l_fast.review_app.thumbnails import encode_thumbnail
from ds3l_fast.review_app.undo import Direction, UndoManager
from ds3l_fast.standalone.errors import InputError

if TYPE_CHECKING:
    from ds3l_fast.review_app.watcher import SourceWatcher

SortMode = Literal["all", "expected", "audit"]  # no precision target, an expected one, or a certified one


class ReviewSession:
    """Connects the label store, the background fits and the run saver. Its methods are thread-safe."""

    def __init__(self, source_directory: Path, dataset: ReviewDataset, store: LabelStore, saver: RunSaver) -> None:
        self._source_directory, self._ids = source_directory, dataset.ids
        self._white_levels, self._decode_options = dataset.white_levels, dataset.decode_options
        self._row_by_id = {image_id: row for row, image_id in enumerate(dataset.ids)}
        self._store, self.saver = store, saver
        self._annotations = ReviewAnnotations(store.editor.path)
        saver.check_exclusions(self._annotations["excluded_classes"])
        self._labels, self._edit_count = store.get_labels(), 0
        self._update_shortcuts()
        self.fitter = fitter = ReviewFitter(dataset, self._annotations)
        snapshot = fitter.run_full_fit(self._labels)
        self.scheduler = RefitScheduler(snapshot, fitter.run_incremental_fit, fitter.run_full_fit)
        self.dataset_version = 0  # changes whenever a row index starts to mean another image
        self._get_lost_label_notices = LostLabelNotifier(store.table).get_notices
        self.notice_providers: list[Callable[[], list[JsonObject]]] = [self._get_lost_label_notices, saver.get_notices]
        self._open_lists, self._undo_manager = OpenLists(), UndoManager(self._annotations)
        self.watcher: SourceWatcher | None = None
        self._lock = threading.RLock()

    def get_state(self, client_version: str = "", tab_id: str = "") -> JsonObject:
        """Reload the label table, and return the state that the page polls.

        The key `counts` is omitted if `client_version` is the current version.
        """
        with self._lock:
            try:
                self._update_store(self._store.reload)
                error_message = self.scheduler.error
            except InputError as error:
                error_message = f"{error} Labeling is paused until the file is fixed."
            # Read in this order: the reverse could pair an old count with is_updating=False, and miss the last fit.
            is_updating, fit_count = self.scheduler.is_provisional, self.scheduler.fit_count
            state = {
                "version": f"{self._edit_count}.{fit_count}",
                "dataset_version": self.dataset_version,
                "fit_count": fit_count,
                "is_updating": is_updating,
                "error_message": error_message,
                "undo": self._undo_manager.get_description(tab_id, "undo"),
                "redo": self._undo_manager.get_description(tab_id, "redo"),
                "is_saved": self._is_saved(),
                "task": self.saver.status._asdict(),
                "progress": self.watcher.progress if self.watcher else None,
                "notices": [notice for get_notices in self.notice_providers for notice in get_notices()],
            }
            content = self._get_content()
        if state["version"] == client_version:
            return state
        batch = self.watcher.announced_batch if self.watcher else None
        return state | {"counts": content.compute_counts() | {"extra_lists": [batch.describe_list()] if batch else []}}

    def get_config(self) -> JsonObject:
        """Return the page's titles and limits, and the initial values of its dialog for saving and sorting."""
        run, preferences = self.saver.origin, self._get_content().preferences
        return preferences | {
            "title": self._source_directory.name,
            "table_name": self._store.editor.path.name,
            "is_saved": self._is_saved(),
            "lost_label_count": len(self._store.table.lost_labels),
            "page_size": PAGE_SIZE,
            "max_labels_per_edit": edits.MAX_LABELS_PER_EDIT,
            "run_directory": str(output_directories.propose_run_directory(run)),
            "sort_directory": preferences.get("sort_directory") or str(output_directories.propose_sort_directory(run)),
        }

    def open_list(self, view: View, previous_list_id: int | None = None, focus_row: int | None = None) -> JsonObject:
        """Freeze the current order of `view` under a new list id, so that later fits move no image on the page.

        Args:
            view: The list to open.
            previous_list_id: The list that is being refreshed. For a cluster, the view that now contains most of
                that list's images is opened instead of `view`.
            focus_row: A row whose position in the new list is returned as `focus_index`.
        """
        if view.kind == "suggestions" or (view.kind == "class" and view.name not in self.scheduler.snapshot.classes):
            self.scheduler.wait_for_fit()  # a stale fit would suggest images that were just labeled, or lack the class
        with self._lock:
            fit_count, dataset_version, content = self.scheduler.fit_count, self.dataset_version, self._get_content()
        previous = self._open_lists.find_list(previous_list_id or 0)
        if view.kind == "cluster" and previous and len(previous[1].rows):
            view = content.snapshot.find_majority_view(previous[1].rows)
        row_list = self._list_rows(view, content)
        focus_indices = np.flatnonzero(row_list.rows == focus_row)
        return {
            "id": self._open_lists.add_list(view, row_list),
            "view": view._asdict(),
            "fit_count": fit_count,
            "dataset_version": dataset_version,
            "image_count": len(row_list.rows),
            "representative_count": row_list.representative_count,
            "focus_index": int(focus_indices[0]) if len(focus_indices) else None,
        }

    def get_page(self, list_id: int, page_index: int) -> JsonObject:
        return self._open_lists.build_page(list_id, page_index, self._get_content())

    def get_thumbnail(self, row: int, max_size: int) -> bytes:
        (content := self._get_content()).check_row(row)
        file = self._source_directory / content.ids[row]
        return encode_thumbnail(file, max_size, self._white_levels, self._decode_options)

    def set_labels(self, labels: RowLabels, tab_id: str = "") -> JsonObject:
        return self.apply_edit(lambda content: edits.plan_labels(content, labels), tab_id)

    def apply_edit(self, plan_edit: Callable[[ReviewContent], edits.EditPlan], tab_id: str = "") -> JsonObject:
        """Write the result of `plan_edit` as an undoable edit of the tab `tab_id`. Return its description and rows."""
        with self._lock:
            self._update_store(self._store.reload)
            plan = plan_edit(self._get_content())
            self._update_store(lambda: self._undo_manager.apply_edit(self._store, tab_id, plan, self._ids))
            self._edit_count += 1
        return {"description": plan.description, "rows": plan.rows}

    def revert_edit(self, direction: Direction, tab_id: str = "") -> JsonObject:
        """Undo or redo the latest edit of the tab `tab_id`. Return its description and rows, and their labels now."""
        with self._lock:
            edit = self._update_store(lambda: self._undo_manager.revert_edit(self._store, tab_id, direction))
            self._edit_count += 1
            rows = [self._row_by_id[image_id] for image_id in edit.image_ids if image_id in self._row_by_id]
            labels = sorted({self._labels.get(row, "") for row in rows}) if edit.labels.after else []
        return {"description": edit.description, "rows": rows, "labels": labels, "is_applied": not edit.is_empty}

    def restore_lost_labels(self) -> None:
        self._update_store(self._store.restore_lost_labels)

    def discard_lost_labels(self, notice_id: str) -> None:
        """Accept the table's values for the lost labels that the notice `notice_id` lists."""
        with self._lock:
            self._update_store(self._store.reload)
            if any(notice["id"] != notice_id for notice in self._get_lost_label_notices()):
                raise InputError("The list of lost labels has changed, so nothing was discarded. Check it again.")
            self._update_store(self._store.table.discard_lost_labels)

    def set_min_precision(self, min_precision: float) -> None:
        """Set the precision target of the list of deferred images, and the default of the next sort."""
        _check_min_precision(min_precision)
        self._set_preferences(min_precision=min_precision)

    def preview_sort(self, directory: str, mode: SortMode, min_precision: float) -> JsonObject:
        """Validate the arguments of `start_sort`, and return how many images the current fit would defer."""
        request, content = self._build_sort_request(directory, mode, min_precision), self._get_content()
        deferred_count = 0 if mode == "all" else len(content.list_deferred_rows(min_precision, mode == "audit"))
        return {"directory": str(request.directory), "deferred_count": deferred_count}

    def start_save(self, run_directory: str) -> None:
        """Start training a new run on the current labels."""
        with self._lock:
            self.saver.start_task(self._prepare_training(run_directory), None, self._annotations["excluded_classes"])

    def start_initial_save(self) -> None:
        """Start training the first run of a directory of images, unless the user has already started one."""
        with self._lock:
            if not (self.saver.latest_run or self.saver.status.is_running):
                self.start_save(str(self.saver.origin.path))

    def update_store[T](self, operation: Callable[[LabelStore], T]) -> T:
        """Call `operation` on the label store under the lock, and refit if it changed the labels."""
        return self._update_store(lambda: operation(self._store))

    def replace_dataset(self, dataset: ReviewDataset, layout: SourceLayout, changes: DatasetChanges) -> None:
        """Fit `dataset`, which differs from the current one by `changes`, and then show it. Labeling can continue."""
        row_by_id = {image_id: row for row, image_id in enumerate(dataset.ids)}
        base_labels = get_base_labels(layout, self._store.is_read_by_run)
        known_labels = {get_relative_id(file, self._source_directory): label for file, label in base_labels.items()}
        with self._lock:
            known_labels |= {self._ids[row]: label for row, label in self._labels.items()}
            known_labels |= self._store.get_table_labels([*changes.added, *changes.moved.values()])
        labels = {row_by_id[image_id]: label for image_id, label in known_labels.items() if image_id in row_by_id}
        fitter, exclusions = ReviewFitter(dataset, self._annotations), self._annotations["excluded_classes"]
        snapshot = fitter.run_full_fit(labels)
        with self._lock:
            self._annotations.update_values(
                {("audit_population", image_id): None for image_id in [*changes.removed, *changes.modified]}
                | self._annotations.plan_image_moves(changes.moved)
            )
            self._store.replace_images(dataset.ids, base_labels)
            self._ids, self._row_by_id, self._labels, self.fitter = dataset.ids, row_by_id, labels, fitter
            self._white_levels = dataset.white_levels
            self.scheduler.replace_fitter(snapshot, fitter)
            self.saver.replace_ids(dataset.ids, changes.invalidates_rows or bool(changes.moved))
            if changes.invalidates_rows:
                self.dataset_version += 1
                self._open_lists.remove_lists()
            self._update_store(lambda: None)  # refits if the labels differ from those that were fitted
            self._labels = self._store.get_labels()  # equal, but ordered by time
            if exclusions != self._annotations["excluded_classes"]:
                self.scheduler.request_fit(self._labels)

    def start_sort(self, run_directory: str, directory: str, mode: SortMode = "all", min_precision: float = 1) -> None:
        """Start sorting the latest run into `directory`. If it is stale, first train a new one in `run_directory`."""
        self.preview_sort(directory, mode, min_precision)
        request = self._build_sort_request(directory, mode, min_precision)
        with self._lock:
            self._update_store(self._store.reload)
            path = None if self._is_saved() else self._prepare_training(run_directory)
            self.saver.start_task(path, request, self._annotations["excluded_classes"])
            self._set_preferences(sort_directory=str(request.directory), sort_mode=mode)
            if mode != "all":
                self._set_preferences(min_precision=min_precision)

    def _get_content(self) -> ReviewContent:
        with self._lock:
            return ReviewContent(self._ids, self._row_by_id, self._labels, self._annotations, self.scheduler.snapshot)

    def _list_rows(self, view: View, content: ReviewContent) -> RowList:
        if view.kind == "batch" and self.watcher and (batch := self.watcher.announced_batch):
            return batch.list_rows(content)
        return content.list_rows(view)

    def _build_sort_request(self, directory: str, mode: SortMode, min_precision: float) -> SortRequest:
        path = output_directories.parse_sort_directory(directory, self.saver.origin)
        content = self._get_content()
        labels = {content.ids[row]: label for row, label in content.audit.labels.items() if row not in content.labels}
        if mode == "all":
            return SortRequest(path, labels)
        _check_min_precision(min_precision)
        return SortRequest(path, labels, min_precision, content.audit.write_sheet if mode == "audit" else None)

    def _prepare_training(self, run_directory: str) -> Path:
        path = output_directories.parse_run_directory(run_directory)
        self._update_store(self._store.flush_base_labels)
        return path

    def _set_preferences(self, **values: str | float) -> None:
        with self._lock:
            self._annotations.update_values({("preferences", name): value for name, value in values.items()})
            self._edit_count += 1

    def _update_store[T](self, operation: Callable[[], T]) -> T:
        """Run `operation` under the lock, and request a fit if it changed the labels or the class exclusions."""
        with self._lock:
            exclusions = self._annotations["excluded_classes"]
            result = operation()
            labels = self._store.get_labels()
            if labels != self._labels or exclusions != self._annotations["excluded_classes"]:
                self._labels, self._edit_count = labels, self._edit_count + 1
                self.scheduler.request_fit(labels)
                self._update_shortcuts()
            return result

    def _update_shortcuts(self) -> None:
        previous = self._annotations["shortcuts"]
        shortcuts = assign_shortcuts(list_classes(self._labels), previous)
        self._annotations.update_values({("shortcuts", name): shortcuts.get(name) for name in [*previous, *shortcuts]})

    def _is_saved(self) -> bool:
        labels_by_id = {self._ids[row]: label for row, label in self._labels.items()}
        return self.saver.is_up_to_date(labels_by_id, self._annotations["excluded_classes"])


def _check_min_precision(min_precision: float) -> None:
    if not 0 < min_precision <= 1:
        raise InputError(f"The precision target must be above 0% and at most 100%, got {100 * min_precision:g}%.")
