"""`ReviewSession`: lists, labeling and saving, without HTTP."""

import pytest

from ds3l_fast import InputError, Run
from ds3l_fast.review_app.server import open_review_session
from ds3l_fast.review_app.snapshot import View
from tests.support.review import NEW_CLASS, get_tiles


def get_rows(tiles):
    return [tile["row"] for tile in tiles]


def list_pool_views(session):
    counts = session.get_state()["counts"]
    class_views = [View("class", entry["name"]) for entry in counts["classes"]]
    return class_views + [View("cluster", str(index + 1)) for index in range(len(counts["clusters"]))]


def get_displayed_outcomes(session):
    return {tile["id"]: view for view in list_pool_views(session) for tile in get_tiles(session, *view)}


def read_saved_outcomes(run):
    return {
        row["id"]: View("cluster", row["group"]) if row["unseen"] else View("class", row["prediction"])
        for row in run.scores()
    }


def find_yellow_rows(session):
    return [
        tile["row"] for view in list_pool_views(session) for tile in get_tiles(session, *view) if "<i>" in tile["id"]
    ]


def test_initial_state_matches_run(frozen_run, session):
    assert get_displayed_outcomes(session) == read_saved_outcomes(frozen_run)
    assert session.get_state()["is_saved"]


def test_new_class_propagates_to_similar_images(session):
    session.set_labels(dict.fromkeys(find_yellow_rows(session)[::5], NEW_CLASS))
    session.scheduler.wait_for_fit()
    assert len(get_tiles(session, "class", NEW_CLASS)) >= 27
    assert not session.get_state()["is_saved"]


def test_saved_run_matches_full_fit_and_is_sorted(session, tmp_path):
    session.set_labels(dict.fromkeys(find_yellow_rows(session)[::5], NEW_CLASS))
    session.start_sort(str(tmp_path / "new"), str(tmp_path / "sorted"))
    session.saver.wait_for_task()
    session.scheduler.wait_for_fit(full=True)
    assert get_displayed_outcomes(session) == read_saved_outcomes(Run(tmp_path / "new"))
    assert session.get_state()["is_saved"]
    assert len(list((tmp_path / "sorted").rglob("*.webp"))) == 30


def test_saving_over_existing_run_is_refused(frozen_run, session):
    with pytest.raises(InputError, match="already contains a run"):
        session.start_save(str(frozen_run.path))


def test_open_list_keeps_its_order_after_refit(session):
    list_id = session.open_list(View("class", "red"))["id"]
    rows = get_rows(session.get_page(list_id, 0)["tiles"])
    session.set_labels({rows[-1]: "синий"})
    session.scheduler.wait_for_fit()
    assert get_rows(session.get_page(list_id, 0)["tiles"]) == rows
    assert rows[-1] not in get_rows(get_tiles(session, "class", "red"))


def test_wrong_label_is_listed_as_issue_and_not_as_suggestion(session):
    row = get_tiles(session, "class", "red")[-1]["row"]
    session.set_labels({row: "синий"})
    session.scheduler.wait_for_fit()
    assert [(tile["row"], tile["prediction"]) for tile in get_tiles(session, "label_issues")] == [(row, "red")]
    assert row not in get_rows(get_tiles(session, "suggestions"))


def test_iterative_run_is_saved_with_table_outside_source(photo_run, tmp_path):
    source, run = photo_run
    with open_review_session(run, tmp_path / "labels.csv", None) as session:
        session.set_labels(dict.fromkeys(find_yellow_rows(session)[:4], "yellow"))
        session.start_save(str(tmp_path / "new"))
        session.saver.wait_for_task()
        assert session.get_state()["task"]["message"].startswith("Saved")
    assert Run(tmp_path / "new").config["classes"] == sorted([*run.config["classes"], "yellow"])
    assert not (source / "labeled.csv").exists()
