"""Reads the default backbone's pretrained weights without timm, which takes seconds to import and build the model."""

import math

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from ds3l_fast.core.settings import DEFAULT_BACKBONE
from ds3l_fast.standalone.errors import InputError, summarize_error

PATCH_SIZE = 14
PIXEL_MEAN, PIXEL_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def load_pretrained_tensors(image_size: int) -> dict[str, Tensor]:
    """Return the state dict that `TimmBackbone(DEFAULT_BACKBONE, "pretrained", image_size)` has.

    Raises:
        InputError: The weights cannot be downloaded, or their file is corrupt.
    """
    from ds3l_fast.models.weights_download import download_weights  # huggingface_hub is slow to import

    path = download_weights(f"timm/{DEFAULT_BACKBONE}", "model.safetensors")
    try:
        tensors = safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise InputError(f"Cannot read {path}: {summarize_error(error)}. Delete it, to download it again.") from error
    tensors["pos_embed"] = _resize_position_embeddings(tensors["pos_embed"], image_size // PATCH_SIZE)
    buffers = {"mean": torch.tensor(PIXEL_MEAN).view(3, 1, 1), "std": torch.tensor(PIXEL_STD).view(3, 1, 1)}
    return buffers | {f"timm.{name}": tensor for name, tensor in tensors.items()}


def _resize_position_embeddings(embeddings: Tensor, grid_size: int) -> Tensor:
    """Resize `embeddings` [1, tokens, width], whose first is the class token's, to `grid_size` squared patches."""
    class_token, patches = embeddings[:, :1], embeddings[:, 1:]
    grid = patches.unflatten(1, (math.isqrt(patches.shape[1]), -1)).permute(0, 3, 1, 2)
    grid = F.interpolate(grid, (grid_size, grid_size), mode="bicubic", antialias=True)
    return torch.cat([class_token, grid.flatten(2).mT], 1)
