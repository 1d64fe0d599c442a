"""One server and one Chromium for all browser tests. Each test's edits are undone after it."""

import os
import shutil
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from playwright.sync_api import expect, sync_playwright

from ds3l_fast.core.logging import log_scope
from ds3l_fast.review_app import fitting, server
from tests.review_app.browser.review_page import ReviewPage
from tests.support.review import TIMEOUT_SECONDS, remove_label_files


@pytest.fixture(scope="package")
def browser_context():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=1000 * TIMEOUT_SECONDS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--disable-gpu", "--disable-background-networking", "--disable-component-update"],
            chromium_sandbox=not (hasattr(os, "geteuid") and os.geteuid() == 0),
        )
        yield browser.new_context(viewport={"width": 1366, "height": 650})
        browser.close()


@pytest.fixture(scope="package")
def shared_server(frozen_run):
    table = frozen_run.path.parent / "photos/labeled.csv"
    with (
        patch.object(fitting, "FULL_FIT_DEBOUNCE_SECONDS", 1),
        log_scope(quiet=True),
        server.open_review_session(frozen_run, None, None) as session,
        server.open_listener(0) as listener,
        server.run_server(session, listener) as url,
    ):
        yield SimpleNamespace(session=session, url=url, table=table)
    remove_label_files(table)


@pytest.fixture
def open_tab(browser_context, shared_server):
    """A function that opens a tab. A script error or a Content Security Policy violation fails the test."""
    tabs, errors, session = [], [], shared_server.session

    def open_page(fragment="kind=cluster&name=1"):
        page = browser_context.new_page()
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
        page.goto(f"{shared_server.url}#{fragment}")
        tabs.append(ReviewPage(page, shared_server.session, shared_server.table))
        expect(page.locator("#heading")).not_to_be_empty()
        return tabs[-1]

    yield open_page
    tab_ids = [tab.page.evaluate("sessionStorage.getItem('tab_id')") for tab in reversed(tabs)]
    for tab in tabs:
        tab.page.close()
    for tab_id in [*tab_ids, ""]:
        while session.revert_edit("undo", tab_id)["description"]:
            pass
    session.scheduler.wait_for_fit()
    assert not errors


@pytest.fixture
def tab(open_tab):
    """A tab that shows the first cluster."""
    return open_tab()
