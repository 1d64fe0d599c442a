"""The built-in datasets and their splits."""

import pickle
import struct

import numpy as np
import pytest
import scipy.io
from hypothesis import given
from hypothesis import strategies as st

from ds3l_fast import InputError, train
from ds3l_fast.data import builtin
from ds3l_fast.data.benchmark import BenchmarkOptions
from ds3l_fast.data.builtin import load_builtin_split, load_official_subset
from ds3l_fast.solvers.presets import resolve_settings


@pytest.fixture
def cifar_directory(tmp_path, monkeypatch):
    """Binary CIFAR-10 with 10 records a file: a valid test file, and a truncated training file."""
    monkeypatch.setattr(builtin, "CIFAR_RECORDS", 10)
    records = np.zeros((10, 3073), np.uint8)
    records[:, 0], records[:, 1025:2049] = range(10), 7
    (tmp_path / "cifar-10-batches-bin").mkdir()
    records.tofile(tmp_path / "cifar-10-batches-bin/test_batch.bin")
    records[:5].tofile(tmp_path / "cifar-10-batches-bin/data_batch_1.bin")
    return str(tmp_path)


@given(st.floats(0, 1), st.integers(0, 1000))
def test_split_is_seeded_disjoint_and_has_requested_ratio(ratio, seed):
    split, repeated = (load_builtin_split("digits", ratio, seed) for _ in range(2))
    assert split.pool.rows.equal(repeated.pool.rows) and split.pool.labels is None
    assert len({*split.labeled.ids, *split.pool.ids}) == 560
    assert (~split.seen).sum() == round(500 * ratio)
    assert split.labeled.labels.bincount().tolist() == [10] * 6


def test_default_split_is_that_of_earlier_releases():
    split = load_builtin_split("digits", 0.3, 1)
    assert [split.subsets[name].compute_fingerprint()[:12] for name in ("labeled", "pool", "test")] == [
        "5a1ad98d7e02",
        "a820fa9f30cc",
        "32e1a028a0fc",
    ]


@pytest.mark.parametrize("protocol", ["fixed-pool", "fixed-seen"])
def test_infeasible_ratio_error_gives_maximum(protocol):
    options = BenchmarkOptions(pool_size=600, protocol=protocol)
    with pytest.raises(InputError, match="the maximum is") as error:
        load_builtin_split("digits", 0.95, 0, options=options)
    max_ratio = float(str(error.value).split()[-1][:-1])
    assert len(load_builtin_split("digits", max_ratio, 0, options=options).pool) >= 600
    with pytest.raises(InputError):
        load_builtin_split("digits", max_ratio + 0.003, 0, options=options)


def make_class_images(class_count, shape):
    """Return 20 images of each class, and their labels. The first channel's pixel at row 0, column 1 is the label."""
    labels = np.tile(np.arange(class_count, dtype=np.uint8), 20)
    images = np.random.default_rng(0).integers(100, 256, (len(labels), *shape), np.uint8)
    images[:, 0, 0, 1] = labels
    return images, labels


def write_fashion_mnist(directory, _):
    images, labels = make_class_images(10, (1, 28, 28))
    (raw := directory / "FashionMNIST/raw").mkdir(parents=True)
    for prefix in "train", "t10k":
        (raw / f"{prefix}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, 200, 28, 28) + images.tobytes())
        (raw / f"{prefix}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 200) + labels.tobytes())


def write_svhn(directory, _):
    images, labels = make_class_images(10, (3, 32, 32))
    matrices = {"X": images.transpose(2, 3, 1, 0), "y": np.where(labels, labels, 10)[:, None]}
    for subset in "train", "test":
        scipy.io.savemat(directory / f"{subset}_32x32.mat", matrices)


def write_binary_cifar100(directory, monkeypatch):
    monkeypatch.setattr(builtin, "CIFAR_RECORDS", 400)
    images, labels = make_class_images(100, (3, 32, 32))
    records = np.column_stack([labels // 5, labels, images.reshape(len(labels), -1)])
    (root := directory / "cifar-100-binary").mkdir()
    records.tofile(root / "train.bin")
    records[:400].tofile(root / "test.bin")
    (root / "fine_label_names.txt").write_text("".join(f"class_{index}\n" for index in range(100)) + "\n")


def write_pickled_cifar100(directory, monkeypatch):
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)  # the full files' MD5
    images, labels = make_class_images(100, (3, 32, 32))
    (root := directory / "cifar-100-python").mkdir()
    for subset in "train", "test":
        (root / subset).write_bytes(pickle.dumps({"data": images.reshape(2000, -1), "fine_labels": labels.tolist()}))
    (root / "meta").write_bytes(pickle.dumps({"fine_label_names": [f"class_{index}" for index in range(100)]}))


@pytest.mark.parametrize(
    ("name", "write_files", "seen_classes", "expected_classes"),
    [
        ("fashion-mnist", write_fashion_mnist, ("Ankle-boot", "t-shirt", "1"), ["t-shirt", "trouser", "ankle-boot"]),
        ("svhn", write_svhn, ("0-1", "9"), ["0", "1", "9"]),
        ("cifar100", write_binary_cifar100, ("0-1", "class_9"), ["class_0", "class_1", "class_9"]),
        ("cifar100", write_pickled_cifar100, ("0-1", "class_9"), ["class_0", "class_1", "class_9"]),
    ],
)
def test_official_files_are_read(name, write_files, seen_classes, expected_classes, tmp_path, monkeypatch):
    write_files(tmp_path, monkeypatch)
    split = load_builtin_split(name, 0.25, 0, str(tmp_path), BenchmarkOptions(seen_classes, 2, 40))
    assert split.classes == expected_classes and (len(split.pool), split.seen.sum()) == (40, 30)
    assert split.labeled.read_batch()[:, 0, 0, 1].tolist() == [0, 0, 1, 1, 9, 9]
    assert np.array([0, 1, 9])[split.test.labels].tolist() == split.test.read_batch()[:, 0, 0, 1].tolist()
    assert np.isin(split.pool.read_batch()[:, 0, 0, 1], [0, 1, 9]).tolist() == split.seen.tolist()


def test_svhn_trains_without_flips(tmp_path, monkeypatch):
    write_svhn(tmp_path, monkeypatch)
    options = {"labels_per_class": 2, "pool_size": 20, "model": "strided-4", "steps": 2, "engine": "reference"}
    run = train("svhn", data_dir=tmp_path, out=tmp_path / "run", device="cpu", quiet=True, **options)
    assert run.result["pool_images"] == 20 and run.result["auc"]
    for settings in run.settings, resolve_settings({"source": "svhn", "preset": "paper"}):
        assert (settings.augment, settings.mirrored) == ("images", False)


def test_binary_cifar_is_read(cifar_directory):
    test = load_official_subset("cifar10", False, cifar_directory)
    assert test.labels.tolist() == [-1, -1, 0, 1, 2, 3, 4, 5, -1, -1]
    assert test.read_batch()[0, :, 0, 0].tolist() == [0, 7, 0]


def test_truncated_cifar_file_is_named(cifar_directory):
    with pytest.raises(InputError, match="data_batch_1.bin is corrupt"):
        load_builtin_split("cifar10", 0.5, 0, cifar_directory)


def test_failed_download_suggests_data_dir(tmp_path, monkeypatch):
    def fail_download(*_, **__):
        raise RuntimeError("no network")

    monkeypatch.setattr("torchvision.datasets.MNIST.download", fail_download)
    with pytest.raises(InputError, match="no network.*--data-dir"):
        load_builtin_split("mnist", 0.5, 0, str(tmp_path))
