"""Validation in `Split.from_tensors`."""

import pytest
import torch

from ds3l_fast import InputError, Split


@pytest.mark.parametrize(
    ("labels", "pool", "message"),
    [
        ([0, 2], torch.zeros(3, 5), "Class '1' has no"),
        ([0, 10**9], torch.zeros(3, 5), "limit is 10,000"),
        ([0, -3], torch.zeros(3, 5), "non-negative, got -3"),
        ([0.0, 1.0], torch.zeros(3, 5), "2 integers, got .*float32"),
        ([0, 1], torch.zeros(3, 4), r"shape.*got \[4\]"),
        ([0, 1], torch.full((3, 5), torch.nan), "finite"),
    ],
)
def test_invalid_tensors_are_rejected(labels, pool, message):
    with pytest.raises(InputError, match=message):
        Split.from_tensors((torch.zeros(2, 5), torch.tensor(labels)), pool)
