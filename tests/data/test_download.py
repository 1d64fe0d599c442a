"""Concurrent downloads of a built-in dataset."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ds3l_fast.data import builtin


def test_only_one_rank_downloads(tmp_path):
    downloads = []

    def load_fake_dataset(directory, train, download=False):
        if download and not Path(directory, "complete").exists():
            downloads.append(directory)
            time.sleep(0.2)
            Path(directory, "complete").touch()
        return Path(directory, "complete").read_text()

    with ThreadPoolExecutor(3) as executor:
        list(executor.map(lambda _: builtin._load_or_download(load_fake_dataset, tmp_path / "new", True), range(3)))
    assert len(downloads) == 1
