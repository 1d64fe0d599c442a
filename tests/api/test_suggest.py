"""`suggest`, and the rounds of labeling that it supports."""

import csv
from collections import Counter
from types import SimpleNamespace

import pytest
from scipy.stats import chisquare

from ds3l_fast import InputError, audit, suggest, train
from tests.support.images import SMALL_RUN, make_photos
from tests.support.saved_runs import FORMAT_1_RUN
from tests.support.sheets import fill_sheet, get_true_label

SHORT_RUN = SMALL_RUN | {"steps": 4, "guard": False}


@pytest.fixture
def run(photo_run):
    return photo_run[1]


@pytest.fixture(scope="module")
def second_round(photo_run, tmp_path_factory):
    """A run that was trained on the labels of 12 suggestions, and its own 10 suggestions."""
    source = make_photos(tmp_path_factory.mktemp("second_round") / "photos")
    fill_sheet(source / "labeled.csv", first_rows := suggest(photo_run[1], 12))
    run = train(source, out=source.parent / "run", **SHORT_RUN)
    return SimpleNamespace(source=source, run=run, first_rows=first_rows, second_rows=suggest(run, 10))


def test_unfilled_sheet_is_replaced_by_distinct_unlabeled_rows(run, tmp_path):
    suggest(run, 3, sheet := tmp_path / "next.csv")
    suggest(run, 8, sheet)
    header, *lines = csv.reader(sheet.read_text(encoding="utf-8").splitlines())
    assert header == ["path", "label", "guess", "reason"]
    assert len({line[0] for line in lines}) == 8
    assert all(not label and guess and reason for _, label, guess, reason in lines)


def test_suggestions_include_unseen_class(run):
    assert "yellow" in {get_true_label(row.path) for row in suggest(run, 8)}


@pytest.mark.parametrize("is_written_by_suggest", [True, False])
def test_filled_sheet_is_not_replaced(run, tmp_path, is_written_by_suggest):
    sheet = tmp_path / "next.csv"
    content = fill_sheet(sheet, suggest(run, 8, sheet if is_written_by_suggest else None)).read_bytes()
    with pytest.raises(InputError, match="unfilled sheet"):
        suggest(run, 8, sheet)
    assert sheet.read_bytes() == content


def test_second_round_learns_new_class_and_suggests_other_images(second_round):
    assert "yellow" in second_round.run.config["classes"]
    assert not {row.path for row in second_round.first_rows} & {row.path for row in second_round.second_rows}


def test_audit_refuses_sheet_that_run_was_trained_on(second_round, tmp_path):
    sheet = fill_sheet(tmp_path / "sample.csv", second_round.first_rows, column_count=2)
    with pytest.raises(InputError, match="was trained on the labels of 12"):
        audit(second_round.run, sheet)


def test_labels_are_restored_after_sheet_is_saved_over_table(second_round, tmp_path, capsys):
    source = second_round.source
    fill_sheet(source / "labeled.csv", second_round.second_rows, column_count=2)
    suggest(second_round.run)
    assert "has lost 12 labels" in capsys.readouterr().err
    with pytest.raises(InputError, match="(?s)has lost 12 labels.*--lost-labels restore"):
        train(source, out=tmp_path / "run", **SHORT_RUN)
    run = train(source, out=tmp_path / "run", lost_labels="restore", **SHORT_RUN)
    assert run.config["data"]["labeled"]["images"] == 12 + 12 + 10


def test_prefix_of_random_sample_is_uniform(run):
    counts = Counter(row.path for seed in range(200) for row in suggest(run, 30, random=True, seed=seed)[:9])
    assert len(counts) == 90
    assert chisquare(list(counts.values())).pvalue > 0.01


def test_random_sample_is_limited_to_pool_size(run):
    assert len({row.path for row in suggest(run, 500, random=True)}) == 90


@pytest.mark.parametrize(
    ("options", "message"),
    [({"count": 0}, "count must be at least 1, got 0"), ({"seed": -1}, "seed must be non-negative, got -1")],
)
def test_invalid_argument_is_reported_with_its_value(options, message):
    with pytest.raises(InputError, match=message):
        suggest(FORMAT_1_RUN, **options)


def test_run_without_embeddings_is_refused():
    with pytest.raises(InputError, match="older ds3l"):
        suggest(FORMAT_1_RUN)
