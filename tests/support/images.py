"""Synthetic image directories, and settings that train on them quickly."""

import numpy as np
from PIL import Image

CLASS_COLORS = {"red": (200, 40, 40), "=green <b>": (40, 200, 40), "синий": (40, 40, 200)}
SMALL_TENSOR_RUN = {"model": "strided-8", "steps": 20, "quiet": True, "device": "cpu"}  # also for built-in datasets
SMALL_RUN = SMALL_TENSOR_RUN | {"image_size": 16}
FROZEN_BACKBONE = {"model": "test_vit", "init": "random", "finetune": False, "image_size": 32, "device": "cpu"}


def write_image(path, color, seed):
    pixels = np.random.default_rng(seed).integers(-40, 40, (4, 4, 3)) + color
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).resize((40, 30)).save(path)


def make_photos(root):
    """Write a source directory with three labeled colors, and yellow as an unseen class. Return `root`."""
    seeds, truth = iter(range(1000)), ["path,label"]
    for class_index, (name, color) in enumerate(CLASS_COLORS.items()):
        for image_index in range(4):
            write_image(root / "labeled" / name / f"{image_index}.PNG", color, next(seeds))
            write_image(root / "test" / name / f"{image_index}.png", color, next(seeds))
        for image_index in range(20):
            write_image(root / f"unlabeled/deep {class_index}/{image_index}.jpg", color, next(seeds))
            truth.append(f"unlabeled/deep {class_index}/{image_index}.jpg,{name}")
    for image_index in range(30):
        write_image(root / f"unlabeled/<i>{image_index}.webp", (230, 230, 30), next(seeds))
        truth.append(f"unlabeled/<i>{image_index}.webp,yellow")
    (root / "truth.csv").write_text("\n".join(truth), encoding="utf-8")
    return root


def make_unlabeled_photos(root):
    """Write 20 images of each of three colors, some in subdirectories with the names of subsets. Return `root`."""
    directories = {"red": root, "green": root / "train", "blue": root / "test/2026"}
    for class_index, (name, color) in enumerate(zip(directories, CLASS_COLORS.values(), strict=True)):
        for index in range(20):
            write_image(directories[name] / f"{name}-{index}.png", color, 100 * class_index + index)
    return root


def get_color_name(image_id):
    """Return the true class of an image from `make_unlabeled_photos`."""
    return image_id.rpartition("/")[2].partition("-")[0]


def make_class_directories(root):
    """Write 20 images to each of four class directories, one of which has a comma in its name. Return `root`."""
    colors = {"red": (200, 40, 40), "a, b": (40, 200, 40), "blue": (40, 40, 200), "yellow": (210, 210, 40)}
    for class_index, (name, color) in enumerate(colors.items()):
        for index in range(20):
            write_image(root / name / f"{index}.png", color, 100 * class_index + index)
    return root
