"""Matching a ground-truth table to a run's pool."""

from ds3l_fast import eval_ood


def test_abbreviated_paths_match_pool_images(photo_run, tmp_path):
    root, run = photo_run
    text = (root / "truth.csv").read_text(encoding="utf-8").replace("unlabeled/", "").replace(".webp", "")
    (tmp_path / "truth.csv").write_text(text.replace("yellow", "_unseen"), encoding="utf-8")
    assert eval_ood([run], tmp_path / "truth.csv") == eval_ood([run], root / "truth.csv")
