"""Synthetic bursts: several frames of one subject, rendered from one image of a collection."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

SUBJECT_COUNT, FRAME_COUNT = 600, 3
LABEL_CANDIDATE_COUNT = 30  # per class: single frames of subjects that are not in the pool
CROP_FRACTION, BRIGHTNESS_RANGE = 0.08, 0.15


def select_frames(classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Choose the source image of each frame. The choice is the same for all tasks, so features are extracted once.

    Args:
        classes: [images], the class of each image of the collection.

    Returns:
        The source image index of each frame, and a mask of the frames that may be labeled. Both are [frames].
    """
    order = np.random.default_rng(0).permutation(len(classes))
    candidates = np.concatenate([order[classes[order] == label][:LABEL_CANDIDATE_COUNT] for label in set(classes)])
    subjects = order[~np.isin(order, candidates)][:SUBJECT_COUNT]
    sources = np.concatenate([candidates, subjects.repeat(FRAME_COUNT)])
    return sources, np.arange(len(sources)) < len(candidates)


def render_frames(source_paths: list[Path], output_directory: Path) -> list[Path]:
    """Write a randomly cropped and brightened copy of each of `source_paths`, and return the new paths."""
    rng, frame_paths = np.random.default_rng(0), []
    for index, source_path in enumerate(source_paths):
        with Image.open(source_path) as image:
            size = np.array(image.size)
            left, top = corner = rng.uniform(0, CROP_FRACTION, 2) * size
            right, bottom = corner + (1 - CROP_FRACTION) * size
            frame = image.convert("RGB").resize(image.size, box=(left, top, right, bottom))
        frame_paths.append(output_directory / f"{index}.jpg")
        brightness = 1 + rng.uniform(-BRIGHTNESS_RANGE, BRIGHTNESS_RANGE)
        ImageEnhance.Brightness(frame).enhance(brightness).save(frame_paths[-1], quality=90)
    return frame_paths
