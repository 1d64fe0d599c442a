"""`--subject-pattern`: parsing, validation, and folds that never split a subject."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ds3l_fast import InputError, train
from ds3l_fast.data.sampling import make_subject_folds
from ds3l_fast.data.subjects import parse_subject_ids
from ds3l_fast.solvers.iterative import guarded_training
from tests.support.images import CLASS_COLORS, SMALL_RUN, write_image


def test_first_group_names_subject():
    ids = ["a/p7_1.jpg", "b/p2_1.jpg", "c/p7_2.jpg", "other.jpg", "p_3.jpg"]
    assert parse_subject_ids(r"p(\d*)_(\d)", ids).tolist() == [0, 1, 0, -1, -1]
    assert parse_subject_ids("", ids) is None


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(-1, 8)), min_size=1, max_size=40), st.integers(2, 5))
def test_folds_never_split_subject_or_empty_class(rows, fold_count):
    labels, subjects = torch.tensor(rows).T
    masks = make_subject_folds(labels, subjects, fold_count)
    assert len(masks) <= fold_count and sum(masks, torch.zeros(len(rows))).max() <= 1
    for mask in masks:
        assert set(subjects[mask].tolist()) & set(subjects[~mask].tolist()) <= {-1}
        assert set(labels[~mask].tolist()) == set(labels.tolist())


def test_folds_are_stratified_and_cover_all_subjects():
    subjects = torch.arange(45) // 3
    masks = make_subject_folds(subjects % 3, subjects, 5)
    assert [(subjects % 3)[mask].bincount().tolist() for mask in masks] == [[3, 3, 3]] * 5


@pytest.mark.parametrize(
    ("pattern", "message"), [("(", "not a valid"), (r"p\d+", "needs a group"), ("(absent)", "matches no image id")]
)
def test_invalid_pattern_is_rejected(pattern, message, photos, tmp_path):
    with pytest.raises(InputError, match=message):
        train(photos, out=tmp_path / "run", subject_pattern=pattern, **SMALL_RUN)


def test_guard_folds_follow_pattern_and_test_leakage_is_reported(photos, tmp_path, monkeypatch):
    for index in range(18):
        name, color = list(CLASS_COLORS.items())[index // 6]
        write_image(photos / "labeled" / name / f"p{index // 3}_{index}.png", color, 2000 + index)
    write_image(photos / "test/red/p0_99.png", CLASS_COLORS["red"], 3000)
    held_out_ids, cross_validate = [], guarded_training._select_by_cross_validation

    def record_folds(fit, labeled, masks):
        held_out_ids.extend(labeled[mask].ids for mask in masks)
        return cross_validate(fit, labeled, masks)

    monkeypatch.setattr(guarded_training, "_select_by_cross_validation", record_folds)
    run = train(photos, out=tmp_path / "run", subject_pattern=r"/(p\d)_", **SMALL_RUN | {"steps": 2})
    assert {sum(f"/p{subject}_" in name for name in ids) for ids in held_out_ids for subject in range(6)} == {0, 3}
    warnings = " ".join(run.result["warnings"])
    assert "does not match 12 labeled images" in warnings and "1 of the 13 test images show a subject" in warnings
