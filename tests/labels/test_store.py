"""`LabelStore`: its edits to the user's label table, their validation, and undo."""

import errno
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ds3l_fast import Ds3lError, InputError
from ds3l_fast.labels.table_editor import lock_label_table
from tests.support.images import make_photos
from tests.support.label_store import DIRECTORY_LABELED_ID, A, B, C, D, StoreHarness, read_training_labels

TABLES = {
    "none": None,
    "header only": "label,path\n",
    "semicolons": f'\ufeffNote;File;Class\r\n"two\r\nlines; here";{A};red\r\n\r\n;{B};\r\n',
    "no header": f"{A},red\n{B},red",
    "suggestions": f"path,label,guess,reason\r\n{A},,red,Typical\r\n{B},,red,Typical\r\n",
    "title and bare names": "My labels\nid\tbreed\n<i>0\tred\n<i>1\tred\n",
    "scores": f"id,prediction,confidence,unseen\n{A},red,0.9,1\n{B},red,0.8,0\n",
    "scores with outcomes": f"id,prediction,unseen,outcome\n{A},red,1,_unseen\n{B},red,0,red\n",
    "appended sheet": f"path,label\n{A},red\nlabel;note;file\nred;x;{B}\npath|label",
    "one image twice": f"path,label\n{A},red\n<i>0.webp,red\n",
}
LABELS = ["red", "yellow", "_unseen", "=1+1", 'a,b;"c"', "<b>ü", ""]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return make_photos(tmp_path_factory.mktemp("photos"))


@pytest.mark.parametrize("text", TABLES.values(), ids=TABLES)
def test_edits_are_read_by_train_and_fully_undone(root, text):
    actions = st.dictionaries(st.sampled_from([A, B, C, D]), st.sampled_from(LABELS), min_size=1)

    @given(st.lists(actions, min_size=1, max_size=3))
    def check_edits(actions):
        harness = StoreHarness(root, text)
        expected = before = harness.get_labels()
        edits = []
        for action in actions:
            edits.append(harness.set_labels(action))
            expected = {name: label for name, label in (expected | action).items() if label}
        assert harness.get_labels() == read_training_labels(root) == expected
        for edit in reversed(edits):
            harness.store.revert_edit(edit)
        assert harness.get_labels() == before
        if text is None:
            assert not harness.table.exists()
        elif "prediction" not in text:  # labeling a row _unseen overwrites its predicted class
            assert harness.table.read_bytes() == text.encode() or harness.table.read_text() == text + "\n"

    check_edits()


def test_edit_preserves_other_cells_and_format(root):
    harness = StoreHarness(root, TABLES["semicolons"])
    edit = harness.set_labels({A: "yellow", C: "=green <b>", DIRECTORY_LABELED_ID: "yellow"})
    assert harness.table.read_bytes().decode() == (
        f'\ufeffNote;File;Class\r\n"two\r\nlines; here";{A};yellow\r\n\r\n;{B};\r\n'
        f";{C};'=green <b>\r\n;{DIRECTORY_LABELED_ID};yellow\r\n"
    )
    harness.store.revert_edit(edit)
    assert harness.get_labels()[DIRECTORY_LABELED_ID] == "red"


def test_undoing_only_label_of_sheet_is_not_mistaken_for_overwritten_table(root):
    harness = StoreHarness(root, TABLES["suggestions"])
    harness.store.revert_edit(harness.set_labels({C: "red"}))
    harness.reopen_store()
    assert C not in read_training_labels(root) and not harness.get_lost_labels()


def test_external_edit_survives_labeling_and_undo(root):
    harness = StoreHarness(root, None)
    first_edit = harness.set_labels({A: "red", B: "red"})
    harness.table.write_text(f"path,label\n{A},red\n{B},yellow\n{C},yellow\n")
    harness.store.revert_edit(harness.set_labels({D: "red"}))
    harness.store.revert_edit(first_edit)
    assert harness.table.read_text() == f"path,label\n{B},yellow\n{C},yellow\n"


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({B: "Red"}, "(?i)spell"),
        ({B: "new", C: "NEW"}, "(?i)spell"),
        ({B: "a\nb"}, "control character"),
        ({B: "\ud800"}, "control character"),
        ({B: '{"choices": [1, 2]}'}, "labeled.csv, line 3"),
        ({DIRECTORY_LABELED_ID: ""}, "from its directory"),
    ],
)
def test_labels_that_train_would_refuse_are_not_written(root, labels, message):
    harness = StoreHarness(root, text := f"path,label\n{A},red\n")
    with pytest.raises(InputError, match=message):
        harness.set_labels(labels)
    assert harness.table.read_text() == text
    assert not harness.get_lost_labels()


def test_externally_corrupted_table_is_not_modified(root):
    harness = StoreHarness(root, None)
    harness.table.write_text(text := "path,label\nmissing.jpg,red\n")
    with pytest.raises(InputError, match="line 2: no image matches"):
        harness.set_labels({A: "red"})
    assert harness.table.read_text() == text


def test_full_disk_leaves_table_unchanged(root, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    harness = StoreHarness(root, text := f"path,label\n{A},red\n")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(Ds3lError, match="No space left"):
        harness.set_labels({B: "red"})
    assert harness.table.read_text() == text
    assert B not in harness.get_labels()


def test_external_table_gets_all_labels_even_beside_copy_of_source(root, photos):
    harness = StoreHarness(root, text := f"path,label\n{A},red\n", table=photos / "external.csv")
    expected = harness.get_labels() | {B: "yellow"}
    harness.set_labels({B: "yellow"})
    assert read_training_labels(root, labeled=str(harness.table)) == expected
    assert (root / "labeled.csv").read_text() == text


def test_table_gets_all_labels_if_run_reads_only_directory(root):
    harness = StoreHarness(root, None, labeled=str(root / "labeled"))
    harness.set_labels({A: "red"})
    assert not harness.store.is_read_by_run
    assert len(read_training_labels(root, labeled=str(harness.table))) == 13


def test_second_lock_is_refused_even_through_symlink(tmp_path):
    (table := tmp_path / "labeled.csv").touch()
    (link := tmp_path / "link.csv").symlink_to(table)
    with lock_label_table(table), pytest.raises(InputError, match="Another review"), lock_label_table(link):
        pass


def test_lock_file_is_removed_on_release(tmp_path):
    with lock_label_table(tmp_path / "labeled.csv"):
        assert list(tmp_path.iterdir())
    assert not list(tmp_path.iterdir())


def test_lock_refuses_path_that_cannot_be_created(tmp_path):
    (file := tmp_path / "labeled.csv").touch()
    with pytest.raises(InputError, match="Cannot write .* --labels"), lock_label_table(file / "nested.csv"):
        pass


def test_lock_refuses_read_only_table(tmp_path, monkeypatch):
    (table := tmp_path / "labeled.csv").touch()
    monkeypatch.setattr(os, "access", lambda *_: False)  # simulates a read-only file, even for the root user
    with pytest.raises(InputError, match="read-only"), lock_label_table(table):
        pass
