"""`ds3l bench`: its rows, its parity check and its baseline engines."""

import json

import pytest

from ds3l_fast import Ds3lError, InputError
from ds3l_fast.bench import engines, parity, workload
from ds3l_fast.bench.tuned_reference import tune_reference
from tests.support.fake_cuda import install_fake_cuda_graphs
from tests.support.trainers import CPU, assert_trainers_match


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    path = tmp_path_factory.mktemp("bench") / "rows.json"
    engines.benchmark_engines(["cnn"], ["fixmatch"], path, seconds=0, compile="off", device="cpu")
    return json.loads(path.read_text())


def test_json_has_one_row_per_engine(rows):
    assert [row["engine"] for row in rows] == ["reference", "fused", "plain-eager", "plain-fused"]


def test_fused_engine_uses_no_more_memory_than_reference(rows):
    assert 0 < rows[1]["peak_mb"] <= rows[0]["peak_mb"]


def test_throughput_counts_both_batches(rows):
    assert rows[1]["images_per_second"] == pytest.approx(100 * 1000 / rows[1]["ms_per_step"])


def test_table_lists_engines(rows):
    assert "plain-fused" in str(engines.build_table(rows))


@pytest.mark.parametrize("error", [float("nan"), 0.01])
@pytest.mark.parametrize("key", ["meta_grad_error", "full_precision_error"])
def test_parity_check_fails_only_on_large_or_nan_error(rows, key, error):
    parity.check_parity(rows)
    with pytest.raises(Ds3lError, match="disagree"):
        parity.check_parity([rows[1] | {key: error}])


@pytest.mark.parametrize(("name", "value"), [("classes", 1), ("meta_every", 0), ("weights", "uniform"), ("start", 0.5)])
def test_invalid_option_error_names_parameter_and_value(name, value):
    with pytest.raises(InputError, match=f"{name}.*{value}"):
        engines.benchmark_engines(["cnn"], ["pi"], device="cpu", **{name: value})


def test_missing_compiler_is_error_without_fallback(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(Ds3lError, match="C.. compiler"):
        engines.benchmark_engines(["cnn"], ["pi"], seconds=0, device="cpu")


def test_reference_tuned_engine_matches_reference(monkeypatch):
    install_fake_cuda_graphs(monkeypatch)
    settings = workload.make_paper_settings("cnn", "pi", engine="reference", precision="float64", labeled_batch=4)
    split = workload.make_synthetic_split((1, 8, 8), 6)
    reference, tuned = (workload.make_trainer(settings, split, CPU) for _ in range(2))
    tune_reference(tuned, "float64")
    assert_trainers_match(tuned, reference, steps=6)
    assert tuned.graph_runner.replay_count == 4
