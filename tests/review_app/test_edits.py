"""Edits whose effect outlasts the session: digit keys, confirmed labels, class exclusions and the audit sample."""

from functools import partial

import pytest

from ds3l_fast import InputError, Run
from ds3l_fast.review_app import edits
from ds3l_fast.review_app.server import open_review_session
from ds3l_fast.review_app.shortcuts import assign_shortcuts
from tests.support.review import TIMEOUT_SECONDS, find_rows, get_tiles


def get_shortcuts(session):
    return {entry["name"]: entry["shortcut"] for entry in session.get_state()["counts"]["classes"]}


def test_removed_class_keeps_its_digit_until_no_other_is_free():
    assert assign_shortcuts(["b", "c"], {"a": 1, "b": 2}) == {"a": 1, "b": 2, "c": 3}
    previous = {name: digit for digit, name in enumerate("abcdefghi", 1)}
    shortcuts = assign_shortcuts("acdefghijk", previous)
    assert shortcuts["j"] == 2 and not {"b", "k"} & shortcuts.keys()


def test_digit_keys_confirmations_and_exclusions_persist_and_reach_saved_run(frozen_run, table, tmp_path):
    with open_review_session(frozen_run, None, None) as session:
        *_, labeled_row, excluded_row, suspect_row = find_rows(session, "red")
        session.set_labels({0: "-sorts first", 1: "-sorts first", suspect_row: "синий"})
        session.scheduler.wait_for_fit(full=True)
        (suspect_id,) = (tile["id"] for tile in get_tiles(session, "label_issues") if tile["row"] == suspect_row)
        (excluded_id,) = (tile["id"] for tile in get_tiles(session, "class", "red") if tile["row"] == excluded_row)
        session.set_labels({suspect_row: "синий"})
        session.apply_edit(partial(edits.plan_labels, labels={labeled_row: "red"}, excluded_rows=[excluded_row]))
        shortcuts = get_shortcuts(session)
    with open_review_session(frozen_run, None, None) as session:
        assert get_shortcuts(session) == shortcuts and shortcuts["-sorts first"] == 4
        assert suspect_id not in [tile["id"] for tile in get_tiles(session, "label_issues")]
        assert excluded_id not in [tile["id"] for tile in get_tiles(session, "class", "red")]
        session.start_save(str(tmp_path / "new"))
        session.saver.wait_for_task()
    run = Run(tmp_path / "new")
    assert suspect_id not in [row["id"] for row in run.scores("label_issues.csv")]
    assert [row["outcome"] != "red" for row in run.scores() if row["id"] == excluded_id] == [True]


def test_exclusion_alone_makes_run_stale(frozen_run, table):
    with open_review_session(frozen_run, None, None) as session:
        excluded_row = find_rows(session, "red")[0]
        assert session.get_state()["is_saved"]
        exclusion = {("excluded_classes", session._ids[excluded_row]): ["red"]}
        session.apply_edit(lambda _: edits.EditPlan("excluded 1 image", [], {}, exclusion))
        assert not session.get_state()["is_saved"]
    with open_review_session(frozen_run, None, None) as session:
        assert not session.get_state()["is_saved"]


def test_audit_certifies_sort_until_a_sampled_image_is_trained_on(session, table, tmp_path):
    session.apply_edit(partial(edits.plan_audit_draw, count=60))
    tiles = get_tiles(session, "audit")
    with pytest.raises(InputError, match="No image of an audit sample"):
        session.preview_sort(str(tmp_path), "audit", 0.8)
    labels = {tile["row"]: tile["prediction"] for tile in tiles}
    wrong_tile = next(tile for tile in tiles if tile["prediction"] != "red")
    session.apply_edit(partial(edits.plan_audit_labels, labels=labels | {wrong_tile["row"]: "red"}))
    session.start_sort("", str(tmp_path), "audit", 0.8)
    session.saver.wait_for_task(TIMEOUT_SECONDS)
    state = session.get_state()
    assert state["task"]["message"].startswith("Sorted into")
    assert state["is_saved"] and state["counts"]["audit"]["correct_count"] == 59
    content = (table.parent / wrong_tile["id"]).read_bytes()
    copies = [file for file in tmp_path.rglob("*") if file.is_file() and file.read_bytes() == content]
    assert [file.relative_to(tmp_path).parts[0] for file in copies] == ["red"]

    session.set_labels({wrong_tile["row"]: "red"})
    session.scheduler.wait_for_fit()
    assert session.get_state()["counts"]["audit"]["correct_count"] <= 59
    with pytest.raises(InputError, match="1 image of the audit sample"):
        session.preview_sort(str(tmp_path), "audit", 0.8)


def test_sort_reports_missing_image_until_dismissed(session, table, tmp_path):
    image = table.parent / "unlabeled/deep 0/0.jpg"
    image.rename(hidden_path := tmp_path / "hidden.jpg")
    try:
        session.start_sort(str(tmp_path / "new"), str(tmp_path / "sorted"))
        session.saver.wait_for_task()
    finally:
        hidden_path.rename(image)
    session.set_labels({0: "red"})
    (notice,) = (notice for notice in session.get_state()["notices"] if "deep 0/0.jpg" in str(notice))
    session.saver.dismiss_notice(notice["id"])
    assert notice not in session.get_state()["notices"]
