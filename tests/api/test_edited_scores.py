"""Commands join the rows of a scores.csv that was sorted, filtered or corrected by id."""

import csv
import shutil

import pytest

from ds3l_fast import InputError, Run, eval_ood, sort, suggest
from ds3l_fast.runs.pool import get_labeled_pool_mask


@pytest.fixture
def edit_scores(photo_run, tmp_path):
    """A function that copies the run, and replaces its scores.csv by `transform` of the rows."""

    def copy_run(transform, delimiter=","):
        path = shutil.copytree(photo_run[1].path, tmp_path / "run") / "scores.csv"
        rows = transform(list(csv.DictReader(path.read_text(encoding="utf-8").splitlines())))
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, rows[0], delimiter=delimiter)
            writer.writeheader()
            writer.writerows(rows)
        return Run(path.parent)

    return copy_run


def test_sorting_rows_changes_no_result(photo_run, edit_scores):
    (root, original), run = photo_run, edit_scores(lambda rows: rows[::-1], delimiter=";")
    assert suggest(run, 9) == suggest(original, 9)
    assert suggest(run, 9, random=True) == suggest(original, 9, random=True)
    actual, expected = (str(eval_ood([path], truth=root / "truth.csv")) for path in (run.path, original.path))
    assert actual == expected


def test_deleted_rows_are_not_suggested(edit_scores):
    run = edit_scores(lambda rows: rows[::-3])
    assert {row.path for row in suggest(run, 9)} <= {row["id"] for row in run.scores()}
    assert len(get_labeled_pool_mask(run, run.scores())) == 30


def test_sort_follows_corrections(edit_scores, tmp_path):
    corrections = [{"prediction": "wood", "unseen": "FALSE"}, {"prediction": "_unseen", "unseen": "0"}]
    run = edit_scores(lambda rows: [row | correction for row, correction in zip(rows, corrections, strict=False)])
    sort(run, out=tmp_path / "sorted", quiet=True)
    assert [len(list((tmp_path / "sorted" / name).rglob("*.*"))) for name in ("wood", "_unseen")] == [1, 1]


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda rows: [*rows, rows[0]], "occurs twice"),
        (lambda rows: [rows[0] | {"id": "other.jpg"}], "'other.jpg' is not in the run's pool"),
        (lambda rows: [{"id": row["id"]} for row in rows], "no column 'prediction'"),
        (lambda rows: [rows[0] | {"prediction": "", "unseen": "0"}], "has no prediction"),
    ],
)
def test_invalid_edit_is_named(edit_scores, transform, message):
    with pytest.raises(InputError, match=message):
        suggest(edit_scores(transform))
