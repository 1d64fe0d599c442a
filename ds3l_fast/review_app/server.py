"""`review`: serves the review page of a run or a directory of images on the loopback interface until Ctrl-C."""

import os
import secrets
import socket
import threading
import time
import webbrowser
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp

from ds3l_fast.core.logging import logger, use_log_scope
from ds3l_fast.review_app.routes import build_app
from ds3l_fast.review_app.session import ReviewSession
from ds3l_fast.review_app.startup import StartupApp
from ds3l_fast.review_app.target import lock_review_target, start_session
from ds3l_fast.runs.run import Run
from ds3l_fast.standalone.errors import InputError

LOOPBACK_ADDRESS = "127.0.0.1"


@use_log_scope
def review(
    run: Run | str | Path,
    *,
    labels: str | Path | None = None,
    port: int = 0,
    browser: bool = True,
    device: str | None = None,
    quiet: bool = False,
) -> Run | None:
    """Serve a local page for labeling a run's images, print its URL, and block until Ctrl-C.

    The server listens on 127.0.0.1 only, and the URL contains a random access token. Images that are added,
    moved or removed while it runs are detected.

    Args:
        run: A finished run on a directory of images, or the run's directory. It is not modified. Any other
            directory is a source of images, with or without labels. It is trained on, into a new directory under
            `runs/`, once all images have been read, and labeling can start before that.
        labels: The CSV file that labels are written to. By default the run's label table, or else labeled.csv in
            its source.
        port: The TCP port. 0 selects a free one.
        browser: Open the URL in a web browser.
        device: The device that extracts uncached features and trains saved runs. By default "cpu" if `run` was
            set to it, and otherwise "auto".
        quiet: Suppress all output except the URL.

    Returns:
        The last run that was saved from the page, or else `run`. None if a source was still being read.

    Raises:
        InputError: `run` has no image files or uses a custom module, `port` is unavailable, or the label table is
            read-only or in use by another review.
    """
    with open_listener(port) as listener, lock_review_target(run, labels, device) as target, ExitStack() as stack:
        loader, session = target.loader, None
        app = StartupApp(
            _create_token(), Path(target.settings.source).name, lambda: loader.progress if loader else None
        )
        with _serve_app(app, app.token, listener) as url, suppress(KeyboardInterrupt):
            print(url, flush=True)
            logger.info("Open that URL to review the images. Each label is saved immediately. Press Ctrl-C to stop.")
            if browser:  # in a thread, since webbrowser.open blocks on a text-mode browser
                threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
            app.attach_session(session := stack.enter_context(start_session(target)))
            _wait_for_interrupt()
        if session is None:
            return target.run
        logger.info("Your labels are saved. Waiting for background tasks; press Ctrl-C again to exit immediately.")
        stack.close()  # first, since the watcher may start a task
        session.saver.wait_for_task()
        return session.saver.latest_run


@contextmanager
def open_review_session(
    run: Run | str | Path, labels: str | Path | None, device: str | None
) -> Iterator[ReviewSession]:
    """Yield a session that holds the lock on its label table. The arguments are those of `review`."""
    with lock_review_target(run, labels, device) as target, start_session(target) as session:
        yield session


@contextmanager
def open_listener(port: int) -> Iterator[socket.socket]:
    if not 0 <= port < 2**16:
        raise InputError(f"port must be between 0 and 65535, got {port}.")
    try:
        listener = socket.create_server((LOOPBACK_ADDRESS, port))
    except OSError as error:
        raise InputError(f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Choose another.") from error
    with listener:
        yield listener


def run_server(session: ReviewSession, listener: socket.socket) -> AbstractContextManager[str]:
    """Return a context manager that serves `session` and yields its URL."""
    return _serve_app(build_app(session, token := _create_token()), token, listener)


def _create_token() -> str:
    return secrets.token_urlsafe(24)


@contextmanager
def _serve_app(app: ASGIApp, token: str, listener: socket.socket) -> Iterator[str]:
    """Serve `app` and yield its URL. The server runs in a thread, so this works inside a notebook's event loop."""
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",
        proxy_headers=False,
        timeout_graceful_shutdown=5,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="serve", daemon=True)
    url = f"http://{LOOPBACK_ADDRESS}:{listener.getsockname()[1]}/{token}/"
    thread.start()
    try:
        yield url
    finally:
        server.should_exit = True
        thread.join()


def _wait_for_interrupt() -> None:
    while True:
        time.sleep(60)
