"""Reviewing a directory with no labels, and changing its images while the page is open."""

import json
import shutil
import threading

import numpy as np
import pytest

from ds3l_fast import InputError, review
from ds3l_fast.core.logging import log_scope
from ds3l_fast.review_app import edits, loader, server, startup_relocation, watcher
from ds3l_fast.review_app.row_order import DatasetChanges, compare_datasets
from ds3l_fast.review_app.session import ReviewSession
from ds3l_fast.solvers import presets
from tests.support.images import FROZEN_BACKBONE, get_color_name, make_unlabeled_photos, write_image
from tests.support.label_store import read_training_labels
from tests.support.review import TIMEOUT_SECONDS, get_tiles, send_request


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A directory of 60 unlabeled images that is read in stages of 16, and polled only by `update_session`."""
    resolve_settings = presets.resolve_settings
    monkeypatch.setattr(presets, "resolve_settings", lambda options, *_: resolve_settings(options | FROZEN_BACKBONE))
    monkeypatch.setattr(loader, "MIN_STAGE_SIZE", 16)
    monkeypatch.setattr(loader, "MIN_STAGE_SECONDS", 0)
    monkeypatch.setattr(watcher.SourceWatcher, "_poll_source", lambda _: None)
    monkeypatch.chdir(tmp_path)
    return make_unlabeled_photos(tmp_path / "photos")


@pytest.fixture
def session(source, monkeypatch):
    """A session that has read all of `source`, and trained no run."""
    monkeypatch.setattr(loader, "MIN_STAGE_SIZE", 1000)
    monkeypatch.setattr(ReviewSession, "start_initial_save", lambda _: None)
    with log_scope(quiet=True), server.open_review_session(source, None, None) as session:
        session.watcher.update_session()
        yield session


def get_ids(session):
    return session._get_content().ids


def label_images(session, ids):
    session.set_labels({get_ids(session).index(image_id): get_color_name(image_id) for image_id in ids})


def get_labels(session):
    return {tile["id"]: tile["label"] for tile in get_tiles(session, "labeled")}


def update_and_get_notices(session):
    session.watcher.update_session()
    return session.get_state()["notices"]


def test_labeling_starts_before_the_last_image_and_ends_in_a_matching_run(source):
    with log_scope(quiet=True), server.open_review_session(source, None, None) as session:
        state, first_ids = session.get_state(), get_ids(session)
        assert (state["progress"]["done"], state["progress"]["total"]) == (16, 60)
        assert state["counts"]["pool"] == 16 and state["counts"]["clusters"] and not state["counts"]["classes"]
        label_images(session, [tile["id"] for tile in get_tiles(session, "suggestions")[:6]])
        session.watcher.update_session()
        session.saver.wait_for_task()
        session.scheduler.wait_for_fit(full=True)
        state, ids, snapshot = session.get_state(), get_ids(session), session.scheduler.snapshot
    assert ids[:16] == first_ids and state["dataset_version"] == 0
    assert state["progress"] is None and state["is_saved"]
    confidence = {row["id"]: row["confidence"] for row in session.saver.latest_run.scores()}
    assert snapshot.confidence == pytest.approx(np.array([confidence[image_id] for image_id in ids]), abs=1e-5)
    assert [snapshot.get_outcome(row) for row in range(60)] == [get_color_name(image_id) for image_id in ids]


def test_page_reports_progress_before_the_session_exists(source, monkeypatch, capsys):
    responses = []

    def request_page_and_interrupt(_):
        url = capsys.readouterr().out.strip()
        responses.extend([send_request(url), send_request(url, "api/state", {"version": ""})])
        responses.append(send_request(url, "/wrong-token/api/state", {"version": ""}))
        raise KeyboardInterrupt

    monkeypatch.setattr(loader.SourceLoader, "load_dataset", request_page_and_interrupt)
    assert review(source, browser=False, quiet=True) is None
    assert [response.status == 200 for response in responses] == [True, True, False]
    state = json.loads(responses[1].body)
    assert (state["is_ready"], state["title"], state["progress"]["done"]) == (False, "photos", 16)


def test_moved_images_keep_their_rows_and_labels(source, session):
    label_images(session, ["red-0.png", "train/green-0.png"])
    expected_ids = [image_id.replace("train/", "renamed/") for image_id in get_ids(session)]
    (source / "train").rename(source / "renamed")
    assert [notice["text"] for notice in update_and_get_notices(session)] == ["The images have changed: 20 moved."]
    assert get_ids(session) == expected_ids and session.dataset_version == 0
    assert get_labels(session) == {"red-0.png": "red", "renamed/green-0.png": "green"}


def rename_files(source, renames):
    for old_id, new_id in renames:
        (source / old_id).rename(source / new_id)


RED_ID, GREEN_ID = "red-0.png", "train/green-0.png"


def test_labels_follow_content_when_a_path_is_reused(source, session):
    label_images(session, [RED_ID, GREEN_ID])
    for renames, expected_labels in [
        ([(RED_ID, "z.png"), ("train/green-1.png", RED_ID)], {"z.png": "red", GREEN_ID: "green"}),
        ([("z.png", "t.png"), (GREEN_ID, "z.png"), ("t.png", GREEN_ID)], {"z.png": "green", GREEN_ID: "red"}),
        ([("red-1.png", "z.png")], {GREEN_ID: "red"}),
    ]:
        rename_files(source, renames)
        assert [notice["severity"] for notice in update_and_get_notices(session)] == ["info"]
        assert get_labels(session) == expected_labels
    assert len(get_ids(session)) == len(set(get_ids(session))) == 59


def test_audit_stays_void_when_other_images_are_removed(source, session, tmp_path):
    label_images(session, [RED_ID, GREEN_ID])
    session.apply_edit(lambda content: edits.plan_audit_draw(content, 3))
    session.apply_edit(lambda content: edits.plan_audit_labels(content, dict.fromkeys(content.audit.guesses, "red")))
    write_image(source / "new.png", (200, 40, 40), 5000)
    session.watcher.update_session()
    (source / RED_ID).unlink()
    (source / "red-1.png").rename(source / "moved.png")
    session.watcher.update_session()
    with pytest.raises(InputError, match="predates 1 image,"):
        session.preview_sort(str(tmp_path / "sorted"), "audit", 0.5)


def test_restore_after_rename_of_file_leaves_a_trainable_table(source, session):
    label_images(session, [RED_ID, GREEN_ID])
    stale_content = (source / "labeled.csv").read_bytes()
    rename_files(source, [(RED_ID, "z.png")])
    session.watcher.update_session()
    (source / "labeled.csv").write_bytes(stale_content)
    session.restore_lost_labels()
    assert read_training_labels(source) == {"z.png": "red", GREEN_ID: "green"}


@pytest.mark.parametrize("is_digest_known", [True, False])
def test_labels_survive_renames_while_server_is_stopped(source, monkeypatch, is_digest_known):
    monkeypatch.setattr(loader, "MIN_STAGE_SIZE", 1000)
    monkeypatch.setattr(ReviewSession, "start_initial_save", lambda _: None)
    with log_scope(quiet=True), server.open_review_session(source, None, None) as session:
        label_images(session, [RED_ID, GREEN_ID])
    rename_files(source, [(RED_ID, "z.png")])
    if is_digest_known:
        rename_files(source, [(GREEN_ID, RED_ID)])
    else:
        monkeypatch.setattr(startup_relocation, "get_cached_digests", lambda files: [b""] * len(files))
    with log_scope(quiet=True), server.open_review_session(source, None, None) as session:
        details = [notice["details"] for notice in session.get_state()["notices"]]
        if is_digest_known:
            assert not details and get_labels(session) == {"z.png": "red", RED_ID: "green"}
        else:
            assert details == [[f"{RED_ID}: red"]]
            rename_files(source, [("z.png", RED_ID)])
            session.watcher.update_session()
            session.restore_lost_labels()
            assert read_training_labels(source) == {RED_ID: "red", GREEN_ID: "green"}


def test_label_of_removed_image_returns_with_its_file(source, session, tmp_path):
    label_images(session, ["red-0.png", "red-1.png"])
    shutil.move(source / "red-0.png", tmp_path)
    (source / "broken.png").write_text("no image")
    details = [notice["details"][0].partition(": ")[0] for notice in update_and_get_notices(session)]
    assert sorted(details) == ["broken.png", "red-0.png"]
    assert len(get_ids(session)) == 59 and session.dataset_version == 1
    assert get_labels(session) == {"red-1.png": "red"}
    shutil.move(tmp_path / "red-0.png", source / "train")
    session.watcher.update_session()
    assert get_labels(session) == {"red-1.png": "red", "train/red-0.png": "red"}


def test_empty_source_is_reported_and_loses_no_label(source, session, tmp_path):
    label_images(session, ["red-0.png"])
    table = (source / "labeled.csv").read_bytes()
    source.rename(tmp_path / "unmounted")
    assert "error" in [notice["severity"] for notice in update_and_get_notices(session)]
    (tmp_path / "unmounted").rename(source)
    assert not update_and_get_notices(session)
    assert (source / "labeled.csv").read_bytes() == table and get_labels(session) == {"red-0.png": "red"}


@pytest.mark.parametrize(("color", "is_announced"), [((200, 40, 40), False), ((230, 230, 230), True)])
def test_only_a_batch_unlike_the_pool_is_announced(source, session, color, is_announced):
    for index in range(30):
        write_image(source / f"new/{index}.png", color, 3000 + index)
    views = [action["view"] for notice in update_and_get_notices(session) for action in notice.get("actions", ())]
    counts = session.get_state()["counts"]
    assert counts["pool"] == 90 and len(views) == len(counts["extra_lists"]) == is_announced
    if is_announced:
        tiles = get_tiles(session, **views[0])
        assert {tile["id"] for tile in tiles} == {f"new/{index}.png" for index in range(30)} and tiles[0]["reason"]


def test_thread_detects_an_image_that_is_added_to_a_run(frozen_run, table, monkeypatch):
    monkeypatch.setattr(watcher, "POLL_INTERVAL_SECONDS", 0.05)
    file, is_replaced, replace_dataset = (
        table.parent / "unlabeled/new.png",
        threading.Event(),
        ReviewSession.replace_dataset,
    )
    monkeypatch.setattr(ReviewSession, "replace_dataset", lambda *args: replace_dataset(*args) or is_replaced.set())
    with log_scope(quiet=True), server.open_review_session(frozen_run, None, None) as session:
        assert session.get_state()["is_saved"]
        write_image(file, (200, 40, 40), 4000)
        is_replaced.wait(TIMEOUT_SECONDS)
        is_saved, last_id = session.get_state()["is_saved"], get_ids(session)[-1]
    file.unlink()
    assert (is_saved, last_id) == (False, "unlabeled/new.png")


def test_identical_files_are_matched_one_to_one():
    previous, current = {"a": b"1", "b": b"1", "c": b"2", "d": b"3"}, {"e": b"1", "c": b"4", "d": b"3", "f": b"3"}
    assert compare_datasets(previous, current) == DatasetChanges(["f"], {"a": "e"}, ["b"], ["c"])
