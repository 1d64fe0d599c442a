"""Selecting and labeling images by mouse and keyboard."""

import pytest
from playwright.sync_api import expect

from tests.support.review import NEW_CLASS

pytestmark = pytest.mark.slow


def test_ctrl_click_extends_clicked_selection_and_class_click_labels_it(tab):
    tab.get_tile(1).click()
    for index in 3, 4:
        tab.get_tile(index).click(modifiers=["Control"])
    tab.get_tile(6).locator(".checkbox").click()
    tab.get_class_button("red").click()
    assert tab.read_labels() == dict.fromkeys(tab.get_image_ids(1, 3, 4, 6), "red")
    tab.get_class_button("red").click()  # with no selection
    tab.expect_text("#heading", "red")


def test_arrow_key_after_click_labels_focused_image(tab):
    tab.get_tile(1).click()
    tab.press_keys("ArrowRight", "2")
    assert tab.read_labels() == dict.fromkeys(tab.get_image_ids(2), "red")


def test_drag_selects_rectangle_and_drop_on_class_labels(tab):
    tab.drag_between(tab.get_tile(1), tab.get_tile(9))
    assert tab.get_selected_indices() == [1, 2, 8, 9]
    tab.drag_between(tab.get_tile(2), tab.get_class_button("red"))
    tab.drag_between(tab.get_tile(4), tab.get_class_button("синий"))
    expected = dict.fromkeys(tab.get_image_ids(1, 2, 8, 9), "red") | dict.fromkeys(tab.get_image_ids(4), "синий")
    assert tab.read_labels() == expected


def test_lightbox_labels_shown_image_and_keeps_selection(tab):
    tab.press_keys("Space", "ArrowRight", "Space", "ArrowRight", "v", "2")
    assert tab.read_labels() == dict.fromkeys(tab.get_image_ids(2), "red")
    tab.page.click("#close-lightbox")
    assert tab.get_selected_indices() == [0, 1]


def test_naming_cluster_keeps_labels_and_excludes_unchecked_images(tab):
    labeled_id, excluded_id, *checked_ids = tab.get_image_ids(*range(12))
    tab.page.set_viewport_size({"width": 640, "height": 400})
    tab.press_keys("2", "n")
    candidates = tab.page.locator("#candidates label")
    for candidate in candidates.all():
        expect(candidate).to_be_in_viewport(ratio=0.99)
    checked_ids = checked_ids[: candidates.count() - 2]
    candidates.nth(1).click()
    tab.page.keyboard.type(f"{NEW_CLASS}\n")
    assert tab.read_labels() == {labeled_id: "red"} | dict.fromkeys(checked_ids, NEW_CLASS)
    expect(tab.page.locator("#classes .name").last).to_have_text(NEW_CLASS)
    tab.expect_text("#tile-1 .detail", f"not {NEW_CLASS}")
    assert tab.get_image_ids(1) == [excluded_id]  # the list keeps its order


def test_sidebar_keeps_focus_across_refit(tab):
    tab.get_class_button("red").focus()
    tab.session.set_labels({50: "a new class"})
    expect(tab.page.locator("#refresh")).to_be_visible()
    tab.press_keys("Enter", "Enter")
    tab.expect_text("#heading", "red")
    expect(tab.get_class_button("red")).to_be_focused()
    assert len(tab.read_labels()) == 1


def test_label_dialog_lists_every_class_and_dialogs_close_by_mouse(tab):
    long_name = "Tomato___Tomato_Yellow_Leaf_Curl_Virus"
    tab.session.set_labels({20 + index: f"class {index}" for index in range(26)} | {50: long_name})
    expect(tab.page.locator("#classes button")).to_have_count(30)
    for button in "#enter-label", "#show-help", "#sort-images", "#label-cluster":
        tab.page.click(button)
        tab.page.click("dialog[open] .cancel")
    tab.page.click("#enter-label")
    tab.page.mouse.click(800, 400)
    tab.page.click("#enter-label")
    expect(tab.page.locator("#label-options li")).to_have_count(31)
    tab.page.get_by_role("option", name=long_name).click()
    assert tab.read_labels()[tab.get_image_ids(0)[0]] == long_name
    assert tab.get_tile(0).locator(".caption").evaluate("caption => caption.scrollHeight <= caption.clientHeight")
