"""`ImageDataset`, and `Split`: the labeled, unlabeled and held-out data of one run."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ds3l_fast.data import tensor_checks
from ds3l_fast.data.limits import MAX_IMAGES, check_class_count, check_classes
from ds3l_fast.data.sampling import rank_in_class, sample_indices
from ds3l_fast.data.torch_datasets import convert_datasets
from ds3l_fast.standalone.bit_depth import WhiteLevels
from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.files import compute_digest
from ds3l_fast.standalone.listing import UNSEEN_LABEL


@dataclass(frozen=True)
class ImageDataset:
    """A view of N rows of `storage`, which may be on a GPU, in memory, or memory-mapped."""

    storage: Tensor  # [any, channels, *spatial], or [any, features]
    rows: Tensor  # [N] indices into `storage`, on the CPU
    ids: np.ndarray  # [N] strings
    labels: Tensor | None = None  # [N], on the CPU
    digests: np.ndarray | None = None  # [N, 16] uint8 digests of the pixels, for images that were read from files

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Tensor) -> "ImageDataset":
        labels = None if self.labels is None else self.labels[index]
        digests = None if self.digests is None else self.digests[index.numpy()]
        return ImageDataset(self.storage, self.rows[index], self.ids[index.numpy()], labels, digests)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one image."""
        return tuple(self.storage.shape[1:])

    @property
    def targets(self) -> Tensor:
        """`labels`, for a dataset that is known to have them."""
        assert self.labels is not None
        return self.labels

    def read_batch(self, index: Tensor | slice = slice(None)) -> Tensor:
        """Return the images at `index` as [batch, *shape], on the device of `storage`."""
        return self.storage.index_select(0, copy_to_device(self.rows[index], self.storage.device))

    def iter_batches(self, batch_size: int) -> Iterator[Tensor]:
        return (self.read_batch(slice(start, start + batch_size)) for start in range(0, len(self), batch_size))

    def sample_subset(self, max_count: int) -> "ImageDataset":
        """Return a deterministic sample of up to `max_count` images."""
        return self[sample_indices(len(self), max_count)]

    def select_first_per_class(self, max_count: int) -> Tensor:
        """Return the indices of each class's first `max_count` images, ordered by class."""
        order = self.targets.argsort(stable=True)
        return order[rank_in_class(self.targets)[order] < max_count]

    def move_to_device(self, device: torch.device) -> "ImageDataset":
        """Copy the images to `device` if it is a GPU and they fit in a quarter of its free memory; else return self."""
        byte_count = len(self) * self.storage[:1].nbytes
        if device.type != "cuda" or byte_count > torch.cuda.mem_get_info(device)[0] / 4:
            return self
        storage = torch.cat([batch.to(device) for batch in self.iter_batches(4096)])
        return replace(self, storage=storage, rows=torch.arange(len(self)))

    def compute_fingerprint(self) -> str:
        """Return a hash of all images, labels and ids."""
        hasher = hashlib.sha256(compute_digest("\0".join(self.ids)))
        hasher.update(b"" if self.labels is None else self.labels.numpy().tobytes())
        if self.digests is not None:
            hasher.update(self.digests.tobytes())
        else:
            for batch in self.iter_batches(4096):
                hasher.update(batch.cpu().contiguous().view(torch.uint8).numpy().data)
        return hasher.hexdigest()[:32]


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` to `device` without synchronizing with the work that is queued there."""
    pinned = tensor.pin_memory() if tensor.is_cpu and device.type == "cuda" else tensor
    return pinned.to(device, non_blocking=device.type == "cuda")


@dataclass(frozen=True)
class Split:
    """The data of one run. Build one with `Split.from_tensors` or `Split.from_datasets`, and pass it to `train`.

    Attributes:
        classes: The class names, by index. Empty for a directory with no labels.
        labeled: The labeled training images.
        pool: The unlabeled training images, which may include unseen classes.
        val: The validation images, if any. An image of an unseen class has the label -2.
        test: The test images, if any, labeled like `val`.
        seen: [pool] booleans, true for an image of a seen class, if known. Only for evaluation and oracle weights.
        skipped: The id of each file that was excluded, and the reason.
        pool_labels: By pool index, the class index that the user assigned, or None for `_unseen`.
        white_levels: By encoding, the values that were mapped to 0 and 255 in images with more than 8 bits.
    """

    classes: list[str]
    labeled: ImageDataset
    pool: ImageDataset
    val: ImageDataset | None = None
    test: ImageDataset | None = None
    seen: Tensor | None = None
    skipped: list[tuple[str, str]] = field(default_factory=list)
    pool_labels: dict[int, int | None] = field(default_factory=dict)
    white_levels: WhiteLevels = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_classes(self.classes, self.labeled.targets.bincount(minlength=len(self.classes)).tolist())
        if not 0 < len(self.pool) <= MAX_IMAGES:
            raise InputError(f"The pool holds {len(self.pool):,} usable images; it needs 1 to {MAX_IMAGES:,}.")

    @property
    def subsets(self) -> dict[str, ImageDataset]:
        """Those of `labeled`, `pool`, `val` and `test` that exist, by name."""
        subsets = {"labeled": self.labeled, "pool": self.pool, "val": self.val, "test": self.test}
        return {name: images for name, images in subsets.items() if images is not None}

    @property
    def model_classes(self) -> list[str]:
        """The names of a model's output columns: `classes` or, if there are none, only "_unseen"."""
        return self.classes or [UNSEEN_LABEL]

    @property
    def seen_val(self) -> ImageDataset | None:
        """The validation images of seen classes, or None if there are none."""
        return (self.val and self.val[(self.val.targets >= 0).nonzero()[:, 0]]) or None

    def replace_subsets(self, subsets: dict[str, Any]) -> "Split":
        """Return a copy with other datasets.

        Args:
            subsets: The replacements, by name: "labeled", "pool", "val" or "test".
        """
        return replace(self, **subsets)

    @classmethod
    def from_tensors(
        cls,
        labeled: tuple[Tensor, Tensor],
        unlabeled: Tensor,
        *,
        val: tuple[Tensor, Tensor] | None = None,
        test: tuple[Tensor, Tensor] | None = None,
        classes: Sequence[str] | None = None,
        ids: Mapping[str, Sequence[Any]] | None = None,
        true_classes: Tensor | Sequence[int | str] | None = None,
    ) -> "Split":
        """Build a split from tensors or arrays.

        Inputs are [N, features], [N, C, L], [N, C, H, W] or [N, C, D, H, W], with the same trailing shape and dtype in
        all subsets. In training, uint8 inputs are divided by 255, and floats are not scaled. Labels are [N] class
        indices from 0. In `val` and `test`, -2 marks an unseen class.

        Args:
            labeled: The inputs and labels of the training set, with at least one sample of every class.
            unlabeled: The inputs of the pool, which may include unseen classes.
            val: The inputs and labels that are used for model selection, and with `outer_val` for the outer loss.
            test: The inputs and labels that are used only for the reported accuracy.
            classes: The class names, by index. By default, the indices as strings.
            ids: The inputs' ids in the run's files, under the keys "labeled", "unlabeled", "val" and "test". By
                default a pool input's id is its index, and the others have a prefix, as in "labeled/0".
            true_classes: The class index or name of each pool input. A value that is not one of `classes` is an
                unseen class. They are used only for `weights="oracle"` and for the AUCs.

        Raises:
            InputError: A shape, dtype, label or id is invalid.
        """
        pairs = {"labeled": labeled, "pool": (unlabeled, None), "val": val, "test": test}
        tensors = {name: tensor_checks.convert_subset(name, *pair) for name, pair in pairs.items() if pair}
        subset_ids = tensor_checks.resolve_ids(
            {} if ids is None else ids, {name: len(inputs) for name, (inputs, _) in tensors.items()}
        )
        subsets: dict[str, Any] = {
            name: ImageDataset(inputs, torch.arange(len(inputs)), subset_ids[name], labels)
            for name, (inputs, labels) in tensors.items()
        }
        labeled_set = subsets["labeled"]
        num_classes = int(labeled_set.targets.max()) + 1 if classes is None else len(classes)
        check_class_count(num_classes)
        for name, subset in subsets.items():
            if (subset.shape, subset.storage.dtype) != (labeled_set.shape, labeled_set.storage.dtype):
                raise InputError(
                    f"The {name} inputs must have the labeled inputs' shape and dtype, {list(labeled_set.shape)} and "
                    f"{labeled_set.storage.dtype}; got {list(subset.shape)} and {subset.storage.dtype}."
                )
            if subset.labels is not None and (max_label := int(subset.labels.max())) >= num_classes:
                raise InputError(f"The {name} labels must be below the class count, {num_classes}; got {max_label}.")
        names = [str(name) for name in (range(num_classes) if classes is None else classes)]
        pool_size = len(subsets["pool"])
        seen = None if true_classes is None else tensor_checks.compute_seen_mask(true_classes, names, pool_size)
        return cls(names, **subsets, seen=seen)

    @classmethod
    def from_datasets(
        cls,
        labeled: Dataset | DataLoader,
        unlabeled: Dataset | DataLoader,
        *,
        val: Dataset | DataLoader | None = None,
        test: Dataset | DataLoader | None = None,
        classes: Sequence[str] | None = None,
        ids: Mapping[str, Sequence[Any]] | None = None,
        true_classes: Tensor | Sequence[int | str] | None = None,
    ) -> "Split":
        """Build a split from PyTorch datasets or data loaders, by reading each item once into a temporary file.

        An item is (input, label), where the input is a tensor, an array or a PIL image. A loader is read in index
        order and without `drop_last`. The seen classes are those in `labeled`, whose labels need not be consecutive.

        Args:
            labeled: The training set.
            unlabeled: The pool. Its items need no label, and any label is ignored.
            val: As in `from_tensors`. It may include unseen classes.
            test: As in `from_tensors`. It may include unseen classes.
            classes: The class names, by label. By default, the dataset's attribute `classes`, or else the labels.
            ids: As in `from_tensors`. The defaults use the dataset's indices.
            true_classes: The label or class name of each pool item, as in `from_tensors`.

        Raises:
            InputError: A dataset is empty, or an item, a label or an id is invalid.
        """
        sources = {"labeled": labeled, "unlabeled": unlabeled, "val": val, "test": test}
        return cls.from_tensors(**convert_datasets(sources, classes, ids, true_classes))
