"""The notice for lost labels, and its actions."""

import pytest

from ds3l_fast import InputError
from ds3l_fast.review_app.handlers import HANDLERS
from tests.support.review import get_tiles


def run_action(session, notice, label):
    (action,) = (action for action in notice["actions"] if action["label"] == label)
    HANDLERS[action["route"]](session, action["body"])


@pytest.mark.parametrize(("is_undone", "expected_class"), [(False, "top"), (True, "tee")])
def test_class_rename_applies_to_lost_labels(session, table, is_undone, expected_class):
    session.set_labels({20: "tee"})
    stale_content = table.read_bytes()
    session.set_labels({21: "tee"})
    table.write_bytes(stale_content)
    HANDLERS["rename_class"](session, {"old_name": "tee", "new_name": "top"})
    if is_undone:
        session.revert_edit("undo")
    assert session.get_config()["lost_label_count"] == 1
    session.restore_lost_labels()
    assert [session._labels[row] for row in (20, 21)] == [expected_class] * 2
    assert session.get_config()["lost_label_count"] == 0


def test_notice_lists_lost_labels_and_restores_or_discards_them(session, table):
    session.set_labels({20: "red"})
    stale_content = table.read_bytes()
    session.set_labels({20: "синий"})
    image_id = get_tiles(session, "labeled")[0]["id"]
    table.write_bytes(stale_content)
    (first_notice,) = session.get_state()["notices"]
    assert first_notice["details"] == [f"{image_id}: синий -> red"]
    assert session.get_state()["notices"] == [first_notice]
    run_action(session, first_notice, "Restore")
    assert get_tiles(session, "labeled")[0]["label"] == "синий"

    table.write_bytes(stale_content)  # the spreadsheet saves again
    (second_notice,) = session.get_state()["notices"]
    assert second_notice["id"] != first_notice["id"]
    with pytest.raises(InputError, match="nothing was discarded"):
        run_action(session, first_notice, "Keep the file as it is")
    run_action(session, second_notice, "Keep the file as it is")
    assert not session.get_state()["notices"] and table.read_bytes() == stale_content
