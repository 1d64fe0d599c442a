"""The output of `ds3l predict`."""

from ds3l_fast import predict
from tests.support.cli import run_cli


def test_stdout_matches_csv_file(photo_run, tmp_path):
    root, run = photo_run
    status, stdout, _ = run_cli("predict", run.path, root / "test")
    predict(run, root / "test", tmp_path / "predictions.csv")
    assert (status, stdout) == (0, (tmp_path / "predictions.csv").read_text(encoding="utf-8"))
