"""Selects images for the outer loss that the network does not train on: part of the labels, or validation images."""

import numpy as np
import torch
from torch import Tensor

from ds3l_fast.core.settings import Settings
from ds3l_fast.data.split import ImageDataset, Split
from ds3l_fast.data.subjects import parse_subject_ids

OUTER_VALIDATION_FRACTION = 0.5  # if model selection also needs validation images


def partition_labeled(settings: Settings, labeled: ImageDataset) -> tuple[ImageDataset, ImageDataset | None]:
    """Return the images of `labeled` to train on, and those that `outer_holdout` reserves, if any."""
    if not (settings.has_meta_steps and settings.outer_holdout):
        return labeled, None
    mask = _sample_holdout_mask(settings, labeled, settings.outer_holdout)
    return labeled[~mask], labeled[mask] or None


def partition_validation(settings: Settings, split: Split) -> tuple[ImageDataset | None, ImageDataset | None]:
    """Return the disjoint seen-class validation images for model selection and for the outer loss, or None for each."""
    validation = split.seen_val
    if validation is None or settings.outer_holdout or not (settings.has_meta_steps and settings.outer_val):
        return validation, None
    if not settings.guard:
        return None, validation
    mask = _sample_holdout_mask(settings, validation, OUTER_VALIDATION_FRACTION)
    return validation[~mask], validation[mask] or None


def _sample_holdout_mask(settings: Settings, images: ImageDataset, fraction: float) -> Tensor:
    """Return a mask [N] of about `fraction` of each class, and at least one image of it.

    The mask never splits a subject, and never covers a whole class.
    """
    labels, subjects = images.targets.numpy(), parse_subject_ids(settings.subject_pattern, images.ids)
    groups: dict[int, list[int]] = {}
    for index, subject in enumerate([-1] * len(images) if subjects is None else subjects.tolist()):
        groups.setdefault(subject if subject >= 0 else -1 - index, []).append(index)
    class_sizes, group_indices = np.bincount(labels), list(groups.values())
    quotas, held_out_counts = np.maximum(np.round(fraction * class_sizes), 1), np.zeros_like(class_sizes)
    mask = torch.zeros(len(images), dtype=torch.bool)
    for group in np.random.default_rng(settings.seed).permutation(len(groups)):
        classes, counts = np.unique(labels[group_indices[group]], return_counts=True)
        current_counts = held_out_counts[classes]
        if (current_counts < quotas[classes]).all() and (current_counts + counts < class_sizes[classes]).all():
            mask[group_indices[group]] = True
            held_out_counts[classes] += counts
    return mask
