"""Loading a source directory: its layout, its label tables and its leakage checks."""

import csv
import shutil

import numpy as np
import pytest
from PIL import Image

from ds3l_fast import InputError, train
from ds3l_fast.core.logging import log_scope
from ds3l_fast.core.settings import Settings
from ds3l_fast.data.image_folder import load_directory_split
from tests.support.images import CLASS_COLORS, SMALL_RUN, make_photos, write_image


def load_split(root, **options):
    return load_directory_split(Settings(source=str(root), image_size=16, **options))


def test_non_images_are_ignored_and_unreadable_pool_images_are_skipped(photos):
    for name in "labeled/.DS_Store", "labeled/red/._0.PNG", "unlabeled/Thumbs.db", "unlabeled/bad.jpg":
        (photos / name).write_text("not an image")
    (photos / "unlabeled/loop").symlink_to(photos / "unlabeled")
    split = load_split(photos)
    assert (len(split.labeled), len(split.pool)) == (12, 90)
    assert [image_id for image_id, _ in split.skipped] == ["unlabeled/bad.jpg"]


@pytest.mark.parametrize(
    ("corrupt_source", "message"),
    [
        (lambda root: (root / "labeled/red/bad.jpg").write_text("?"), "labeled/red/bad.jpg"),
        (lambda root: (root / "labeled/empty").mkdir(), "'empty' has no images"),
        (lambda root: write_image(root / "labeled/extra.png", (0, 0, 0), 0), "extra.png has no class"),
        (lambda root: write_image(root / "labeled/Red/0.png", (0, 0, 0), 0), "'Red' and 'red'.*Spell them alike"),
        (lambda root: [path.write_text("?") for path in root.glob("unlabeled/**/*.*")], "0 usable images"),
        (lambda root: shutil.rmtree(root / "unlabeled"), "no unlabeled/ directory"),
    ],
)
def test_invalid_source_error_names_cause(photos, corrupt_source, message):
    corrupt_source(photos)
    with pytest.raises(InputError, match=message):
        load_split(photos)


def test_iterative_solver_rejects_single_class(photos, tmp_path):
    for directory in photos.glob("labeled/*"):
        if directory.name != "red":
            shutil.rmtree(directory)
    with pytest.raises(InputError, match="at least two labeled classes, got only 'red'"):
        train(photos, out=tmp_path / "run", **SMALL_RUN)


def test_duplicates_of_test_images_are_excluded_from_training(photos):
    shutil.copy(photos / "test/red/0.png", photos / "labeled/red/copy.png")
    Image.open(photos / "test/red/1.png").resize((80, 60)).save(photos / "unlabeled/copy.jpg", quality=90)
    split = load_split(photos)
    assert dict(split.skipped) == {
        "labeled/red/copy.png": "a copy of test/red/0.png",
        "unlabeled/copy.jpg": "a copy of test/red/1.png",
    }
    assert (len(split.labeled), len(split.pool)) == (12, 90)


def test_mirrored_and_cropped_copies_of_test_images_are_excluded(tmp_path):
    rng = np.random.default_rng(0)
    textures = [Image.fromarray(rng.integers(0, 256, (12, 12, 3), np.uint8)).resize((120, 100)) for _ in range(30)]
    images = {f"unlabeled/{index}": texture for index, texture in enumerate(textures[5:])} | {
        **{f"test/a/{index}": texture for index, texture in enumerate(textures[:3])},
        "test/a/3": textures[3].crop((10, 10, 110, 93)),
        "labeled/a/distinct": textures[4],
        "labeled/a/mirrored": textures[0].transpose(Image.Transpose.FLIP_LEFT_RIGHT),
        "labeled/a/cropped": textures[1].crop((3, 14, 103, 97)),
        "unlabeled/rotated": textures[2].transpose(Image.Transpose.ROTATE_90),
        "unlabeled/uncropped": textures[3],
    }
    for name, image in images.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / f"{name}.jpg")
    copies = "labeled/a/mirrored", "labeled/a/cropped", "unlabeled/rotated", "unlabeled/uncropped"
    expected = {f"{name}.jpg": f"a copy of test/a/{index}.jpg" for index, name in enumerate(copies)}
    assert dict(load_directory_split(Settings(source=str(tmp_path))).skipped) == expected


@pytest.mark.parametrize(("grain_count", "contrast"), [(40, 255), (12, 6)], ids=["fine texture", "low contrast"])
def test_crops_of_hard_textures_are_excluded(tmp_path, grain_count, contrast):
    rng = np.random.default_rng(0)
    for directory in "test/a", "labeled/a", "unlabeled":
        (tmp_path / directory).mkdir(parents=True)
    for index in range(20):
        grains = Image.fromarray(rng.random((grain_count, grain_count), np.float32) * contrast)
        texture = grains.resize((128, 128), Image.Resampling.BILINEAR).convert("RGB")
        texture.save(tmp_path / ("test/a" if index < 10 else "labeled/a") / f"{index}.png")
        (left, top), side = rng.integers(0, 13, 2).tolist(), int(rng.integers(92, 116))
        if index <= 10:  # the last is a crop of a labeled image, which stays in the pool
            texture.crop((left, top, left + side, top + side)).save(tmp_path / f"unlabeled/{index}.jpg", quality=85)
    expected = {f"unlabeled/{index}.jpg": f"a copy of test/a/{index}.png" for index in range(10)}
    assert dict(load_directory_split(Settings(source=str(tmp_path), image_size=64)).skipped) == expected


def test_distinct_flat_tiles_are_not_duplicates(photos):
    rng = np.random.default_rng(0)
    for name in ["test/red/sea.png", *(f"unlabeled/sea{number}.png" for number in range(20))]:
        Image.fromarray(np.uint8(rng.integers(-2, 3, (16, 16, 1)) + (30, 60, 110))).save(photos / name)
    Image.open(photos / "test/red/sea.png").point(lambda value: value + 1).save(photos / "unlabeled/copy.png")
    assert load_split(photos).skipped == [("unlabeled/copy.png", "a copy of test/red/sea.png")]


def test_table_and_class_directories_give_same_split(photos):
    rows = [f"{path.relative_to(photos)},{path.parent.name}" for path in photos.glob("labeled/*/*")]
    (table := photos / "labels.csv").write_text("\n".join(["path,label", *rows]), encoding="utf-8")
    actual, expected = load_split(photos, labeled=str(table)), load_split(photos)
    assert actual.labeled.compute_fingerprint() == expected.labeled.compute_fingerprint()


@pytest.mark.parametrize("name", ["labeled", "Train"])
def test_table_extends_and_overrides_class_directories(photos, name):
    (photos / "labeled").rename(photos / name)
    write_image(photos / name / "_unseen/0.png", (9, 9, 9), 0)
    rows = [f"{name}/red/0.PNG,new", f"{name}/red/1.PNG,", "deep 0/3.jpg,red", "<i>4,_unseen", "<i>5,"]
    (photos / "labeled.csv").write_text("\n".join(["path,label", *rows]))
    with log_scope(quiet=True) as warnings:
        split = load_split(photos)
    labels = dict(zip(split.labeled.ids, (split.classes[label] for label in split.labeled.targets), strict=True))
    expected = {f"{name}/red/0.PNG": "new", f"{name}/red/1.PNG": "red", "unlabeled/deep 0/3.jpg": "red"}
    assert expected.items() <= labels.items()
    assert (len(labels), len(split.classes), len(split.pool)) == (13, 4, 91)
    assert {split.pool.ids[index]: label for index, label in split.pool_labels.items()} == {
        "unlabeled/deep 0/3.jpg": split.classes.index("red"),
        "unlabeled/<i>4.webp": None,
        f"{name}/_unseen/0.png": None,
    }
    assert "labeled.csv overrides the directory's label for 1 of" in warnings[0]


def test_flat_train_directory_is_labeled_by_id_column(tmp_path):
    for seed, name in enumerate(["train/1", "train/2", "train/3", "unlabeled/1"]):
        write_image(tmp_path / f"{name}.jpg", (99, 99, 99), seed)
    (tmp_path / "train.csv").write_text("id,breed\n1,pug\n2,collie")
    split = load_split(tmp_path)
    assert list(split.labeled.ids) == ["train/1.jpg", "train/2.jpg"] and split.skipped[0][0] == "train/3.jpg"


def test_nearly_black_subset_causes_warning(tmp_path):
    for seed, name in enumerate(["labeled/a/1", "labeled/b/1", "unlabeled/1"]):
        write_image(tmp_path / f"{name}.png", (-27, -27, -27), seed)
    with log_scope(quiet=True) as warnings:
        load_directory_split(Settings(source=str(tmp_path)))
    assert "Most pool images are nearly black" in warnings[-1]


@pytest.fixture(scope="module")
def corrected_run(photo_run, tmp_path_factory):
    """A run whose labels are an edited scores.csv, and that table's rows by id."""
    (root, first_run), directory = photo_run, tmp_path_factory.mktemp("corrected")
    with (first_run.path / "scores.csv").open(encoding="utf-8") as file:
        rows = {row["id"]: row for row in csv.DictReader(file)}
    rows["unlabeled/deep 0/0.jpg"]["unseen"] = "1"
    rows["unlabeled/<i>0.webp"] |= {"prediction": "red", "unseen": "0"}
    with (table := directory / "corrected.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows["unlabeled/<i>0.webp"])
        writer.writeheader()
        writer.writerows(rows.values())
    return train(root, labeled=table, out=directory / "run", guard=False, **SMALL_RUN | {"steps": 2}), rows


def test_corrected_scores_override_predictions(corrected_run):
    run, expected = corrected_run
    scores = {row["id"]: row for row in run.scores()}
    assert run.config["classes"] == sorted(CLASS_COLORS) and list(scores) == list(expected)
    for image_id, row in scores.items():
        assert row["unseen"] == int(expected[image_id]["unseen"]) == (row["seen_score"] < 0)
    assert scores["unlabeled/<i>0.webp"]["prediction"] == "red"


def test_run_cannot_overwrite_its_label_table(photo_run, corrected_run):
    run, _ = corrected_run
    with pytest.raises(InputError, match="would replace.*--labeled"):
        train(photo_run[0], labeled=run.path / "scores.csv", out=run.path, overwrite=True, **SMALL_RUN)


def test_label_table_in_config_does_not_apply_to_another_source(corrected_run, tmp_path):
    config = corrected_run[0].path / "config.json"
    run = train(make_photos(tmp_path / "other"), config=config, out=tmp_path / "run", quiet=True)
    assert not run.settings.labeled and run.config["data"]["labeled"]["images"] == 12
