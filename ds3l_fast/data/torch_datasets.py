"""Reads a PyTorch `Dataset` or `DataLoader` into one tensor, in the order of its indices."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils import data

from ds3l_fast.core.labels import UNSEEN
from ds3l_fast.core.logging import logger
from ds3l_fast.core.progress import track_progress
from ds3l_fast.data.memmap_buffer import MemmapBuffer
from ds3l_fast.data.tensor_checks import SUBSET_BY_ARGUMENT, convert_to_list, format_default_ids
from ds3l_fast.standalone.errors import InputError

# These samplers draw from the whole dataset. Any other one defines the subset that is read.
WHOLE_DATASET_SAMPLERS = data.RandomSampler, data.WeightedRandomSampler, data.DistributedSampler
LOADER_BATCH_SIZE = 64  # if a loader has a batch sampler instead of a batch size

type DataSource = data.Dataset | data.DataLoader


class DatasetContent(NamedTuple):
    inputs: Tensor  # [N, ...], memory-mapped
    labels: list[int]  # [N], or empty for the pool
    indices: list[int]  # [N], into the dataset
    class_names: list[str] | None  # by label


def convert_datasets(
    sources: dict[str, DataSource | None],
    classes: Sequence[str] | None,
    ids: Mapping[str, Sequence[Any]] | None,
    true_classes: Any,
) -> dict[str, Any]:
    """Return the arguments of `Split.from_tensors` for those of `Split.from_datasets`, with `sources` by name."""
    if missing := [name for name in ("labeled", "unlabeled") if sources[name] is None]:
        raise InputError(f"{missing[0]} must be a Dataset or a DataLoader, got None.")
    contents = {name: _read_dataset(name, source) for name, source in sources.items() if source is not None}
    default_ids = {name: format_default_ids(SUBSET_BY_ARGUMENT[name], c.indices) for name, c in contents.items()}
    pool = contents.pop("unlabeled")
    name_by_label, class_indices = _index_classes(contents, None if classes is None else list(classes))
    if true_classes is not None:
        values = convert_to_list("true_classes", true_classes, len(pool.inputs))
        true_classes = [name_by_label.get(value, UNSEEN) if type(value) is int else value for value in values]
    return {name: (content.inputs, class_indices[name]) for name, content in contents.items()} | {
        "unlabeled": pool.inputs,
        "classes": list(name_by_label.values()),
        "ids": default_ids | dict(ids or {}) if isinstance(ids, Mapping | None) else ids,
        "true_classes": true_classes,
    }


def _read_dataset(name: str, source: DataSource) -> DatasetContent:
    """Read each item of `source` once, under a fixed seed. `name` identifies the subset in messages.

    Raises:
        InputError: `source` is empty, or an item has the wrong structure, shape or dtype.
    """
    dataset = source.dataset if isinstance(source, data.DataLoader) else source
    is_map_style = not isinstance(dataset, data.IterableDataset)
    if is_map_style and (isinstance(dataset, (str, tuple)) or not hasattr(dataset, "__len__")):
        raise InputError(f"{name} must be a DataLoader or a Dataset with a length, got {type(dataset).__name__}.")
    buffer: MemmapBuffer | None = None
    layout: tuple[list[int], str] | None = None
    labels, count = [], 0
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        indices = _list_indices(source) if is_map_style else None
        with track_progress(f"Reading {name}", len(indices or ()), "inputs") as show_progress:
            for count, (value, label) in enumerate(_iterate_items(name, source, indices), 1):
                array = _convert_input(name, value)
                layout = layout or (list(array.shape), array.dtype.name)
                if (actual := (list(array.shape), array.dtype.name)) != layout:
                    raise InputError(f"The {name} inputs must share one shape and dtype, got {layout} and {actual}.")
                buffer = buffer or MemmapBuffer(array.dtype, array.shape)
                buffer[count - 1] = array
                if name != "unlabeled":
                    labels.append(_convert_label(name, label))
                if indices:
                    show_progress(count, "")
        if buffer is None:
            raise InputError(f"The {name} dataset is empty.")
        if indices and _is_random(name, source, indices[0]):
            logger.warning(
                f"The {name} dataset has a random transform, but each item is read only once. "
                "Pass the augmentation as transform= of train instead."
            )
    return DatasetContent(buffer.to_tensor(), labels, indices or list(range(count)), _find_class_names(dataset))


def _list_indices(source: Any) -> list[int]:
    if not isinstance(source, data.DataLoader):
        return list(range(len(source)))
    sampler = getattr(source.batch_sampler, "sampler", source.sampler if source.batch_sampler is None else None)
    if isinstance(sampler, WHOLE_DATASET_SAMPLERS):
        return _list_indices(source.dataset)
    batches: Any = source.batch_sampler if sampler is None else [sampler]
    return sorted({int(index) for batch in batches for index in batch})


def _iterate_items(name: str, source: Any, indices: list[int] | None) -> Iterator[tuple[Any, Any]]:
    """Yield each input with its label or None. A loader keeps its workers and `collate_fn`, but drops no batch."""
    if not isinstance(source, data.DataLoader):
        items: Iterable[Any] = source if indices is None else map(source.__getitem__, indices)
        yield from (_unpack_item(name, item) for item in items)
        return
    is_batched = source.batch_sampler is not None
    loader = data.DataLoader(
        source.dataset,
        batch_size=(source.batch_size or LOADER_BATCH_SIZE) if is_batched else None,
        sampler=indices,
        num_workers=source.num_workers,
        collate_fn=source.collate_fn,
        worker_init_fn=source.worker_init_fn,
        multiprocessing_context=source.multiprocessing_context,
    )
    for inputs, labels in (_unpack_item(name, batch) for batch in loader):
        if is_batched:
            yield from zip(inputs, [None] * len(inputs) if labels is None else labels, strict=True)
        else:
            yield inputs, labels


def _unpack_item(name: str, item: Any) -> tuple[Any, Any]:
    value, label, *_ = (*item, None) if isinstance(item, (tuple, list)) else (item, None)
    if not isinstance(value, (Tensor, np.ndarray, Image.Image)):
        raise InputError(
            f"Each {name} item must be an input or (input, label), where the input is a tensor, an array or a PIL "
            f"image; got {type(value).__name__}."
        )
    return value, label


def _convert_input(name: str, value: Tensor | np.ndarray | Image.Image) -> np.ndarray:
    if isinstance(value, Image.Image):
        if value.mode not in ("L", "RGB"):
            raise InputError(f"The {name} images must have the PIL mode L or RGB, got {value.mode}. Convert them.")
        return np.atleast_3d(np.asarray(value)).transpose(2, 0, 1)
    if isinstance(value, Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return value


def _convert_label(name: str, label: Any) -> int:
    value = label.tolist() if isinstance(label, (Tensor, np.ndarray, np.generic)) else label
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    if not isinstance(value, int):
        raise InputError(f"Each {name} item must be (input, label) with an integer label, got the label {value!r:.60}.")
    return value


def _is_random(name: str, source: Any, index: int) -> bool:
    """Return whether the item at `index` differs between reads. Eight reads miss a fair coin flip once in 128."""
    dataset = source.dataset if isinstance(source, data.DataLoader) else source
    item = dataset[index]
    if not isinstance(item[0] if isinstance(item, (tuple, list)) else item, (Tensor, np.ndarray, Image.Image)):
        return False  # only the loader's collate_fn can convert it
    return len({_convert_input(name, value).tobytes() for value, _ in _iterate_items(name, dataset, [index] * 8)}) > 1


def _find_class_names(dataset: Any) -> list[str] | None:
    """Return torchvision's `classes` attribute, unless a `target_transform` changes the labels that index it."""
    while isinstance(dataset, data.Subset):
        dataset = dataset.dataset
    classes = None if getattr(dataset, "target_transform", None) else getattr(dataset, "classes", None)
    return [str(name) for name in classes] if isinstance(classes, (list, tuple)) else None


def _index_classes(
    contents: dict[str, DatasetContent], class_names: list[str] | None
) -> tuple[dict[int, str], dict[str, Tensor]]:
    """Return the name of each label that occurs in `contents["labeled"]`, and the class indices [N] of each subset.

    Subsets that name their classes are matched by name, and others by label. The index of any other class is UNSEEN.
    `class_names`, by label, overrides the names of all subsets.
    """
    labeled = contents["labeled"]
    names = class_names or labeled.class_names
    labels = sorted(set(labeled.labels))
    if labels[0] < 0:
        raise InputError(f"The labeled labels must be non-negative, got {labels[0]}.")
    if names and labels[-1] >= len(names):
        raise InputError(f"The labeled labels must be below the class count, {len(names)}; got {labels[-1]}.")
    name_by_label = {label: names[label] if names else str(label) for label in labels}
    class_indices = {}
    for subset, content in contents.items():
        index_by_label = {label: index for index, label in enumerate(labels)}
        if not class_names and names and content.class_names and content.class_names != names:
            index_by_name = {name: index for index, name in enumerate(name_by_label.values())}
            index_by_label = {label: index_by_name.get(name, UNSEEN) for label, name in enumerate(content.class_names)}
        class_indices[subset] = torch.tensor([index_by_label.get(label, UNSEEN) for label in content.labels])
    return name_by_label, class_indices
