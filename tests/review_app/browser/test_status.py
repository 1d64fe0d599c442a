"""What the page reports about saving, fitting and the connection. Playwright's routes simulate network failures."""

import itertools

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.slow


def test_undo_and_redo_are_per_tab_and_name_the_image(open_tab):
    first_tab, second_tab = open_tab(), open_tab()
    first_id, second_id = first_tab.get_image_ids(0, 1)
    first_tab.press_keys("2")
    first_tab.expect_text("#activity", "Updating predictions")
    second_tab.press_keys("ArrowRight", "u")
    assert second_tab.read_labels() == {first_id: "red", second_id: "_unseen"}
    first_tab.press_keys("z", "z")
    assert first_tab.read_labels() == {second_id: "_unseen"}
    first_tab.press_keys("y")
    first_tab.expect_text("#message", f"Redone: labeled {first_id.rpartition('/')[2]} as red")
    expect(first_tab.page.locator("#message img")).to_have_count(1)
    assert first_tab.read_labels() == {first_id: "red", second_id: "_unseen"}
    expect(first_tab.page.locator("#activity")).to_be_empty()


def test_edit_is_applied_once_if_its_response_is_lost(tab):
    attempt_numbers = itertools.count(1)

    def drop_first_response(route):
        response = route.fetch()
        return route.abort() if next(attempt_numbers) == 1 else route.fulfill(response=response)

    tab.page.route("**/api/undo", drop_first_response)
    tab.press_keys("2", "2", "z")
    assert tab.read_labels() == dict.fromkeys(tab.get_image_ids(0), "red")
    assert next(attempt_numbers) == 3
    expect(tab.page.locator("#error-banner")).to_be_hidden()


def test_unresponsive_server_is_reported_and_edits_are_saved_later(tab):
    is_paused = True
    tab.page.route("**/api/*", lambda route: None if is_paused else route.continue_())
    tab.press_keys("2", "u")
    tab.expect_text("#error-banner", "not responding")
    tab.expect_text("#save-status", "2 changes not saved")
    is_paused = False
    tab.expect_text("#save-status", "Changes saved")
    assert tab.read_labels() == dict(zip(tab.get_image_ids(0, 1), ["red", "_unseen"], strict=True))
    expect(tab.page.locator("#error-banner")).to_be_hidden()


def test_refused_label_is_reported_without_covering_controls(tab):
    tab.press_keys("l")
    tab.page.keyboard.type("unseen")
    tab.page.get_by_role("option", name="New class").click()
    tab.expect_text("#notices", "Not saved")
    notice, heading = (tab.page.locator(selector).bounding_box() for selector in ("#notices", ".heading"))
    assert notice["y"] + notice["height"] <= heading["y"]
    expect(tab.get_tile(0)).to_contain_class("focused")
    assert not tab.read_labels()


def test_malformed_table_is_reported_with_its_line(tab):
    tab.table.write_text('path,label\n"open,red\n')
    try:
        tab.expect_text("#error-banner", "line 2")
    finally:
        tab.table.unlink()


def test_lost_label_is_reported_and_restored(tab):
    tab.press_keys("2")
    labels = tab.read_labels()
    tab.table.write_text("path,label\n")
    restore_button = tab.page.get_by_role("button", name="Restore")
    expect(restore_button).to_be_visible()
    expect(tab.page.locator("#save-status")).to_be_empty()
    restore_button.click()
    assert tab.read_labels() == labels != {}
