"""Checks the default CPU path, int8 on ONNX Runtime, against float32 torch with the real DINOv2 weights.

It downloads the weights, so it is not part of the offline tests. Run `python .ci/check_int8.py`.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits, load_sample_image

import ds3l_fast
from ds3l_fast.core.fallbacks import FallbackLog
from ds3l_fast.models.dinov2 import load_pretrained_tensors
from ds3l_fast.models.feature_extractor import FeatureExtractor
from ds3l_fast.models.frozen_backbone import FrozenBackbone
from ds3l_fast.solvers.split_loading import load_split

# Each class is random crops of one of scikit-learn's two sample photos, around a center (x, y).
CLASS_CENTERS = {
    "pagoda": ("china.jpg", 200, 200),
    "lake": ("china.jpg", 500, 230),
    "flower": ("flower.jpg", 310, 230),
}
IMAGES_PER_CLASS, LABELS_PER_CLASS = 30, 5
# The relative L2 error of the worst image is about 0.07.
MAX_FEATURE_ERROR = 0.08
MIN_AGREEMENT = 0.95  # the fraction of unlabeled images with the same class or rejection


def write_dataset(root: Path) -> None:
    """Write the three classes to `root`, and handwritten digits as an unseen class."""
    rng = np.random.default_rng(0)
    for class_name, (photo_name, *center) in CLASS_CENTERS.items():
        photo = Image.fromarray(load_sample_image(photo_name))
        for index in range(IMAGES_PER_CLASS):
            (x, y), radius = (center + rng.integers(-40, 41, 2)).tolist(), int(rng.integers(60, 100))
            directory = root / (f"labeled/{class_name}" if index < LABELS_PER_CLASS else "unlabeled")
            directory.mkdir(parents=True, exist_ok=True)
            photo.crop((x - radius, y - radius, x + radius, y + radius)).save(directory / f"{class_name}-{index}.png")
    for index, pixels in enumerate(load_digits().images[:IMAGES_PER_CLASS]):
        Image.fromarray((pixels * 15).astype(np.uint8)).save(root / f"unlabeled/digit-{index}.png")


def read_features(run: ds3l_fast.Run) -> torch.Tensor:
    """Return the features [images, dimensions] that `run` cached for its unlabeled images."""
    extractor = FeatureExtractor(run.settings, torch.device("cpu"), FallbackLog())
    return extractor.extract_features(load_split(run.settings, extractor).pool).read_batch().flatten(1).float()


def read_decisions(run: ds3l_fast.Run) -> np.ndarray:
    return np.array(["" if row["unseen"] else row["prediction"] for row in run.scores()])


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        os.environ["DS3L_CACHE"] = f"{directory}/cache"
        write_dataset(source := Path(directory, "photos"))
        int8_run, float32_run = (
            ds3l_fast.train(source, device="cpu", precision=precision, out=Path(directory, precision), quiet=True)
            for precision in ("mixed", "float32")
        )
        if int8_run.dropped:
            sys.exit(f"The int8 run fell back to torch: {int8_run.dropped}")
        actual, expected = read_features(int8_run), read_features(float32_run)
        error = float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).max())
        agreement = float(np.mean(read_decisions(int8_run) == read_decisions(float32_run)))
        expected_weights = FrozenBackbone(float32_run.settings).state_dict()
        torch.testing.assert_close(load_pretrained_tensors(int8_run.settings.image_size), dict(expected_weights))
    print(f"int8 against float32: maximum feature error {error:.3f}, equal decisions {agreement:.1%}")
    # An error of 0 would mean that both runs used the same features.
    if not (0 < error <= MAX_FEATURE_ERROR and agreement >= MIN_AGREEMENT):
        sys.exit(f"Expected an error in (0, {MAX_FEATURE_ERROR}], and at least {MIN_AGREEMENT:.0%} equal decisions.")


if __name__ == "__main__":
    main()
