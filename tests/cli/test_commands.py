"""Successful runs of commands through the command line."""

import http.client
import signal
import subprocess
import sys
from contextlib import closing
from urllib.parse import urlsplit

from ds3l_fast import Run
from ds3l_fast.core.cache import Cache
from tests.support.cli import run_cli


def test_sweep_trains_each_combination_and_prints_table(tmp_path):
    options = "--ratios 0,0.5 --methods supervised --seeds 3 --steps 4 --model strided-4 --device cpu --jobs 1"
    result = run_cli("sweep", "digits", *options.split(), "--set", "lr=0.02", "--out", tmp_path)
    assert result.status == 0, result.stderr
    runs = [Run(path.parent) for path in sorted(tmp_path.glob("*/result.json"))]
    assert [(run.settings.ratio, run.settings.seed, run.settings.lr) for run in runs] == [(0, 3, 0.02), (0.5, 3, 0.02)]
    assert "supervised" in result.stdout and list(tmp_path.glob("*.png"))


def test_review_serves_page_until_terminated(photo_run, tmp_path):
    arguments = ["review", photo_run[1].path, "--no-browser", "--labels", tmp_path / "labels.csv"]
    with subprocess.Popen([sys.executable, "-m", "ds3l_fast", *arguments], stdout=subprocess.PIPE, text=True) as server:
        try:
            url = urlsplit(server.stdout.readline().strip())
            assert url.hostname == "127.0.0.1"
            with closing(http.client.HTTPConnection(url.hostname, url.port, timeout=30)) as connection:
                connection.request("GET", url.path)
                response = connection.getresponse()
                assert response.status == 200 and b"<html" in response.read()
            server.send_signal(signal.SIGTERM)
            assert server.wait(timeout=60) == 0
        finally:
            server.kill()


def test_cache_clear_reports_freed_and_remaining_size(cache_directory):
    Cache("test").put({b"key": bytes(2_000_000)})
    assert run_cli("cache", "--clear").stdout.startswith(f"Freed 2.0 MB.\n{cache_directory}: 0.0 MB")
