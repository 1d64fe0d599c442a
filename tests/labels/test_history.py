"""The label history: detection and restoration of the labels that a table drops or reverts."""

import errno
import json
import shutil
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ds3l_fast.data.label_recovery import check_lost_labels
from ds3l_fast.labels import history_file
from tests.support.images import make_photos
from tests.support.label_store import DIRECTORY_LABELED_ID, A, B, C, D, StoreHarness, read_training_labels
from tests.support.paths import FIXTURES

TABLE = f"path,label\n{A},red\n{B},red\n"
EDITS = {A: "yellow", B: "", C: "yellow"}  # a correction, a removal and a new label
LOST_EDITS = {A: ("yellow", "red"), B: ("", "red"), C: ("yellow", "")}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return make_photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture
def harness(root):
    """A store whose table had the content TABLE before EDITS were applied."""
    (harness := StoreHarness(root, TABLE)).set_labels(EDITS)
    return harness


@pytest.fixture
def history_path(root):
    return root / "labeled.history.jsonl"


@pytest.mark.parametrize("is_restarted", [False, True])
def test_stale_copy_is_detected_and_its_own_edits_survive_restoring(harness, root, is_restarted):
    expected = harness.get_labels() | {D: "синий"}
    harness.table.write_text(f"{TABLE}{D},синий\n", encoding="utf-8")
    if is_restarted:
        harness.reopen_store()
    assert harness.get_lost_labels() == LOST_EDITS
    harness.store.restore_lost_labels()
    assert harness.get_labels() == read_training_labels(root) == expected
    assert not harness.get_lost_labels()


def test_deleted_table_is_restorable_after_further_labels_and_restarts(harness):
    expected = harness.get_labels() | {D: "red"}
    harness.table.unlink()
    harness.reopen_store()
    harness.set_labels({D: "red"})
    harness.reopen_store()
    assert harness.get_lost_labels() == {A: ("yellow", ""), C: ("yellow", "")}
    harness.store.restore_lost_labels()
    assert harness.get_labels() == expected


def test_any_stale_copy_is_restored_and_history_only_grows(root, history_path):
    actions = st.dictionaries(st.sampled_from([A, B, C]), st.sampled_from(["red", "yellow", "_unseen", ""]), min_size=1)

    @given(st.lists(actions, min_size=1, max_size=4), st.integers(0, 3))
    def check_restoration(actions, copy_index):
        harness, copies, histories = StoreHarness(root, TABLE), [], []
        for action in actions:
            copies.append(harness.table.read_bytes())
            histories.append(history_path.read_bytes())
            harness.set_labels(action)
        expected = harness.get_labels()
        harness.table.write_bytes(copies[copy_index % len(copies)])
        harness.reopen_store()
        harness.store.restore_lost_labels()
        assert harness.get_labels() == expected
        assert all(history_path.read_bytes().startswith(history) for history in histories)

    check_restoration()


def test_discarded_labels_are_not_reported_again_but_stay_in_history(harness, history_path):
    harness.table.write_text(TABLE)
    harness.store.reload()
    harness.store.table.discard_lost_labels()
    harness.reopen_store()
    assert not harness.get_lost_labels() and harness.table.read_text() == TABLE
    assert EDITS in [json.loads(line)["labels"] for line in history_path.read_text().splitlines()]
    harness.table.write_text(f"path,label\n{A},yellow\n{B},red\n")  # retyping a discarded label is not a reversion
    assert not harness.get_lost_labels()


def test_setting_label_resolves_only_its_own_loss(harness):
    harness.table.write_text(TABLE)
    harness.set_labels({A: "red"})  # the table already has this value
    harness.reopen_store()
    assert harness.get_lost_labels().keys() == {B, C}


def test_new_values_and_reordered_rows_are_not_losses(harness):
    harness.table.write_text(f"label;file\nyellow;<i>2.webp\npink;{A}\npink;{B}\n")
    assert not harness.get_lost_labels()


def test_row_that_repeats_directory_label_is_not_lost(root):
    harness = StoreHarness(root, f"path,label\n{DIRECTORY_LABELED_ID},red\n")
    harness.table.unlink()
    assert not harness.get_lost_labels()


def test_correction_survives_deletion_of_external_table(root, tmp_path):
    harness = StoreHarness(root, None, table=tmp_path / "labels.csv")
    harness.set_labels({DIRECTORY_LABELED_ID: "yellow"})
    harness.table.unlink()
    harness.set_labels({A: "red"})  # writes the directory's labels to the table again
    assert harness.get_lost_labels() == {DIRECTORY_LABELED_ID: ("yellow", "red")}


def test_labels_are_ordered_by_last_change_after_restart(harness):
    harness.set_labels({A: "red"})
    harness.reopen_store()
    assert list(harness.get_labels())[-2:] == [C, A]


@pytest.mark.parametrize("name", ["saved_comma.csv", "saved_semicolon.csv"])
def test_stale_copy_saved_by_libreoffice_is_restored(root, name):
    harness = StoreHarness(root, (FIXTURES / "libreoffice/opened.csv").read_bytes().decode())
    corrected_id, removed_id = "unlabeled/deep 2/0.jpg", "unlabeled/deep 1/0.jpg"
    harness.set_labels({corrected_id: "синий", removed_id: "", B: "007", C: "=green <b>"})
    expected = harness.get_labels()
    shutil.copy(FIXTURES / "libreoffice" / name, harness.table)
    assert harness.get_lost_labels() == {
        corrected_id: ("синий", "red"),
        removed_id: ("", "=green <b>"),
        A: ("007", "7"),
        B: ("007", ""),
        C: ("=green <b>", ""),
    }
    harness.store.restore_lost_labels()
    assert read_training_labels(root) == expected


def test_truncated_record_does_not_affect_other_records(harness, history_path):
    with history_path.open("a") as file:
        file.write('{"event": "review", "labels": {"unlab')
    harness.reopen_store()
    harness.set_labels({D: "red"})
    harness.table.write_text(TABLE)
    harness.reopen_store()
    assert harness.get_lost_labels() == LOST_EDITS | {D: ("red", "")}


def test_history_that_is_deleted_during_review_is_rewritten(harness, history_path):
    history_path.unlink()
    harness.table.write_text(TABLE)
    harness.store.reload()
    harness.reopen_store()
    assert harness.get_lost_labels() == LOST_EDITS


def test_failed_append_is_reported_and_retried(harness, monkeypatch, capsys):
    def open_unless_appending(path, mode="r", *args, **kwargs):
        if mode == "ab":
            raise OSError(errno.ENOSPC, "No space left on device")
        return open_path(path, mode, *args, **kwargs)

    open_path = history_file.Path.open
    with monkeypatch.context() as patch:
        patch.setattr(history_file.Path, "open", open_unless_appending)
        harness.set_labels({D: "red"})
    assert "Cannot append to the label history" in capsys.readouterr().err
    harness.set_labels({A: "pink"})
    harness.table.unlink()
    harness.reopen_store()
    assert harness.get_lost_labels().keys() == {A, C, D}


def test_concurrent_training_sees_no_lost_labels(harness):
    def write_labels():
        for index in range(30):
            harness.set_labels({D: "" if index % 2 else "red"})

    (writer := threading.Thread(target=write_labels)).start()
    try:
        while writer.is_alive():
            check_lost_labels(harness.settings, None)
    finally:
        writer.join()
    assert not harness.get_lost_labels()
