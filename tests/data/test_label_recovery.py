"""How `train` responds to labels that a table has lost."""

import os
import shutil

import pytest

from ds3l_fast import InputError
from ds3l_fast.core.logging import log_scope
from ds3l_fast.core.settings import Settings
from ds3l_fast.data.label_recovery import check_lost_labels
from tests.support.images import make_photos
from tests.support.label_store import A, B, C, D, StoreHarness, read_training_labels
from tests.support.review import remove_label_files


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return make_photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture
def table(source):
    remove_label_files(path := source / "labeled.csv")
    return path


def write_table(table, *image_ids):
    table.write_text("".join(["path,label\n", *(f"{image_id},yellow\n" for image_id in image_ids)]))


def check_source(source, action=None, **options):
    """Return the warnings of `check_lost_labels`."""
    with log_scope(quiet=True) as warnings:
        check_lost_labels(Settings(source=str(source), **options), action)
    return warnings


def read_pool_ids(source, **options):
    return {image_id for image_id in read_training_labels(source, **options) if image_id.startswith("unlabeled/")}


@pytest.mark.parametrize(("action", "expected_ids"), [("restore", {A, B, C}), ("discard", {C})])
def test_overwritten_table_is_refused_until_resolved(source, table, action, expected_ids):
    write_table(table, A, B)
    check_source(source)
    write_table(table, C)
    with pytest.raises(InputError, match=rf"lost 2 labels \(2 dropped\)(?s:.*){A}: yellow -> \(no label\)"):
        check_source(source)
    assert len(check_source(source, "warn")) == 1
    check_source(source, action)
    assert not check_source(source)
    assert read_pool_ids(source) == expected_ids


def test_deleting_few_rows_only_warns_and_stays_restorable(source, table):
    write_table(table, A, B, C)
    check_source(source)
    write_table(table, A, B)
    assert C in check_source(source)[0]
    check_source(source, "restore")
    assert read_pool_ids(source) == {A, B, C}


def test_one_reverted_correction_from_review_is_refused(source):
    harness = StoreHarness(source, text := f"path,label\n{A},red\n{B},red\n{C},red\n")
    harness.set_labels({A: "yellow", D: "red", B: "yellow"})
    harness.table.write_text(text.replace(f"{B},red", f"{B},yellow") + f"{D},red\n")
    with pytest.raises(InputError, match=f"(?s)1 reverted.*{A}: yellow -> red"):
        check_source(source)


@pytest.mark.parametrize("setting", ["default", "other spelling", "labeled", "sheets"])
def test_deleted_table_is_restored(photos, tmp_path, setting):
    names = {"default": photos / "labeled.csv", "other spelling": photos / "Labelled.csv"}
    table = names.get(setting, tmp_path / "labels.csv")
    options = {"labeled": {"labeled": str(table)}, "sheets": {"sheets": (str(table),)}}.get(setting, {})
    write_table(table, A)
    check_source(photos, **options)
    table.unlink()
    with pytest.raises(InputError, match=f"{table.name} is missing, and has lost 1 label"):
        check_source(photos, **options)
    check_source(photos, "restore", **options)
    assert read_pool_ids(photos, **options) == {A}


def test_rows_moved_to_another_sheet_are_not_lost(source, table, tmp_path):
    write_table(table, A, B)
    check_source(source)
    sheet = shutil.move(table, tmp_path / "first.csv")
    assert not check_source(source, sheets=(str(sheet),))


def test_history_moves_with_source_and_ignores_deleted_images(photos):
    write_table(photos / "labeled.csv", A, B)
    check_source(photos)
    moved = photos.rename(photos.with_name("moved"))
    (moved / A).unlink()
    write_table(moved / "labeled.csv")
    check_source(moved, "restore")
    assert read_pool_ids(moved) == {B}


def test_backup_of_earlier_release_is_imported_once_and_not_modified(source, table):
    write_table(backup := source / "labeled.earlier.csv", A, B, "unlabeled/deleted.jpg")
    content = backup.read_bytes()
    write_table(table, C)
    with pytest.raises(InputError, match="lost 2 labels"):
        check_source(source)
    check_source(source, "restore")
    assert read_pool_ids(source) == {A, B, C}
    write_table(table, C)
    check_source(source, "discard")
    assert not check_source(source)
    assert backup.read_bytes() == content


def test_read_only_source_gets_no_history(source, table, monkeypatch):
    write_table(table, A)
    monkeypatch.setattr(os, "access", lambda *_: False)  # simulates a read-only directory, even for the root user
    assert not check_source(source)
    assert list(source.glob("*labeled.*")) == [table]


def test_invalid_action_is_reported_with_its_value(source):
    with pytest.raises(InputError, match="lost_labels must be one of restore, discard, warn, got 'keep'"):
        check_source(source, "keep")
