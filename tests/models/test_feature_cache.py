"""Caching a frozen backbone's features saves time, and never changes a result."""

import os
import shutil
import sqlite3
from contextlib import closing
from functools import wraps

import pytest
import timm
import torch
from safetensors.torch import save_file

from ds3l_fast import InputError, cache_info, predict, train
from ds3l_fast.core.cache import CACHE_FILE_NAME
from ds3l_fast.core.fallbacks import FallbackLog
from ds3l_fast.core.file_digests import get_file_digests
from ds3l_fast.core.logging import log_scope
from ds3l_fast.data import summary_cache
from ds3l_fast.models.feature_extractor import FeatureExtractor
from ds3l_fast.models.frozen_backbone import FrozenBackbone
from ds3l_fast.models.timm_backbone import TimmBackbone
from ds3l_fast.solvers import presets
from ds3l_fast.solvers.closed_form.solver import extract_split_features
from ds3l_fast.solvers.split_loading import load_split
from ds3l_fast.standalone import decode
from tests.support.images import SMALL_RUN, write_image

pytestmark = pytest.mark.usefixtures("cache_directory")
IMAGE_COUNT = 114


@pytest.fixture
def decoded_paths(monkeypatch):
    paths = []

    @wraps(decode.decode)
    def record_and_decode(path, *rest):
        paths.append(path)
        return decode.decode(path, *rest)

    monkeypatch.setattr("ds3l_fast.data.image_reader.decode", record_and_decode)
    return paths


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    torch.manual_seed(0)
    save_file(timm.create_model("test_vit").state_dict(), path := tmp_path_factory.mktemp("vit") / "w.safetensors")
    return {"model": "test_vit", "init": str(path), "image_size": 64, "precision": "float32"}


def load_split_and_extractor(root, options):
    settings = presets.resolve_settings(options | {"source": str(root)})
    extractor = FeatureExtractor(settings, torch.device("cpu"), FallbackLog())
    return load_split(settings, extractor), extractor


def extract_features(root, options):
    split = extract_split_features(*load_split_and_extractor(root, options))
    return torch.cat([subset.read_batch().flatten(1) for subset in split.subsets.values()])


def test_each_image_is_decoded_once_and_pixels_are_not_cached(photos, options, decoded_paths):
    extract_features(photos, options)
    assert len(decoded_paths) == len(set(decoded_paths)) == IMAGE_COUNT
    assert cache_info().size < IMAGE_COUNT * 3 * 64 * 64 * 2 / 3  # features and the sketches for finding copies


def test_moved_images_use_cached_features(photos, options, decoded_paths, monkeypatch):
    expected, initial_size = extract_features(photos, options), cache_info().size
    moved_photos = shutil.copytree(photos, photos.with_name("moved"))
    (moved_photos / "labeled/red/0.PNG").chmod(0o600)
    monkeypatch.setattr(TimmBackbone, "normalize_images", lambda *_: pytest.fail("the features were not cached"))
    assert extract_features(moved_photos, options).equal(expected) and len(decoded_paths) == IMAGE_COUNT
    assert cache_info().size < 1.1 * initial_size


def test_modified_file_is_decoded_again(photos, options, decoded_paths):
    initial_features, path = extract_features(photos, options), photos / "labeled/red/0.PNG"
    stat = path.stat()
    write_image(path, (200, 40, 40), 999)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert (extract_features(photos, options) != initial_features).any(1).sum() == 1
    assert decoded_paths[IMAGE_COUNT:] == [path]


def test_modified_decoder_invalidates_cache(photos, options, decoded_paths, monkeypatch):
    extract_features(photos, options)
    monkeypatch.setattr(summary_cache, "compute_code_digest", lambda *names: str(decode.__name__ in names))
    monkeypatch.setattr(summary_cache, "get_decoder_version", summary_cache.get_decoder_version.__wrapped__)
    extract_features(photos, options)
    assert len(decoded_paths) == 2 * IMAGE_COUNT


def test_corrupt_cache_gives_same_features(photos, options, cache_directory):
    expected, path = extract_features(photos, options), cache_directory / CACHE_FILE_NAME
    content = path.read_bytes()
    for offset in 0, len(content) // 2, content.index(expected[20].numpy().tobytes()[:16]):
        path.write_bytes(content[:offset] + bytes(4096) + content[offset + 4096 :])
        torch.testing.assert_close(extract_features(photos, options), expected)


def test_unavailable_cache_warns_and_gives_same_features(photos, options, monkeypatch):
    expected = extract_features(photos, options)
    monkeypatch.setenv("DS3L_CACHE", str(photos / "truth.csv/cache"))
    with log_scope(quiet=True) as warnings:
        torch.testing.assert_close(extract_features(photos, options), expected)
    assert "cannot be used" in warnings[0]


def test_dataset_larger_than_limit_is_decoded_once_and_trimmed(photos, options, decoded_paths, monkeypatch):
    monkeypatch.setenv("DS3L_CACHE_GB", "0.0001")
    extract_features(photos, options)
    assert len(decoded_paths) == IMAGE_COUNT and cache_info().size <= 100_000


def test_cache_is_not_locked_during_extraction(photos, options, cache_directory, monkeypatch):
    normalize_images, transactions = TimmBackbone.normalize_images, []

    def lock_cache_and_normalize(*arguments):
        with closing(sqlite3.connect(cache_directory / CACHE_FILE_NAME, timeout=0)) as database:
            transactions.append(database.execute("BEGIN EXCLUSIVE"))
        return normalize_images(*arguments)

    monkeypatch.setattr(TimmBackbone, "normalize_images", lock_cache_and_normalize)
    extract_features(photos, options)
    assert len(transactions) > 2


def test_file_modified_during_run_is_detected(photos, options):
    pool = load_split_and_extractor(photos, options)[0].pool
    write_image(photos / pool.ids[0], (9, 9, 9), 0)
    assert pool[torch.tensor([2, 1])].read_batch().shape == (2, 3, 64, 64)
    with pytest.raises(InputError, match="during the run"):
        pool.read_batch()


def test_training_on_pixels_caches_only_file_digests(photos, tmp_path):
    get_file_digests([path for path in photos.rglob("*") if path.is_file()])
    expected_size = cache_info().size
    train(photos, out=tmp_path / "run", guard=False, **SMALL_RUN | {"steps": 2})
    assert cache_info().size == expected_size


def test_predict_and_train_share_features_on_torch(photos, options, tmp_path, monkeypatch):
    run = train(photos, out=tmp_path / "first", quiet=True, **options)
    write_image(photos / "unlabeled/new.png", (200, 40, 40), 5000)
    expected = predict(run, photos / "unlabeled/new.png")
    monkeypatch.setattr(FrozenBackbone, "forward", lambda *_: pytest.fail("The features were computed again."))
    assert predict(run, photos / "unlabeled/new.png") == expected
    assert train(photos, out=tmp_path / "second", quiet=True, **options).result["pool_images"] == 91
