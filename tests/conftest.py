"""Test configuration, and fixtures that several packages use."""

import os
import signal

import pytest
import torch
from hypothesis import settings

import ds3l_fast
from tests.support.images import SMALL_RUN, make_photos

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts a background job with SIGINT ignored
os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "ORT_DISABLE_TELEMETRY": "1"}
os.environ.pop("DS3L_DATA", None)


@pytest.fixture(scope="session", autouse=True)
def isolate_cache(tmp_path_factory):
    os.environ["DS3L_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """An empty cache for one test."""
    monkeypatch.setenv("DS3L_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def photos(tmp_path):
    return make_photos(tmp_path / "photos")


@pytest.fixture(scope="session")
def photo_run(tmp_path_factory):
    """The source directory of `make_photos`, and a finished run on it. Tests must not modify either."""
    root = make_photos(tmp_path_factory.mktemp("photos"))
    return root, ds3l_fast.train(root, out=root / "run", **SMALL_RUN)


@pytest.fixture
def without_pool_outputs(monkeypatch):
    """Make `predict` run the model on pool images, where it would return their stored outputs."""
    monkeypatch.setattr("ds3l_fast.standalone.predict_loop.PoolOutputs.find_by_digest", lambda *_: None)
