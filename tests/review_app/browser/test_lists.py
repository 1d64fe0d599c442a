"""The page's lists, the audit, and sorting."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.review import find_rows

pytestmark = pytest.mark.slow


def test_reload_keeps_list_focus_and_undo(tab):
    tab.press_keys("u", "End")
    expect(tab.page.locator("#list-end")).to_be_in_viewport()
    position, heading = (tab.page.inner_text(selector) for selector in ("#selection-status", "#heading"))
    assert re.fullmatch(r"(\d+) of \1", position) and heading.startswith("Group")
    tab.press_keys("Home", "ArrowRight")
    assert tab.read_labels()
    tab.page.reload()
    tab.expect_text("#selection-status", "2 of")
    assert "Suggestions" not in tab.page.inner_text("#heading")
    tab.page.click("#undo")
    assert not tab.read_labels()


def test_find_similar_lists_query_first_and_back_returns(open_tab):
    tab = open_tab("kind=class&name=red")
    tab.get_tile(5).click()
    (query_id,) = tab.get_image_ids(5)
    tab.page.click("#find-similar")
    tab.expect_text("#heading", "Similar images")
    similar_ids = tab.get_image_ids(*range(10))
    assert similar_ids[0] == query_id and all("deep 0" in name or "/red/" in name for name in similar_ids)
    tab.page.go_back()
    tab.expect_text("#heading", "red")


def test_confirmed_label_leaves_suspect_list(open_tab, shared_server):
    shared_server.session.set_labels({find_rows(shared_server.session, "red")[-1]: "синий"})
    shared_server.session.scheduler.wait_for_fit(full=True)
    tab = open_tab("kind=label_issues")
    expect(tab.get_tile(0).locator(".caption")).to_have_text("red?")
    tab.page.click("#confirm-label")
    tab.expect_text("#heading", "0 images")
    assert list(tab.read_labels().values()) == ["синий"]


def test_class_is_renamed_and_merged(open_tab):
    tab = open_tab("kind=class&name=red")
    tab.page.click("#rename-class")
    tab.page.keyboard.type("crimson\n")
    tab.expect_text("#heading", "crimson")
    expect(tab.get_class_button("crimson").locator("kbd")).to_have_text("2")
    tab.page.click("#rename-class")
    tab.page.get_by_role("option", name="Merge into синий").click()
    expect(tab.page.locator("#classes button")).to_have_count(2)
    assert list(tab.read_labels().values()) == ["синий"] * 4


def test_audit_is_scored_without_training_labels(open_tab):
    tab = open_tab("kind=audit")
    tab.page.click("#draw-audit")
    tab.expect_text("#heading", "90 images")
    wrong_key = "3" if tab.get_tile(0).locator(".caption").inner_text() == "red?" else "2"
    tab.press_keys(wrong_key, "Enter", "Enter", "Enter")
    tab.expect_text("#audit-score", "3 of 4 correct")
    assert not tab.read_labels()
    tab.page.click("#finish-audit")
    assert len(tab.read_labels()) == 4


def test_sort_checks_directory_first_and_defers_listed_images(open_tab, tmp_path):
    tab = open_tab("kind=deferred")
    tab.expect_text("#accuracy", re.compile(r"Expected accuracy \d+%"))
    tab.page.click("#sort-images")
    tab.page.fill("[name=sort]", str(tab.table.parent / "sorted"))
    tab.page.click("#start-save")
    tab.expect_text("#save-preview", "inside the source")
    tab.page.fill("[name=sort]", str(tmp_path))
    tab.page.check("[value=expected]")
    tab.page.fill("[name=precision]", "99.9")
    tab.page.click("#start-save")
    tab.expect_text("#notices", "Sorted into")
    deferred_count = len(list(tmp_path.glob("_review/*")))
    assert deferred_count > 0
    tab.session.scheduler.wait_for_fit(full=True)
    tab.page.reload()
    tab.expect_text("#heading", f"Held for review · {deferred_count} image")
    tab.page.click(".notice.success button")
    tab.page.click("#sort-images")
    expect(tab.page.locator("[name=sort]")).to_have_value(str(tmp_path))
