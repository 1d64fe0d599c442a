"""Batched augmentation."""

import pytest
import torch

from ds3l_fast.core.settings import Settings
from ds3l_fast.data.preprocess import Preprocessor
from ds3l_fast.solvers.iterative.augmentation import augment_batch, rotate_batch
from ds3l_fast.solvers.iterative.batches import RandomBuffer, RawBatch


@pytest.mark.parametrize("kind", ["photos", "digits"])
@pytest.mark.parametrize("strength", [0, 1])
def test_each_image_uses_only_its_own_random_numbers(kind, strength):
    torch.manual_seed(0)
    images = torch.rand(1, 3, 12, 16).expand(16, -1, -1, -1)
    batch = RawBatch(images, torch.rand(16, 40), torch.randn(16, 40))
    single = RawBatch(*(tensor[5:6] for tensor in batch))
    preprocessor, settings = Preprocessor((3, 12, 16)), Settings(augment=kind)
    views = augment_batch(images, strength, RandomBuffer(batch), preprocessor, settings)
    single_view = augment_batch(images[:1], strength, RandomBuffer(single), preprocessor, settings)
    torch.testing.assert_close(single_view, views[5:6])
    assert len(views.flatten(1).unique(dim=0)) > 8


@pytest.mark.parametrize(("kind", "flips"), [("photos", True), ("images", False), ("signals", False), ("none", False)])
def test_only_photos_are_flipped(kind, flips):
    torch.manual_seed(0)
    images = torch.linspace(-1, 1, 16).expand(32, 3, 16, 16)
    random = RandomBuffer(RawBatch(images, torch.rand(32, 40), torch.randn(32, 768)))
    views = augment_batch(images, 1, random, Preprocessor((3, 16, 16)), Settings(augment=kind))
    assert ((views * images).sum((1, 2, 3)) < 0).any() == flips
    assert views.equal(images) == (kind == "none")


def test_rotation_is_by_right_angles():
    images = torch.rand(4, 1, 5, 5)
    expected = torch.stack([image.rot90(index, (1, 2)) for index, image in enumerate(images)])
    assert rotate_batch(images, torch.arange(4)).equal(expected)
