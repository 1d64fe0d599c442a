"""`sort` on a run's pool and on new images."""

import shutil
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file

from ds3l_fast import InputError, predict, sort, train
from ds3l_fast.standalone.files import escape_cell
from ds3l_fast.standalone.listing import iter_image_files
from tests.support.images import CLASS_COLORS, write_image
from tests.support.processes import run_python
from tests.support.saved_runs import FORMAT_1_RUN
from tests.support.sorted_directories import read_manifest, read_sorted_files


@pytest.fixture
def moved_source(photo_run, tmp_path):
    """A copy of the source directory, whose run records a source that does not exist."""
    root = shutil.copytree(photo_run[0], tmp_path / "moved")
    config = root / "run/config.json"
    config.write_text(config.read_text().replace(str(photo_run[0]), str(tmp_path / "missing")))
    return root


@pytest.mark.parametrize("link", [False, True])
def test_pool_destinations_match_scores(link, photo_run, tmp_path):
    root, run = photo_run
    originals = read_sorted_files(root / "unlabeled")
    result = sort(run, out=tmp_path, link=link)
    assert (result.set_aside, result.filed) == (run.result["unseen_images"], 90 - result.set_aside)
    for row, entry in zip(run.scores(), read_manifest(tmp_path), strict=True):
        destination = f"_unseen/{row['group']}" if row["unseen"] else row["prediction"].replace("<b>", "_b_")
        file = tmp_path / entry["file"].removeprefix("'")
        assert file.parent == tmp_path / destination and file.is_symlink() == link
        assert file.read_bytes() == (root / row["id"]).read_bytes() and float(entry["confidence"]) == row["confidence"]
    assert len(read_sorted_files(tmp_path)) == 90 and read_sorted_files(root / "unlabeled") == originals


@pytest.mark.parametrize("solver", ["steps", "exact"])
def test_new_images_match_predict_and_join_nearest_cluster(solver, photo_run, tmp_path, monkeypatch):
    root, run = photo_run
    if solver == "exact":
        torch.manual_seed(0)
        save_file(timm.create_model("test_vit").state_dict(), weights := tmp_path / "weights.safetensors")
        run = train(root, out=tmp_path / "run", model="test_vit", init=weights, image_size=32, precision="float32")
    assert run.settings.solver == solver
    monkeypatch.chdir(shutil.copytree(root / "unlabeled", tmp_path / "new"))
    expected, clusters = predict(run, "."), {row["id"]: row["group"] for row in run.scores()}
    for _ in range(2):  # the second sort must ignore the first one's copies
        sort(run, ".", out="sorted")
    rows = read_manifest(Path("sorted"))
    assert [(row["id"], int(row["unseen"])) for row in rows] == [(row.id, row.unseen) for row in expected]
    matches = [row["group"] == clusters[f"unlabeled/{row['id'][2:]}"] for row in rows if row["unseen"] == "1"]
    assert len(matches) >= 25 and sum(matches) >= 0.9 * len(matches)


def test_input_inside_output_directory_is_rejected(photo_run, tmp_path):
    write_image(tmp_path / "_unseen/0.jpg", (0, 0, 0), 0)
    with pytest.raises(InputError, match="inside the output directory"):
        sort(photo_run[1], tmp_path / "_unseen", out=tmp_path)


def test_missing_source_error_suggests_source_option(moved_source, tmp_path):
    with pytest.raises(InputError, match="--source"):
        sort(moved_source / "run", out=tmp_path / "out")


def test_deleted_and_modified_pool_images_are_reported(moved_source, tmp_path, capsys):
    (moved_source / "unlabeled/deep 0/0.jpg").unlink()
    write_image(moved_source / "unlabeled/deep 0/1.jpg", CLASS_COLORS["синий"], 0)
    sort(moved_source / "run", out=tmp_path / "out", source=moved_source)
    deleted_warning, modified_warning = capsys.readouterr().err.splitlines()
    assert "deep 0/0.jpg" in deleted_warning and "deep 0/1.jpg" in modified_warning
    assert len(read_sorted_files(tmp_path / "out")) == 89
    (entry,) = (row for row in read_manifest(tmp_path / "out") if row["id"].endswith("deep 0/1.jpg"))
    assert entry["prediction"] == predict(moved_source / "run", moved_source / entry["id"])[0].prediction == "синий"


def test_unreadable_modified_image_is_skipped(moved_source, tmp_path):
    (moved_source / "unlabeled/deep 0/0.jpg").write_text("truncated")
    sort(moved_source / "run", out=tmp_path / "out", source=moved_source)
    assert len(read_sorted_files(tmp_path / "out")) == 89


@pytest.mark.parametrize("has_digests", [True, False])
def test_renumbered_pool_is_sorted_by_content(has_digests, photo_run, moved_source, tmp_path):
    root, run = photo_run
    if not has_digests:
        (moved_source / "run/digests.csv").unlink()
    first, second = (moved_source / f"unlabeled/deep {index}" for index in (0, 2))
    for path in list(first.iterdir()):  # swap the classes' files
        temporary_path = path.rename(tmp_path / "temporary")
        (second / path.name).rename(path)
        temporary_path.rename(second / path.name)
    if has_digests:
        (first / "0.jpg").rename(moved_source / "unlabeled/renamed.jpg")
    sort(moved_source / "run", out=tmp_path / "out", source=moved_source)
    expected = {
        (root / row["id"]).read_bytes(): (escape_cell(row["prediction"]), str(row["unseen"])) for row in run.scores()
    }
    manifest = read_manifest(tmp_path / "out")
    assert {Path(row["original"]).read_bytes(): (row["prediction"], row["unseen"]) for row in manifest} == expected


def test_sorted_files_are_listed_only_if_their_directory_is_named(moved_source):
    expected = list(iter_image_files(moved_source))
    sort(moved_source / "run", out=moved_source / "sorted", source=moved_source)
    assert list(iter_image_files(moved_source)) == expected
    assert len(list(iter_image_files(moved_source / "sorted"))) == 90


@pytest.mark.parametrize("subdirectory", ["unlabeled/sorted", "labeled", "Val", "validation/sorted", "."])
def test_output_inside_source_subset_is_rejected(subdirectory, photo_run):
    root, run = photo_run
    with pytest.raises(InputError, match="outside it"):
        sort(run, out=root / subdirectory)
    assert not (root / "unlabeled/sorted").exists()


def test_user_manifest_is_not_replaced(photo_run, tmp_path):
    (manifest := tmp_path / "manifest.csv").write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        sort(photo_run[1], out=tmp_path)
    assert list(tmp_path.iterdir()) == [manifest] and manifest.read_text() == "mine"


def test_builtin_pool_cannot_be_sorted(tmp_path):
    with pytest.raises(InputError, match="has no files"):
        sort(FORMAT_1_RUN, out=tmp_path / "digits")
    assert not list(tmp_path.iterdir())


def test_suggest_sort_and_audit_do_not_import_torch(photo_run, tmp_path):
    root, run = photo_run
    script = """if True:
        import sys
        from ds3l_fast.cli.app import app
        run, truth = sys.argv[1:]
        for arguments in ["suggest", run], ["sort", run, "--out", "sorted"], ["audit", run, truth, "--json"]:
            app(arguments, standalone_mode=False)
        sys.exit("torch" in sys.modules)
    """
    process = run_python("-c", script, run.path, root / "truth.csv", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert process.stdout.startswith("path,label,guess,reason\n") and '"sorted_right"' in process.stdout
