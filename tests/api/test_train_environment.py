"""`train` with a dangling link, an interrupt, a locked cache and a caller's GPU generators."""

import shlex
import sqlite3
from contextlib import closing
from importlib import import_module
from pathlib import Path

import pytest
import torch

from ds3l_fast import InputError, train
from ds3l_fast.core import cache
from tests.support.cli import run_cli

ARGUMENTS = "train", "digits", "--steps", "2", "--model", "strided-8", "--device", "cpu", "--engine", "reference"


def raise_interrupt(*_):
    raise KeyboardInterrupt


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_dangling_runs_link_is_error():
    Path("runs").symlink_to("unmounted")
    with pytest.raises(InputError, match="dangling link"):
        train("digits")


def test_command_advised_after_interrupt_finishes_run(monkeypatch):
    train_module, seeds = import_module("ds3l_fast.api.train"), []
    with monkeypatch.context() as patch:
        patch.setattr(train_module, "load_split", raise_interrupt)
        _, _, command = run_cli(*ARGUMENTS).stderr.partition("Resume with: ds3l ")
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    assert run_cli(*shlex.split(command)).status == 0
    (directory,) = Path("runs").iterdir()
    assert (directory / "result.json").exists()
    assert not seeds, "training on the CPU must not reseed the GPUs"

    monkeypatch.setattr(train_module, "load_split", raise_interrupt)
    assert "Repeat the command" in run_cli(*ARGUMENTS, "--out", directory, "--overwrite").stderr


def test_locked_cache_is_named_and_awaited_once(cache_directory, monkeypatch, capsys):
    timeouts, connect = [], sqlite3.connect
    cache.Cache("test").put({b"key": b"value"})
    monkeypatch.setattr(cache, "BUSY_TIMEOUT_SECONDS", 0.05)
    with closing(connect(cache_directory / cache.CACHE_FILE_NAME, isolation_level=None)) as database:
        monkeypatch.setattr(
            sqlite3, "connect", lambda path, **options: timeouts.append(options["timeout"]) or connect(path, **options)
        )
        database.execute("BEGIN EXCLUSIVE")
        assert [cache.Cache("test").get([b"key"]) for _ in range(3)] == 3 * [[None]]
    assert timeouts == [0.05, 0, 0] and "locked by another process" in capsys.readouterr().err
    assert cache.Cache("test").get([b"key"]) == [b"value"]
