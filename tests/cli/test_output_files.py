"""No command replaces a file that it did not write."""

import json
from pathlib import Path

import pytest

from ds3l_fast import clear_cache, predict
from ds3l_fast.bench import engines, parity
from ds3l_fast.reports.table import Table
from tests.support.cli import run_cli

BENCHMARK_ROWS = [{"model": "cnn", "base": "pi", "engine": "fused", "ms_per_step": 1.0}]
COMMAND_LINES = [
    "predict {run} {root}/test --out a.csv",
    "suggest {run} --out a.csv",
    "export {run} --out a.pt2",
    "eval-ood {run} --truth {root}/truth.csv --out a.csv",
    "eval-ood {run} --truth {root}/truth.csv --measure aupr --out a.md",
    "bench --json a.json",
    "bench --chart a.png",
]


@pytest.fixture(params=COMMAND_LINES)
def arguments(request, photo_run, tmp_path, monkeypatch):
    """A command's arguments, of which the last is its output file. `bench` is stubbed to time nothing."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(engines, "_compare_engines", lambda *_: BENCHMARK_ROWS)
    monkeypatch.setattr(engines, "build_table", lambda rows: Table("", rows))
    monkeypatch.setattr(parity, "check_parity", lambda _: None)
    return [word.format(root=photo_run[0], run=photo_run[1].path) for word in request.param.split()]


def assert_not_replaced(arguments, content):
    (path := Path(arguments[-1])).write_bytes(content)
    result = run_cli(*arguments)
    assert result.status == 2 and "--overwrite" in result.stderr and path.read_bytes() == content


@pytest.mark.parametrize("content", [b"path,label\na.jpg,cat\n", b"\nmy notes\n"], ids=["labels", "notes"])
def test_unrelated_file_is_not_replaced(arguments, content):
    assert_not_replaced(arguments, content)


def test_own_output_is_replaced_unless_modified(arguments, cache_directory):
    (path := Path(arguments[-1])).write_text("my notes")
    assert run_cli(*arguments, "--overwrite").status == 0
    clear_cache()  # as on another machine
    assert run_cli(*arguments).status == 0
    assert_not_replaced(arguments, path.read_bytes() + b"corrected manually")


@pytest.mark.parametrize("arguments", [line for line in COMMAND_LINES if "export" not in line], indirect=True)
def test_directory_is_rejected_as_output_file(arguments):
    result = run_cli(*arguments[:-1], "sorted/")
    assert result.status == 2 and "names a directory" in result.stderr and not Path("sorted").exists()


def test_suffix_of_unsupported_format_is_rejected(arguments):
    result = run_cli(*arguments[:-1], "a.xlsx")
    assert result.status == 2 and "a.xlsx" in result.stderr and not Path("a.xlsx").exists()


@pytest.mark.parametrize("suffix", [".json", ".jsonl"])
def test_predict_writes_named_json_format(suffix, photo_run, tmp_path):
    root, run = photo_run
    for _ in range(2):
        assert predict(run, root / "test/red", path := tmp_path / f"a{suffix}") == 4
    actual = json.loads(path.read_text()) if suffix == ".json" else list(map(json.loads, path.read_text().splitlines()))
    assert actual == [row._asdict() | {"outcome": row.outcome} for row in predict(run, root / "test/red")]
