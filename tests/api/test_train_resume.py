"""An interrupted iterative run resumes to the same bytes, and an existing run is never damaged."""

import errno
import signal
from pathlib import Path

import pytest

from ds3l_fast import Ds3lError, InputError, train
from ds3l_fast.core.settings import BASE_METHODS
from ds3l_fast.runs.directory import PENDING_OPTIONS_FILE, lock_run_directory
from tests.support.images import SMALL_RUN, write_image
from tests.support.interruption import interrupt_training
from tests.support.kill_and_resume import COMPARED_FILES, kill_and_resume

pytestmark = pytest.mark.slow

OPTIONS = {"model": "strided-8", "steps": 20, "quiet": True, "device": "cpu", "checkpoint_every": 4}


def assert_runs_equal(actual, expected):
    for name in COMPARED_FILES:
        assert (actual.path / name).read_bytes() == (expected.path / name).read_bytes(), name


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory):
    return train("digits", out=tmp_path_factory.mktemp("uninterrupted"), **OPTIONS)


@pytest.mark.parametrize("options", [*({"base": base} for base in BASE_METHODS), {"engine": "reference"}], ids=str)
def test_resumed_run_equals_uninterrupted_run(tmp_path, options):
    interrupt_training("digits", tmp_path / "resumed", signal_number=signal.SIGINT, **OPTIONS, **options)
    resumed = train(out=tmp_path / "resumed", resume=True, quiet=True)
    assert resumed.result["resumed_from_step"] == 11
    assert_runs_equal(resumed, train("digits", out=tmp_path / "uninterrupted", **OPTIONS, **options))


def test_killed_run_resumes_to_same_result(tmp_path):
    options = {"base": "temporal-ensembling", "model": "strided-8", "steps": 90}
    kill_count, _ = kill_and_resume(tmp_path, [None, 0.05, None], **options)
    assert kill_count == 3


def test_guarded_run_resumes_within_fold_from_moved_source(photos, photo_run, tmp_path):
    interrupt_training(photos, tmp_path / "run", at_step=70, **SMALL_RUN)
    assert_runs_equal(train(photos.rename(tmp_path / "moved"), out=tmp_path / "run", resume=True), photo_run[1])


def test_resume_rejects_changed_data_and_works_once_it_is_restored(photos, tmp_path):
    interrupt_training(photos, tmp_path / "run", at_step=1, guard=False, **SMALL_RUN | {"steps": 2})
    write_image(added_image := photos / "unlabeled/new.png", (9, 9, 9), 0)
    with pytest.raises(InputError, match=r"pool images have changed \(90 then, 91 now"):
        train(photos, out=tmp_path / "run", resume=True)
    added_image.unlink()
    assert train(photos, out=tmp_path / "run", resume=True).result["resumed_from_step"] == 1


def test_run_interrupted_before_first_step_resumes_without_source(uninterrupted_run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("ds3l_fast.api.train.load_split", lambda *_: signal.raise_signal(signal.SIGINT))
        train("digits", out=tmp_path, **OPTIONS)
    assert_runs_equal(train(out=tmp_path, resume=True, quiet=True), uninterrupted_run)
    assert not (tmp_path / PENDING_OPTIONS_FILE).exists()


def test_corrupt_checkpoint_falls_back_to_previous_one(uninterrupted_run, tmp_path, capsys):
    interrupt_training("digits", tmp_path, **OPTIONS)
    checkpoint = tmp_path / "checkpoints/main.safetensors"
    checkpoint.write_bytes(checkpoint.read_bytes()[:-40] + b"x" * 40)
    resumed = train(out=tmp_path, resume=True)
    assert "Resuming from the previous checkpoint" in capsys.readouterr().err
    assert resumed.result["resumed_from_step"] == 8
    assert_runs_equal(resumed, uninterrupted_run)


def test_full_disk_preserves_last_checkpoint(uninterrupted_run, tmp_path, monkeypatch):
    def write_until_full(path, content, write_bytes=Path.write_bytes):
        if "main" in path.name:
            write_bytes(path, content[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        write_bytes(path, content)

    interrupt_training("digits", tmp_path, **OPTIONS)
    with monkeypatch.context() as patch, pytest.raises(Ds3lError, match="No space left"):
        patch.setattr(Path, "write_bytes", write_until_full)
        train(out=tmp_path, resume=True)
    assert_runs_equal(train(out=tmp_path, resume=True), uninterrupted_run)


def test_config_reproduces_run(uninterrupted_run, tmp_path):
    rerun = train(config=uninterrupted_run.path / "config.json", out=tmp_path, quiet=True)
    assert_runs_equal(rerun, uninterrupted_run)


def test_existing_run_is_not_overwritten(uninterrupted_run):
    with pytest.raises(InputError, match="already holds a run"):
        train("digits", out=uninterrupted_run.path, **OPTIONS)
    assert uninterrupted_run.is_finished


def test_resume_rejects_changed_setting(uninterrupted_run):
    with pytest.raises(InputError, match="seed was 0 and is now 1"):
        train("digits", out=uninterrupted_run.path, resume=True, seed=1)
    assert uninterrupted_run.is_finished


def test_overwrite_preserves_files_that_belong_to_no_run(tmp_path):
    (tmp_path / "scores.csv").write_text("user data")
    with pytest.raises(InputError, match="not a run's"):
        train("digits", out=tmp_path, overwrite=True, **OPTIONS)
    assert (tmp_path / "scores.csv").read_text() == "user data"


def test_locked_run_directory_is_rejected(tmp_path):
    with lock_run_directory(tmp_path / "run", True), pytest.raises(InputError, match="Another run"):
        train("digits", out=tmp_path / "run", resume=True, **OPTIONS)
