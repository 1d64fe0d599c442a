"""Numbers the labeled images and the pool as the rows of one table, in which a labeled pool image occurs once."""

from typing import NamedTuple

import torch
from torch import Tensor

from ds3l_fast.core.labels import UNLABELED, UNSEEN
from ds3l_fast.data.split import Split


class RowIndex(NamedTuple):
    """The labeled images that are not in the pool come first, and the pool follows."""

    labeled_only_indices: Tensor  # the indices, in `split.labeled`, of those first images
    labeled_rows: Tensor  # [labeled]: each labeled image's row

    def concatenate_rows(self, labeled_values: Tensor, pool_values: Tensor) -> Tensor:
        """Combine `labeled_values` [labeled, ...] and `pool_values` [pool, ...] into [rows, ...]."""
        return torch.cat([labeled_values[self.labeled_only_indices], pool_values])

    @property
    def pool(self) -> slice:
        """The pool's rows."""
        return slice(len(self.labeled_only_indices), None)


def build_row_index(split: Split) -> RowIndex:
    pool_index_by_id = {split.pool.ids[index]: index for index in split.pool_labels}
    pool_indices = torch.tensor([pool_index_by_id.get(image_id, -1) for image_id in split.labeled.ids]).long()
    is_outside_pool = pool_indices < 0
    labeled_rows = torch.where(is_outside_pool, is_outside_pool.cumsum(0) - 1, pool_indices + is_outside_pool.sum())
    return RowIndex(is_outside_pool.nonzero()[:, 0], labeled_rows)


def get_row_ids(split: Split, row_index: RowIndex) -> list[str]:
    """Return the id of the image of `split` in each row of `row_index`."""
    return [*map(str, split.labeled.ids[row_index.labeled_only_indices.numpy()]), *map(str, split.pool.ids)]


def get_row_labels(split: Split, row_index: RowIndex) -> Tensor:
    """Return the [rows] labels of `split` in the order of `row_index`: a class index, UNSEEN or UNLABELED."""
    pool_labels = torch.full((len(split.pool),), UNLABELED)
    for index, label in split.pool_labels.items():
        pool_labels[index] = UNSEEN if label is None else label
    return row_index.concatenate_rows(split.labeled.targets, pool_labels)
