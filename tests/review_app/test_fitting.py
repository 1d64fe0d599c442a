"""`RefitScheduler`, with stub fits that block until the test releases them."""

import threading
from functools import partial
from types import SimpleNamespace

import pytest

from ds3l_fast.review_app import fitting
from tests.support.review import TIMEOUT_SECONDS


@pytest.fixture
def burst(monkeypatch):
    """Send three requests while both workers fit a first one. The full fits finish last, and the second one fails."""
    monkeypatch.setattr(fitting, "FULL_FIT_DEBOUNCE_SECONDS", 0)
    calls, release_events = [], {"incremental": threading.Event(), "full": threading.Event()}
    started = threading.Semaphore(0)

    def run_fit(kind, labels):
        calls.append((kind, len(labels)))
        started.release()
        release_events[kind].wait(TIMEOUT_SECONDS)
        if kind == "full" and len(labels) > 1:
            raise MemoryError
        return kind, len(labels)

    scheduler = fitting.RefitScheduler("initial", partial(run_fit, "incremental"), partial(run_fit, "full"))
    scheduler.request_fit({0: "a"})
    assert started.acquire(timeout=TIMEOUT_SECONDS) and started.acquire(timeout=TIMEOUT_SECONDS)
    for label_count in 2, 3, 4:
        scheduler.request_fit(dict.fromkeys(range(label_count), "a"))
    was_stale = scheduler.is_stale
    release_events["incremental"].set()
    scheduler.wait_for_fit()
    release_events["full"].set()
    scheduler.wait_for_fit(full=True)
    scheduler.close()
    return SimpleNamespace(scheduler=scheduler, calls=calls, was_stale=was_stale)


def test_snapshot_is_stale_until_latest_request_is_fitted(burst):
    assert burst.was_stale and not burst.scheduler.is_stale


def test_requests_during_fit_are_coalesced(burst):
    assert sorted(burst.calls) == [("full", 1), ("full", 4), ("incremental", 1), ("incremental", 4)]


def test_outdated_full_fit_does_not_replace_newer_snapshot(burst):
    assert burst.scheduler.snapshot == ("incremental", 4)


def test_failed_fit_is_reported(burst):
    assert "MemoryError" in burst.scheduler.error
