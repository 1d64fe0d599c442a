"""Builds the initial classifier, and converts a split to the inputs of its network."""

import torch
from torch import nn

from ds3l_fast.core.cache import trim_cache
from ds3l_fast.core.device import seed_generators
from ds3l_fast.core.settings import BUILTIN_DATASETS, Settings
from ds3l_fast.core.timing import measure_phase
from ds3l_fast.data.limits import check_memory
from ds3l_fast.data.split import ImageDataset, Split
from ds3l_fast.models.architectures import PatchWhitening, is_builtin_architecture
from ds3l_fast.models.classifier import NeuralClassifier
from ds3l_fast.models.feature_extractor import FeatureExtractor
from ds3l_fast.standalone.errors import InputError


@measure_phase("data")
def prepare_training(
    settings: Settings, split: Split, device: torch.device, extractor: FeatureExtractor, module: nn.Module | None = None
) -> tuple[NeuralClassifier, Split]:
    """Return the initial classifier, and `split` as inputs of its network on `device`.

    Args:
        settings: The resolved settings.
        split: The images.
        device: The training device.
        extractor: Converts the images to features if finetune=False.
        module: The caller's own network, or None to build `settings.model`.

    Raises:
        InputError: The classes, the image shape or the memory requirement are unsupported.
    """
    shape = split.labeled.shape
    if len(split.classes) < 2:
        raise InputError(
            f"solver='steps' needs at least two labeled classes, got only {split.classes[0]!r}. "
            "The exact solver, the default for a directory of images, accepts one."
        )
    if settings.rotation and shape[1] != shape[2]:
        raise InputError(
            f"rotation={settings.rotation:g} needs square images, got {shape[1]}x{shape[2]}. Set rotation=0."
        )
    check_memory(len(split.classes), {name: len(images) for name, images in split.subsets.items()})
    frozen = None if settings.finetune else extractor.backbone
    seed_generators(settings.seed, device)
    classifier = NeuralClassifier(settings, split.classes, shape, module, frozen)
    classifier.white_levels = split.white_levels
    if is_builtin_architecture(settings.model):
        pool = split.pool
        if settings.zca and settings.source in BUILTIN_DATASETS:  # the paper takes the whole training set's statistics
            rows = torch.arange(len(pool.storage))
            pool = ImageDataset(pool.storage, rows, rows.numpy().astype(str))
        classifier.preprocess.fit(pool if settings.zca else split.labeled)
        for layer in (layer for layer in classifier.net.modules() if isinstance(layer, PatchWhitening)):
            pixels = split.labeled.sample_subset(2**20 // (shape[1] * shape[2]) + 1).read_batch().cpu()
            layer.fit(classifier.preprocess(classifier.preprocess.scale_pixels(pixels)))
    classifier.move_to_device(device).eval()
    if classifier.frozen is not None:
        features = {name: extractor.extract_features(images) for name, images in split.subsets.items()}
        split = split.replace_subsets(features)
        classifier.preprocess.fit(split.labeled)
    trim_cache()  # after the extraction, so that this run's new entries are not evicted while it needs them
    subsets = {name: images.move_to_device(device) for name, images in split.subsets.items()}
    return classifier, split.replace_subsets(subsets)
