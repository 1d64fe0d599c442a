"""Count the cropped copies of test images that are excluded from training, and the other images that are.

Usage: python -m ds3l_fast.bench.studies.cropped_copies DATA
"""

import argparse
import random
import shutil
import tempfile
from pathlib import Path

from PIL import Image, ImageOps

from ds3l_fast.core.logging import log_scope
from ds3l_fast.core.settings import Settings
from ds3l_fast.data.image_folder import load_directory_split

COLLECTIONS = "trashnet", "eurosat", "colorectal", "tomato", "cifar100", "clothing"
TEST_COUNT, OTHER_COUNT = 200, 500
MIN_SCALE, MAX_SCALE = 0.7, 0.98  # of a side


def make_random_crop(image: Image.Image, rng: random.Random) -> Image.Image:
    scale = rng.uniform(MIN_SCALE, MAX_SCALE)
    width, height = round(scale * image.width), round(scale * image.height)
    left, top = rng.randint(0, image.width - width), rng.randint(0, image.height - height)
    crop = image.crop((left, top, left + width, top + height))
    return ImageOps.mirror(crop) if rng.random() < 0.5 else crop


def list_excluded_ids(files: list[Path], rng: random.Random) -> list[str]:
    """Load a sample of `files` with a crop of each test image in the pool, and return the ids that are skipped."""
    with tempfile.TemporaryDirectory() as name, log_scope(quiet=True):
        root = Path(name)
        for subdirectory in "test/a", "labeled/a", "unlabeled/copies":
            (root / subdirectory).mkdir(parents=True)
        for index, file in enumerate(rng.sample(files, TEST_COUNT + OTHER_COUNT)):
            shutil.copyfile(file, root / ("test/a" if index < TEST_COUNT else "labeled/a") / f"{index}{file.suffix}")
            if index < TEST_COUNT:
                crop = make_random_crop(Image.open(file).convert("RGB"), rng)
                crop.save(root / f"unlabeled/copies/{index}.jpg", quality=85)
        Image.new("RGB", (8, 8), "magenta").save(root / "unlabeled/placeholder.png")  # the pool must not become empty
        return [image_id for image_id, _ in load_directory_split(Settings(source=name, image_size=168)).skipped]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seed", type=int, default=1, help="0 was used for tuning")
    arguments = parser.parse_args()
    print(f"| Collection | Copies excluded, of {TEST_COUNT} | Others excluded, of {OTHER_COUNT} |\n|---|---|---|")
    for name in COLLECTIONS:
        pattern = "clothing/unlabeled/**/*.jpg" if name == "clothing" else f"collections/{name}/*/*"
        ids = list_excluded_ids(sorted(arguments.data.glob(pattern)), random.Random(arguments.seed))
        copy_count = sum(image_id.startswith("unlabeled/copies/") for image_id in ids)
        print(f"| `{name}` | {copy_count} | {len(ids) - copy_count} |", flush=True)


if __name__ == "__main__":
    main()
