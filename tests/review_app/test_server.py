"""`review`, from Python and from the command line."""

import threading
from dataclasses import replace
from urllib.parse import urlsplit

import pytest

from ds3l_fast import InputError, Run, review
from ds3l_fast.cli.app import app
from ds3l_fast.review_app import server
from tests.support.review import send_request


@pytest.fixture
def printed_urls(monkeypatch, capsys):
    """Make `review` label one image through its printed URL and then receive Ctrl-C. Collects those URLs."""
    urls = []

    def label_and_interrupt():
        urls.append(capsys.readouterr().out.strip())
        assert send_request(urls[-1], "api/label", {"labels": {"20": "_unseen"}}).status == 200
        raise KeyboardInterrupt

    monkeypatch.setattr(server, "_wait_for_interrupt", label_and_interrupt)
    return urls


def test_interrupt_stops_threads_and_returns_run(frozen_run, table, printed_urls):
    assert review(frozen_run, browser=False, quiet=True) is frozen_run
    assert not [thread for thread in threading.enumerate() if thread.name in ("serve", "refit", "watch")]


def test_cli_prints_loopback_url_and_saves_labels(frozen_run, table, printed_urls):
    app(["review", str(frozen_run.path), "--no-browser"], standalone_mode=False)
    assert [urlsplit(url).hostname for url in printed_urls] == ["127.0.0.1"]
    assert table.read_text().endswith(",_unseen\n")


def test_port_in_use_is_reported(frozen_run):
    with server.open_listener(0) as listener, pytest.raises(InputError, match="Cannot listen on port"):
        review(frozen_run, port=listener.getsockname()[1], browser=False)


@pytest.mark.parametrize(("source", "message"), [("digits", "no image files"), ("/no/photos", "no longer exists")])
def test_run_without_image_files_is_refused(frozen_run, source, message):
    run = Run(frozen_run.path)
    run.settings = replace(run.settings, source=source)
    with pytest.raises(InputError, match=message):
        review(run, browser=False)
