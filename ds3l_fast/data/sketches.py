"""The thumbnails by which the leakage checks compare images. They are cached, keyed by this module's code."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

SKETCH_SHAPE = (3, 16, 16)
SKETCH_OFFSET = 128  # centers the pixel values for float16
LUMA_SKETCH_SHAPE = (32, 32)
LUMA_WEIGHTS = (0.299, 0.587, 0.114)


def compute_sketches(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Downsample uint8 `pixels` [3, H, W] to float16 colors of SKETCH_SHAPE, and uint8 luma of LUMA_SKETCH_SHAPE."""
    colors = F.adaptive_avg_pool2d(torch.from_numpy(pixels.astype(np.float32)), SKETCH_SHAPE[1:])
    luma = Image.merge("RGB", [Image.fromarray(channel) for channel in pixels]).convert("L")
    return (colors - SKETCH_OFFSET).half().numpy(), np.asarray(
        luma.resize(LUMA_SKETCH_SHAPE, Image.Resampling.BILINEAR)
    )
