"""Stratified folds and class-balanced subsampling."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from ds3l_fast.data.sampling import interleave_classes, make_stratified_folds


@given(st.lists(st.integers(0, 4), min_size=2, max_size=40), st.integers(2, 5))
def test_folds_hold_out_each_image_once_and_empty_no_class(labels, fold_count):
    labels = torch.tensor(labels)
    masks = make_stratified_folds(labels, fold_count)
    assert sum(masks, torch.zeros_like(labels)).equal((labels.bincount()[labels] > 1).long())
    assert all(labels[~mask].unique().equal(labels.unique()) for mask in masks)


def test_interleave_classes_takes_classes_in_turn():
    assert interleave_classes(torch.tensor([5, 5, 5, 2, 2, 9])).tolist() == [0, 3, 5, 1, 4, 2]
