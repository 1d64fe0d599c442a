"""Subsampling and stratified cross-validation folds, for both solvers."""

from typing import NamedTuple

import torch
from torch import Tensor


class OutOfFoldPredictions(NamedTuple):
    """Class probabilities of labeled samples, each from a fit that excluded the sample's fold."""

    rows: Tensor  # [M] indices of the held-out samples
    probabilities: Tensor  # [M, num_classes], under uniform class priors


def sample_indices(count: int, max_count: int) -> Tensor:
    """Return up to `max_count` ascending indices in [0, `count`), drawn with a fixed seed."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))[:max_count].sort().values


def space_indices_evenly(count: int, max_count: int) -> Tensor:
    """Return up to `max_count` evenly spaced indices in [0, `count`)."""
    if count <= max_count:
        return torch.arange(count)
    return torch.linspace(0, count - 1, max_count, dtype=torch.float64).long()


def rank_in_class(labels: Tensor) -> Tensor:
    """Return [N]: for each of `labels` [N], the number of earlier rows with the same label."""
    sorted_labels, order = labels.sort(stable=True)
    ranks = torch.arange(len(labels), device=labels.device) - torch.searchsorted(sorted_labels, sorted_labels)
    return torch.empty_like(labels).scatter(0, order, ranks)


def interleave_classes(labels: Tensor) -> Tensor:
    """Return a permutation of the indices of `labels` [N] in which every prefix is as class-balanced as possible."""
    return rank_in_class(labels).argsort(stable=True)


def make_stratified_folds(labels: Tensor, fold_count: int) -> list[Tensor]:
    """Return up to `fold_count` disjoint, non-empty [N] masks, stratified by `labels` [N].

    No mask holds all samples of a class, so a class's only sample is never held out. Any other is held out once.
    """
    sorted_index = torch.empty_like(labels)
    sorted_index[labels.argsort(stable=True)] = torch.arange(len(labels), device=labels.device)
    can_hold_out = labels.bincount()[labels] > 1
    masks = (can_hold_out & (sorted_index % fold_count == fold) for fold in range(fold_count))
    return [mask for mask in masks if mask.any()]


def make_subject_folds(labels: Tensor, subjects: Tensor | None, fold_count: int) -> list[Tensor]:
    """Return up to `fold_count` disjoint [N] masks, stratified by `labels` [N], that never split a subject.

    No mask holds all samples of a class, so a class's only subject is never held out.

    Args:
        labels: [N] class indices.
        subjects: [N] subject indices. A negative value, or None, makes a sample its own subject.
        fold_count: The maximum number of masks.
    """
    if subjects is None:
        return make_stratified_folds(labels, fold_count)
    subjects = torch.where(subjects < 0, -1 - torch.arange(len(labels)), subjects).unique(return_inverse=True)[1]
    class_sizes = labels.bincount()
    # A subject with several classes is stratified by its rarest one, encoded as size * num_classes + class.
    rarity = class_sizes[labels] * len(class_sizes) + labels
    strata = rarity.new_zeros(int(subjects.max()) + 1).scatter_reduce(0, subjects, rarity, "amin", include_self=False)
    masks = []
    for subject_mask in make_stratified_folds(torch.zeros_like(strata), fold_count):
        mask = subject_mask[strata.argsort(stable=True).argsort()][subjects]
        is_emptied = labels[mask].bincount(minlength=len(class_sizes)) == class_sizes
        masks.append(mask & ~torch.isin(subjects, subjects[is_emptied[labels]]))
    return [mask for mask in masks if mask.any()]
