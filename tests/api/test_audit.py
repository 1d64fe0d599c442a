"""`audit`: its error counts, and its checks that a sheet is a random sample."""

import pytest

from ds3l_fast import InputError, audit, suggest, train
from tests.support.images import SMALL_RUN
from tests.support.saved_runs import FORMAT_1_RUN
from tests.support.sheets import fill_sheet, get_true_label

# Copied from sheets that release 0.1.0 wrote. They must not follow changes to the source.
RELEASED_SUGGESTION_REASONS = [
    "Typical of images that were set aside. It may show a new class (stands for about 9 images, group 1)",
    "Typical of images that lie between classes (stands for about 4 images)",
    "Typical of images that no label is close to (stands for about 1 image)",
]
RELEASED_RANDOM_REASON = "Drawn at random"


@pytest.fixture
def run(photo_run):
    return photo_run[1]


@pytest.fixture
def sample(run):
    return suggest(run, 40, random=True)


@pytest.fixture
def sheet(tmp_path):
    return tmp_path / "sheet.csv"


def test_each_error_type_is_counted(sheet):
    rows = suggest(FORMAT_1_RUN, 60, random=True)
    accepted = [row.path for row in rows if row.guess != "_unseen"]
    rejected = [row.path for row in rows if row.guess == "_unseen"]
    labels = {row.path: row.guess for row in rows}
    labels |= {accepted[0]: str((int(labels[accepted[0]]) + 1) % 6), accepted[1]: "9", accepted[2]: "_unseen"}
    labels |= {rejected[0]: "0", rejected[1]: "1", rejected[2]: "2", rejected[3]: "9"}
    result = audit(FORMAT_1_RUN, fill_sheet(sheet, rows, labels.get, delimiter=";"))
    assert (result.wrong_class, result.wrongly_filed, result.wrongly_set_aside, result.images) == (1, 2, 3, 60)
    assert 0.79 < result.low < result.sorted_right == 0.9 < result.high < 0.96
    assert "1 under the wrong class, 3 wrongly rejected, 2 wrongly accepted" in str(result)


@pytest.mark.parametrize("column_count", [4, 2], ids=["with reasons", "without reasons"])
def test_suggested_images_are_refused(run, sheet, column_count):
    with pytest.raises(InputError, match="suggested images"):
        audit(run, fill_sheet(sheet, suggest(run, 15), column_count=column_count))


@pytest.mark.parametrize("reason", RELEASED_SUGGESTION_REASONS)
def test_suggestion_sheet_of_earlier_release_is_refused(run, sheet, sample, reason):
    with pytest.raises(InputError, match="suggested images"):
        audit(run, fill_sheet(sheet, [row._replace(reason=reason) for row in sample]))


def test_random_sheet_of_earlier_release_is_accepted_even_if_it_matches_suggestions(run, sheet):
    rows = [row._replace(reason=RELEASED_RANDOM_REASON) for row in suggest(run, 15)]
    assert audit(run, fill_sheet(sheet, rows)).images == 15


def test_sample_is_refused_once_any_of_its_rows_is_trained_on(photos, tmp_path, sheet, capsys):
    options = SMALL_RUN | {"steps": 4, "guard": False}
    first_run = train(photos, out=tmp_path / "first", **options)
    suggest(first_run, 90, random=True, seed=1)  # contains the rows of every other sample
    sample = suggest(first_run, 40, random=True)
    fill_sheet(photos / "labeled.csv", sample[:2])
    second_run = train(photos, out=tmp_path / "second", **options)
    fill_sheet(sheet, sample[:30], column_count=2)
    with pytest.raises(InputError, match="trained on the labels of 2 of these 30 images"):
        audit(second_run, sheet)
    assert audit(first_run, sheet).images == 30
    assert audit(second_run, photos / "truth.csv").images == 90

    later_sample = suggest(second_run, 80, random=True)  # draws images that are already labeled
    assert {row.path for row in later_sample} & {row.path for row in sample[:2]}
    assert audit(second_run, fill_sheet(tmp_path / "later.csv", later_sample)).images == 80
    assert "was trained on" not in capsys.readouterr().err

    (photos / "labeled.history.jsonl").unlink()
    audit(second_run, sheet)
    assert "no record of this sample" in capsys.readouterr().err


def test_sheet_without_labels_is_refused(run, sheet, sample):
    with pytest.raises(InputError, match="no labels yet"):
        audit(run, fill_sheet(sheet, sample, lambda _: ""))


def test_misspelled_class_is_refused(run, sheet, sample):
    with pytest.raises(InputError, match="'Red'.*'red'"):
        audit(run, fill_sheet(sheet, sample, lambda _: "Red"))


def test_trailing_blank_rows_only_reduce_sample_size(run, sheet, sample, capsys):
    labels = {row.path: get_true_label(row.path) for row in sample[:20]}
    assert audit(run, fill_sheet(sheet, sample, labels.get)).blank == 20
    stderr = capsys.readouterr().err
    assert "20 of 40 rows have no label" in stderr
    assert "were skipped" not in stderr and "random sample" not in stderr


def test_labeling_only_rejected_images_warns_of_bias(run, sheet, sample, capsys):
    labels = {row.path: "yellow" for row in sample if row.guess == "_unseen"}
    audit(run, fill_sheet(sheet, sample, labels.get))
    stderr = capsys.readouterr().err
    assert "were skipped" in stderr and "do not look like a random sample" in stderr
