"""The built-in datasets and their class-mismatch splits. Those of `mnist` and `cifar10` default to the paper's."""

import contextlib
import os
import re
import socket
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from ds3l_fast.core.cache import get_cache_directory
from ds3l_fast.core.logging import logger
from ds3l_fast.data.benchmark import DEFAULT_OPTIONS, BenchmarkDefaults, BenchmarkOptions, draw_benchmark_indices
from ds3l_fast.data.sampling import sample_indices
from ds3l_fast.data.split import ImageDataset, Split
from ds3l_fast.standalone.errors import InputError, summarize_error

CIFAR_RECORDS, CIFAR_IMAGE_BYTES = 10_000, 3 * 32 * 32  # a file of CIFAR-10 has exactly CIFAR_RECORDS records
DIGITS_TEST_COUNT = 540
DOWNLOAD_TIMEOUT_SECONDS = 30  # for the connection, and for each read
DIGIT_NAMES = tuple("0123456789")
CIFAR10_NAMES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
FASHION_NAMES = ("t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle-boot")


class OfficialSubset(NamedTuple):
    images: Tensor  # [N, C, H, W] uint8
    labels: Tensor  # [N] indices into `class_names`
    class_names: Sequence[str] = DIGIT_NAMES


def _read_digits(directory: Path, train: bool) -> OfficialSubset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images, labels = torch.tensor(digits.images[:, None] * 255 / 16).round().byte(), torch.tensor(digits.target)
    is_test = torch.zeros(len(labels), dtype=torch.bool)
    is_test[sample_indices(len(labels), DIGITS_TEST_COUNT)] = True
    return OfficialSubset(images[is_test != train], labels[is_test != train])


def _load_or_download(dataset_class: Callable, directory: Path, train: bool) -> Any:
    """One process downloads while the others wait. A `directory` that holds the data need not be writable."""
    with contextlib.suppress(Exception):  # missing, or partly written by another process
        return dataset_class(str(directory), train)
    directory.mkdir(parents=True, exist_ok=True)
    lock_file, previous_timeout = directory / ".download.lock", socket.getdefaulttimeout()
    if lock_file.exists():
        logger.info(f"Waiting for any other download. If none is running, delete the stale lock {lock_file}.")
    logger.info(f"Downloading the dataset to {directory}.")
    socket.setdefaulttimeout(DOWNLOAD_TIMEOUT_SECONDS)  # torchvision sets none
    try:
        with FileLock(lock_file):
            return dataset_class(str(directory), train, download=True)
    finally:
        socket.setdefaulttimeout(previous_timeout)


def _read_mnist(directory: Path, train: bool) -> OfficialSubset:
    from torchvision.datasets import MNIST

    dataset = _load_or_download(MNIST, directory, train)
    return OfficialSubset(dataset.data[:, None], dataset.targets)


def _read_fashion_mnist(directory: Path, train: bool) -> OfficialSubset:
    from torchvision.datasets import FashionMNIST

    dataset = _load_or_download(FashionMNIST, directory, train)
    return OfficialSubset(dataset.data[:, None], dataset.targets, FASHION_NAMES)


def _read_svhn(directory: Path, train: bool) -> OfficialSubset:
    def read_matrices(root: str, train: bool, download: bool = False) -> dict[str, np.ndarray]:
        from scipy.io import loadmat
        from torchvision.datasets import SVHN

        subset = "train" if train else "test"
        if download:
            SVHN(root, subset, download=True)
        return loadmat(Path(root, f"{subset}_32x32.mat"))

    matrices = _load_or_download(read_matrices, directory, train)
    images = torch.from_numpy(matrices["X"]).permute(3, 2, 0, 1).contiguous()
    return OfficialSubset(images, torch.from_numpy(matrices["y"].ravel().astype(np.int64)) % 10)  # 0 is stored as 10


def _read_cifar10(directory: Path, train: bool) -> OfficialSubset:
    if not (binary_directory := directory / "cifar-10-batches-bin").is_dir():
        return _read_cifar_pickles("CIFAR10", directory, train)
    filenames = [f"data_batch_{number}.bin" for number in range(1, 6)] if train else ["test_batch.bin"]
    return _read_cifar_records([binary_directory / name for name in filenames], CIFAR10_NAMES, 1, CIFAR_RECORDS)


def _read_cifar100(directory: Path, train: bool) -> OfficialSubset:
    if not (binary_directory := directory / "cifar-100-binary").is_dir():
        return _read_cifar_pickles("CIFAR100", directory, train)
    class_names = (binary_directory / "fine_label_names.txt").read_text("utf-8").split()
    file, record_count = ("train.bin", 5 * CIFAR_RECORDS) if train else ("test.bin", CIFAR_RECORDS)
    return _read_cifar_records([binary_directory / file], class_names, 2, record_count)


def _read_cifar_pickles(class_name: str, directory: Path, train: bool) -> OfficialSubset:
    from torchvision import datasets

    dataset = _load_or_download(getattr(datasets, class_name), directory, train)
    images = torch.from_numpy(dataset.data).permute(0, 3, 1, 2).contiguous()
    return OfficialSubset(images, torch.tensor(dataset.targets), dataset.classes)


def _read_cifar_records(
    files: list[Path], class_names: Sequence[str], label_bytes: int, records_per_file: int
) -> OfficialSubset:
    """A record is `label_bytes` labels, of which the last is the finest, followed by the pixels."""
    batches, record_bytes = [], label_bytes + CIFAR_IMAGE_BYTES
    for file in files:
        content = np.fromfile(file, np.uint8)
        has_expected_size = len(content) == records_per_file * record_bytes
        if not has_expected_size or content[label_bytes - 1 :: record_bytes].max() >= len(class_names):
            raise ValueError(f"{file.name} is corrupt")
        batches.append(torch.from_numpy(content).view(records_per_file, -1))
    records = torch.cat(batches)
    images = records[:, label_bytes:].reshape(-1, 3, 32, 32)
    return OfficialSubset(images, records[:, label_bytes - 1].long(), class_names)


@dataclass(frozen=True)
class BuiltinDataset:
    read_subset: Callable[[Path, bool], OfficialSubset]
    seen_classes: Sequence[int]  # the default, as official class indices
    defaults: BenchmarkDefaults


DATASETS_BY_NAME = {
    "digits": BuiltinDataset(_read_digits, range(6), BenchmarkDefaults(10, 500)),
    "mnist": BuiltinDataset(_read_mnist, range(6), BenchmarkDefaults(10, 30_000)),
    "fashion-mnist": BuiltinDataset(_read_fashion_mnist, (0, 1, 2, 3, 4, 6), BenchmarkDefaults(100, 30_000)),
    "svhn": BuiltinDataset(_read_svhn, range(6), BenchmarkDefaults(100, 20_000)),
    "cifar10": BuiltinDataset(_read_cifar10, range(2, 8), BenchmarkDefaults(400, 20_000)),
    "cifar100": BuiltinDataset(_read_cifar100, range(50), BenchmarkDefaults(100, 20_000)),
}


@lru_cache(maxsize=2)
def _read_cached_subset(name: str, directory: Path, train: bool) -> OfficialSubset:
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return DATASETS_BY_NAME[name].read_subset(directory, train)
    except Exception as error:  # torchvision has no single exception type for a failed download or a corrupt file
        raise InputError(
            f"Cannot read or download {name} in {directory}: {summarize_error(error)}. Delete a corrupt copy and "
            "check the network, or set --data-dir to a directory that holds the official files."
        ) from error


def _find_class_indices(name: str, class_names: Sequence[str], seen_classes: Sequence[str]) -> list[int]:
    """Return the ascending official indices of `seen_classes`, each a name, an index or a range such as "0-49"."""
    indices: set[int] = set()
    for item in seen_classes:
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", item)
        if item.lower() in class_names:
            indices.add(class_names.index(item.lower()))
        elif match and int(match[1]) <= (last_index := int(match[2] or match[1])) < len(class_names):
            indices.update(range(int(match[1]), last_index + 1))
        else:
            raise InputError(
                f"seen_classes names {item!r}, which is not a class of {name}. Use indices or ranges within "
                f"0-{len(class_names) - 1}, or these names: {', '.join(class_names)}."
            )
    return sorted(indices or DATASETS_BY_NAME[name].seen_classes)


def _load_subset(name: str, train: bool, data_dir: str, seen_classes: Sequence[str]) -> tuple[ImageDataset, list[str]]:
    """Return the result of `load_official_subset`, and the names of the seen classes."""
    directory = Path(data_dir or os.environ.get("DS3L_DATA") or get_cache_directory() / "data")
    images, labels, class_names = _read_cached_subset(name, directory.expanduser(), train)
    seen_indices = _find_class_indices(name, class_names, seen_classes)
    label_map = torch.full((256,), -1)
    label_map[seen_indices] = torch.arange(len(seen_indices))
    rows = torch.arange(len(images))
    dataset = ImageDataset(images, rows, rows.numpy().astype(str), label_map[labels])
    return dataset, [class_names[index] for index in seen_indices]


def load_official_subset(name: str, train: bool, data_dir: str = "", seen_classes: Sequence[str] = ()) -> ImageDataset:
    """Return the training set of `name` if `train`, else its test set. Seen classes count from 0; others are -1.

    `data_dir` defaults to $DS3L_DATA, and then to a directory in the cache. `seen_classes` defaults to the dataset's.
    """
    return _load_subset(name, train, data_dir, seen_classes)[0]


def load_builtin_split(
    name: str, ratio: float, seed: int, data_dir: str = "", options: BenchmarkOptions = DEFAULT_OPTIONS
) -> Split:
    """Draw the labeled images and the pool of a built-in dataset.

    Args:
        name: A key of DATASETS_BY_NAME.
        ratio: The fraction of the pool that comes from unseen classes.
        seed: The labeled images depend on it and not on `ratio`, so runs at different ratios share them.
        data_dir: As in `load_official_subset`.
        options: The seen classes, the sizes and the protocol.
    """
    train, classes = _load_subset(name, True, data_dir, options.seen_classes)
    test = load_official_subset(name, False, data_dir, options.seen_classes)
    defaults = DATASETS_BY_NAME[name].defaults
    labeled_indices, pool_indices = draw_benchmark_indices(train.targets, classes, ratio, seed, options, defaults)
    pool = train[pool_indices]
    return Split(
        classes=classes,
        labeled=train[labeled_indices],
        pool=ImageDataset(pool.storage, pool.rows, pool.ids),
        test=test[(test.targets >= 0).nonzero()[:, 0]],
        seen=pool.targets >= 0,
    )
