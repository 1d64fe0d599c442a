"""The notice by which the page reports lost labels."""

import secrets
from pathlib import Path
from typing import Any

from ds3l_fast.labels.history import LostLabel
from ds3l_fast.labels.tracked_table import TrackedTable

MAX_LISTED_LABELS = 500


class LostLabelNotifier:
    """Provides the notice for `table`. Its id changes with each loss, so that a dismissed notice reappears."""

    def __init__(self, table: TrackedTable) -> None:
        self._table = table
        self._lost_labels: dict[Path, LostLabel] = {}
        self._notices: list[dict[str, Any]] = []

    def get_notices(self) -> list[dict[str, Any]]:
        if self._table.lost_labels is not self._lost_labels:
            self._lost_labels = self._table.lost_labels
            self._notices = [self._build_notice()] if self._lost_labels else []
        return self._notices

    def _build_notice(self) -> dict[str, Any]:
        notice_id = f"lost-labels-{secrets.token_hex(8)}"
        return {
            "id": notice_id,
            "severity": "warning",
            "text": f"{self._table.summarize_lost_labels()}. A spreadsheet may have saved an older copy of it.",
            "details": self._table.list_lost_labels(MAX_LISTED_LABELS),
            "actions": [
                {"label": "Restore", "route": "restore", "body": {}},
                {"label": "Keep the file as it is", "route": "discard_lost_labels", "body": {"id": notice_id}},
            ],
        }
