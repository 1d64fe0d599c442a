"""The cache's integrity, eviction and keys."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ds3l_fast import InputError, cache_info, clear_cache
from ds3l_fast.core import cache
from ds3l_fast.core.cache import CACHE_FILE_NAME, Cache, compute_code_digest, extract_code_tokens, trim_cache

pytestmark = pytest.mark.usefixtures("cache_directory")
SOURCE = 'def scale(x):\n    if x:\n        x += 1\n    return x * 2, "# text"\n'


@given(st.floats(0, 0.999), st.binary(min_size=1, max_size=64), st.sampled_from([1, 64]))
def test_corruption_never_returns_wrong_value(tmp_path_factory, relative_offset, garbage, repeat_count):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DS3L_CACHE", str(directory := tmp_path_factory.mktemp("corrupt")))
        expected = {bytes([n]): bytes([n]) * 300 * n for n in range(1, 30)}
        Cache("test").put(expected)
        with (directory / CACHE_FILE_NAME).open("r+b") as file:
            file.seek(int(relative_offset * (directory / CACHE_FILE_NAME).stat().st_size))
            file.write(garbage * repeat_count)
        actual = Cache("test").get([*expected])
        assert all(value in (None, expected[key]) for key, value in zip(expected, actual, strict=True))
        for _ in range(2):  # the first round may be the one that detects the corruption
            Cache("test").put(expected)
            actual = Cache("test").get([*expected])
        assert actual == [*expected.values()]


def test_least_recently_used_values_are_evicted_first(monkeypatch):
    store, keys = Cache("test"), [bytes([n]) for n in range(20)]
    store.put(dict.fromkeys(keys, bytes(100_000)))
    monkeypatch.setattr(cache, "_get_current_hour", lambda: int(time.time()))
    store.get(keys[:3])
    monkeypatch.setenv("DS3L_CACHE_GB", "0.001")
    trim_cache()
    retained_keys = [key for key, value in zip(keys, store.get(keys), strict=True) if value]
    assert 800_000 < cache_info().size <= 1_000_000
    assert retained_keys[:3] == keys[:3] and keys[3] not in retained_keys


def test_invalid_size_limit_is_rejected(monkeypatch):
    monkeypatch.setenv("DS3L_CACHE_GB", "lots")
    with pytest.raises(InputError, match="DS3L_CACHE_GB.*'lots'"):
        cache_info()


def test_clear_deletes_only_cache_file(cache_directory):
    Cache("test").put({b"key": bytes(2_000_000)})
    other_files = {cache_directory / "notes.txt", cache_directory / "data/MNIST/raw/file"}
    for path in other_files:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(100_000))
    assert 2_000_000 < clear_cache() < 2_100_000
    assert {path for path in cache_directory.rglob("*") if path.is_file()} == other_files
    assert clear_cache() == 0


def test_code_tokens_ignore_comments_and_docstrings():
    documented = '"""Module."""\n\n# Comment.\n' + SOURCE.replace(
        "(x):\n", '(x):  # comment\n    """Two\n    lines."""\n\n'
    )
    assert extract_code_tokens(documented) == extract_code_tokens(SOURCE)


@pytest.mark.parametrize(("old", "new"), [("* 2", "* 3"), ("# text", "# other"), ("    return", "        return")])
def test_code_tokens_change_with_code(old, new):
    assert extract_code_tokens(SOURCE.replace(old, new)) != extract_code_tokens(SOURCE)


def test_code_digest_depends_on_each_module():
    first, second = "ds3l_fast.core.labels", "ds3l_fast.standalone.locks"
    assert len({compute_code_digest(first), compute_code_digest(second), compute_code_digest(first, second)}) == 3
