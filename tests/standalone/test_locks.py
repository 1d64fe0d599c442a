"""Mutual exclusion through a lock file that is deleted on release."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest

from ds3l_fast import InputError
from ds3l_fast.standalone.locks import lock_path

lock = partial(lock_path, busy_message="Busy.", error_prefix="Cannot lock", hint="Choose another.")


def test_rejected_holder_leaves_lock_intact(tmp_path):
    with lock(tmp_path / ".lock"):
        for _ in range(2):
            with pytest.raises(InputError, match="Busy"), lock(tmp_path / ".lock"):
                pass


def test_lock_file_is_deleted_on_release(tmp_path):
    with lock(tmp_path / ".lock"):
        assert (tmp_path / ".lock").exists()
    assert not list(tmp_path.iterdir())


def test_unusable_path_is_reported(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Cannot lock: .* Choose another."), lock(tmp_path / "file/.lock"):
        pass


def test_contending_holders_never_overlap(tmp_path):
    holders, holder_counts, deadline = [], [], time.monotonic() + 0.5

    def contend(index):
        while time.monotonic() < deadline or not holder_counts:
            with suppress(InputError), lock(tmp_path / ".lock"):
                holders.append(index)
                time.sleep(0.001)
                holder_counts.append(len(holders))
                holders.remove(index)

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(contend, range(4)))
    assert set(holder_counts) == {1}
