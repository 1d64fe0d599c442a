"""`Split.from_datasets`, and the ids and true classes of a split."""

import pytest
import torch
from PIL import Image
from torch.utils import data

from ds3l_fast import InputError, Split
from ds3l_fast.core.logging import get_logged_warnings, log_scope

INPUTS, LABELS = torch.arange(24.0).view(12, 2), torch.arange(12) % 4
DATASET = data.TensorDataset(INPUTS, LABELS)


class ImageList(list):
    def __init__(self, classes):
        super().__init__((Image.new("RGB", (5, 4), (label, 0, 9)), label) for label in range(len(classes)))
        self.classes = classes


class InputStream(data.IterableDataset):
    def __iter__(self):
        return iter(INPUTS)


@pytest.mark.parametrize(
    ("pool", "indices"),
    [
        (DATASET, range(12)),
        (InputStream(), range(12)),
        (data.DataLoader(InputStream(), 5, drop_last=True), range(12)),
        (data.DataLoader(DATASET, None, shuffle=True), range(12)),
        (data.DataLoader(DATASET, 5, sampler=data.WeightedRandomSampler([1] * 12, 3)), range(12)),
        (data.DataLoader(DATASET, 2, sampler=data.SubsetRandomSampler([9, 2, 5]), drop_last=True), [2, 5, 9]),
        (data.DataLoader(DATASET, batch_sampler=[[7, 1], [3]]), [1, 3, 7]),
        (data.DataLoader(range(12), 5, collate_fn=lambda indices: INPUTS[indices]), range(12)),
    ],
)
def test_pool_is_read_completely_in_index_order(pool, indices):
    split = Split.from_datasets(DATASET, pool)
    assert split.pool.read_batch().equal(INPUTS[list(indices)]) and list(split.pool.ids) == list(map(str, indices))
    assert split.pool.labels is None and split.seen is None


def test_labels_missing_from_labeled_set_are_unseen():
    split = Split.from_datasets(data.Subset(DATASET, [3, 1]), DATASET, test=DATASET, true_classes=LABELS)
    assert split.classes == ["1", "3"] and split.labeled.targets.tolist() == [1, 0]
    assert split.test.targets.tolist() == [-2, 0, -2, 1] * 3 and split.seen.tolist() == [False, True] * 6


def test_image_datasets_are_matched_by_class_name():
    labeled, test = ImageList(["cat", "dog"]), ImageList(["ant", "cat", "dog"])
    split = Split.from_datasets(labeled, test, test=test, true_classes=test.classes)
    assert split.classes == ["cat", "dog"] and split.test.targets.tolist() == [-2, 0, 1]
    assert split.seen.tolist() == [False, True, True]
    assert split.pool.shape == (3, 4, 5) and split.pool.read_batch()[2, :, 0, 0].tolist() == [2, 0, 9]


def test_random_dataset_is_read_reproducibly_with_warning():
    class NoisyDataset(data.TensorDataset):
        def __getitem__(self, index):
            return INPUTS[index] + torch.randn(2)

    with log_scope(quiet=True):
        first, second = (Split.from_datasets(DATASET, NoisyDataset(INPUTS)).pool.read_batch() for _ in range(2))
        (warning,) = get_logged_warnings()
    assert first.equal(second) and "unlabeled dataset has a random transform" in warning


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labeled": []}, "is empty"),
        ({"labeled": data.TensorDataset(INPUTS)}, "integer label, got the label None"),
        ({"unlabeled": [{"image": INPUTS[0]}]}, "got dict"),
        ({"unlabeled": [INPUTS[0], INPUTS[0, :1]]}, "share one shape"),
        ({"unlabeled": None}, "unlabeled must be a Dataset"),
        ({"ids": {"pool": range(12)}}, "keys are among"),
        ({"ids": {"labeled": range(3)}}, "sequence of 12 values, got 3"),
        ({"ids": {"labeled": range(12)}}, "'0' occurs 2 times"),
        ({"true_classes": LABELS > 0}, "indices or names, got False"),
    ],
)
def test_invalid_argument_is_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        Split.from_datasets(**{"labeled": DATASET, "unlabeled": DATASET} | arguments)
