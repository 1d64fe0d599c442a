"""Edits to the outcome column of a scores.csv that is used as a label table."""

import csv
import shutil

from ds3l_fast.labels.table_parser import find_outcome_conflicts


def test_corrected_outcome_column_is_reported(photo_run, tmp_path):
    table = shutil.copy(photo_run[1].path / "scores.csv", tmp_path / "labels.csv")
    assert find_outcome_conflicts(table) == []
    rows = list(csv.reader(table.read_text("utf-8-sig").splitlines()))
    rows[3][-1] = "other"
    with table.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    assert find_outcome_conflicts(table) == [4]
