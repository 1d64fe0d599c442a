"""`sweep`: shared training, worker processes and the report."""

import json

import pytest

from ds3l_fast import InputError, eval_ood, sweep, train
from ds3l_fast.cli.app import app
from ds3l_fast.solvers.iterative.trainer import Trainer
from tests.support.kill_and_resume import COMPARED_FILES
from tests.support.processes import run_python

GRID = "digits", [0.0, 0.6], ["supervised", "pi"], [0]
OPTIONS = {"steps": 10, "device": "cpu"}


def assert_same_files(actual_directory, expected_directory):
    for name in COMPARED_FILES:
        assert (actual_directory / name).read_bytes() == (expected_directory / name).read_bytes(), name


@pytest.fixture(scope="module")
def finished_sweep(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sweep")
    return directory, sweep(*GRID, out=directory, jobs=1, quiet=True, **OPTIONS)


@pytest.mark.parametrize("base", ["supervised", "pi"])
def test_run_that_reuses_training_equals_standalone_run(finished_sweep, tmp_path, base):
    train("digits", base=base, ratio=0.6, out=tmp_path, quiet=True, **OPTIONS)
    assert_same_files(finished_sweep[0] / f"{base}-ratio0.6-seed0", tmp_path)


def test_supervised_model_is_trained_once_per_seed(tmp_path, monkeypatch):
    last_steps, train_step = [], Trainer.train_step

    def record_last_step(self):
        if self.step == self.settings.steps - 1:
            last_steps.append(self.settings.seed)
        return train_step(self)

    monkeypatch.setattr(Trainer, "train_step", record_last_step)
    sweep("digits", [0.0, 0.6], ["supervised"], [0, 1], out=tmp_path, jobs=1, quiet=True, steps=20, device="cpu")
    assert last_steps == [0, 1]


@pytest.mark.slow
def test_workers_give_same_runs_from_script_without_main_guard(finished_sweep, tmp_path):
    (tmp_path / "script.py").write_text(f"import ds3l_fast\nds3l_fast.sweep(*{GRID}, out='out', jobs=2, **{OPTIONS})")
    process = run_python("script.py", cwd=tmp_path)
    assert process.returncode == 0 and "[4/4]" in process.stderr, process.stderr
    assert process.stderr.startswith("4 of 4 runs are left, which will take about")
    for name in "supervised-ratio0.6-seed0", "pi-ratio0-seed0", "pi-ratio0.6-seed0":
        assert_same_files(tmp_path / "out" / name, finished_sweep[0] / name)


def test_figures_are_written(finished_sweep):
    directory, _ = finished_sweep
    assert (directory / "bases.pdf").read_bytes().startswith(b"%PDF") and (directory / "methods.png").exists()


def test_finished_runs_are_reused(finished_sweep, capsys):
    directory, table = finished_sweep
    assert sweep(*GRID, out=directory, **OPTIONS) == table
    assert capsys.readouterr().err.startswith("0 of 4")


def test_cli_trains_missing_run_and_prints_table(tmp_path, capsys):
    options = "--ratios 0.6 --methods supervised --seeds 0 --jobs 1 --steps 2 --device cpu"
    app(["sweep", "digits", "--out", str(tmp_path), *options.split()], standalone_mode=False)
    accuracy = json.loads((tmp_path / "supervised-ratio0.6-seed0/result.json").read_text())["test_accuracy"]
    assert f"{100 * accuracy:.2f}" in capsys.readouterr().out


def test_edited_table_is_not_overwritten(finished_sweep):
    directory, _ = finished_sweep
    (directory / "accuracy.md").write_text("my notes")
    with pytest.raises(InputError, match="--overwrite"):
        sweep(*GRID, out=directory, **OPTIONS)
    sweep(*GRID, out=directory, overwrite=True, **OPTIONS)


def test_different_settings_are_refused(finished_sweep):
    with pytest.raises(InputError, match="steps was 10"):
        sweep(*GRID, out=finished_sweep[0], steps=11, device="cpu")


def test_invalid_job_count_is_refused():
    with pytest.raises(InputError, match="jobs must be at least 1, got 0"):
        sweep(*GRID, jobs=0)


def test_ood_table_takes_softmax_from_supervised_run(finished_sweep):
    directory, _ = finished_sweep
    (row,) = json.loads(eval_ood([directory], measures=["auc"]).render("json"))
    supervised = json.loads((directory / "supervised-ratio0.6-seed0/result.json").read_text())
    assert row["softmax"] == pytest.approx(100 - 100 * supervised["auc"]["softmax"])
