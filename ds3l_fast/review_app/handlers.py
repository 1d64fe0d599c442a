"""The JSON API: validates the fields of each request, and calls the `ReviewSession`."""

import threading
from collections.abc import Callable
from typing import Any, get_args

from ds3l_fast.labels.store import RowLabels
from ds3l_fast.review_app import edits
from ds3l_fast.review_app.lists import JsonObject, ReviewContent
from ds3l_fast.review_app.session import ReviewSession, SortMode
from ds3l_fast.review_app.snapshot import View, ViewKind
from ds3l_fast.standalone.errors import InputError

Handler = Callable[[ReviewSession, JsonObject], Any]


def get_field(body: JsonObject, name: str, expected_type: Any) -> Any:
    if not isinstance(value := body.get(name), expected_type):
        raise InputError(f"The request field {name!r} is missing or has the wrong type, got {value!r}.")
    return value


def _get_choice(body: JsonObject, name: str, literal_type: Any) -> Any:
    if body.get(name) not in get_args(literal_type):
        raise InputError(f"{name} must be one of {', '.join(get_args(literal_type))}, got {body.get(name)!r}.")
    return body[name]


def _get_tab_id(body: JsonObject) -> str:
    return get_field(body, "tab_id", str | None) or ""


def _parse_labels(body: JsonObject) -> RowLabels:
    labels = get_field(body, "labels", dict)
    for row, label in labels.items():
        if not (row.isdecimal() and isinstance(label, str)):
            raise InputError(f"labels must map row indices to strings, got {row!r}: {label!r}.")
    return {int(row): label for row, label in labels.items()}


def _parse_excluded_rows(body: JsonObject) -> list[int]:
    rows = get_field(body, "excluded_rows", list | None) or []
    if not all(isinstance(row, int) for row in rows):
        raise InputError(f"excluded_rows must be row indices, got {rows!r}.")
    return rows


def _parse_sort_arguments(body: JsonObject) -> tuple[str, SortMode, float]:
    min_precision = float(get_field(body, "min_precision", int | float))
    return get_field(body, "sort_directory", str), _get_choice(body, "sort_mode", SortMode), min_precision


def _make_edit_handler(plan_edit: Callable[..., edits.EditPlan], **parsers: Callable[[JsonObject], Any]) -> Handler:
    """Return a handler that applies `plan_edit`, with a keyword argument from each of `parsers`."""

    def handle_edit(session: ReviewSession, body: JsonObject) -> JsonObject:
        arguments = {name: parse_argument(body) for name, parse_argument in parsers.items()}

        def plan_checked_edit(content: ReviewContent) -> edits.EditPlan:
            """Runs under the session's lock, so the rows cannot be renumbered after the check."""
            if body.get("dataset_version", session.dataset_version) != session.dataset_version:
                raise InputError("Images were removed or modified just now, so that change was not saved. Repeat it.")
            return plan_edit(content, **arguments)

        return session.apply_edit(plan_checked_edit, _get_tab_id(body))

    return handle_edit


HANDLERS: dict[str, Handler] = {
    "config": lambda session, _: session.get_config(),
    "state": lambda session, body: session.get_state(get_field(body, "version", str), _get_tab_id(body)),
    "list": lambda session, body: session.open_list(
        View(_get_choice(body, "kind", ViewKind), get_field(body, "name", str)),
        get_field(body, "previous_list_id", int | None),
        get_field(body, "focus_row", int | None),
    ),
    "page": lambda session, body: session.get_page(get_field(body, "list_id", int), get_field(body, "page_index", int)),
    "label": _make_edit_handler(edits.plan_labels, labels=_parse_labels, excluded_rows=_parse_excluded_rows),
    "rename_class": _make_edit_handler(
        edits.plan_class_rename,
        old_name=lambda body: get_field(body, "old_name", str),
        new_name=lambda body: get_field(body, "new_name", str),
    ),
    "draw_audit": _make_edit_handler(edits.plan_audit_draw, count=lambda body: get_field(body, "count", int)),
    "label_audit": _make_edit_handler(edits.plan_audit_labels, labels=_parse_labels),
    "finish_audit": _make_edit_handler(edits.plan_audit_finish),
    "undo": lambda session, body: session.revert_edit("undo", _get_tab_id(body)),
    "redo": lambda session, body: session.revert_edit("redo", _get_tab_id(body)),
    "restore": lambda session, _: session.restore_lost_labels(),
    "discard_lost_labels": lambda session, body: session.discard_lost_labels(get_field(body, "id", str)),
    "set_min_precision": lambda session, body: session.set_min_precision(
        float(get_field(body, "min_precision", int | float))
    ),
    "save": lambda session, body: session.start_save(get_field(body, "run_directory", str)),
    "preview_sort": lambda session, body: session.preview_sort(*_parse_sort_arguments(body)),
    "sort": lambda session, body: session.start_sort(
        get_field(body, "run_directory", str), *_parse_sort_arguments(body)
    ),
    "dismiss_task": lambda session, body: session.saver.dismiss_notice(get_field(body, "id", str)),
}


class RequestDeduplicator:
    """Runs a request with a `sequence_number` at most once, so that the page can retry it if the response is lost.

    A tab sends such requests one at a time, with increasing numbers.
    """

    def __init__(self) -> None:
        self._last_responses: dict[str, tuple[int, Any]] = {}  # by tab id: the sequence number and the result
        self._lock = threading.Lock()

    def run_once(self, handler: Callable[[JsonObject], Any], body: JsonObject) -> Any:
        if (sequence_number := get_field(body, "sequence_number", int | None)) is None:
            return handler(body)
        with self._lock:
            last_number, result = self._last_responses.get(tab_id := _get_tab_id(body), (-1, None))
            if sequence_number > last_number:
                result = handler(body)
                self._last_responses[tab_id] = sequence_number, result
            return result
