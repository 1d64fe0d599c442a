"""pictures.json: thumbnails of the images in the report, so that it can be rendered from the run directory alone."""

import base64
import io
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.files import read_json, write_json
from ds3l_fast.standalone.parallel import map_in_threads

if TYPE_CHECKING:
    from ds3l_fast.data.split import ImageDataset

THUMBNAILS_FILE = "pictures.json"
THUMBNAIL_SIZE = 112  # pixels


def write_thumbnails(run_directory: Path, datasets: Iterable["ImageDataset"], rows: Iterable[int]) -> None:
    """Write thumbnails of `rows`, which index the concatenation of `datasets`, into `run_directory`."""
    rows, offset = sorted(set(rows)), 0
    locations: dict[int, tuple[ImageDataset, int]] = {}
    for dataset in datasets:
        if len(dataset.shape) == 3 and dataset.shape[0] in (1, 3):
            locations |= {row: (dataset, row - offset) for row in rows if offset <= row < offset + len(dataset)}
        offset += len(dataset)
    urls = map_in_threads(lambda location: _encode_thumbnail(*location), locations.values())
    write_json(run_directory / THUMBNAILS_FILE, {row: url for row, url in zip(locations, urls, strict=True) if url})


def read_thumbnails(run_directory: Path) -> dict[int, str]:
    """Return the thumbnails in `run_directory` as data URLs, keyed by row of the embedding table."""
    return {int(row): url for row, url in read_json(run_directory / THUMBNAILS_FILE).items()}


def encode_data_url(media_type: str, content: bytes) -> str:
    """Return `content` as a base64 data URL of `media_type`."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _encode_thumbnail(dataset: "ImageDataset", index: int) -> str | None:
    try:
        (tensor,) = dataset.read_batch(slice(index, index + 1)).cpu()
    except InputError:  # the file was removed during training, which must not fail the run
        return None
    pixels = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    if pixels.dtype != np.uint8:
        pixels = ((pixels - pixels.min()) / (pixels.max() - pixels.min() + 1e-12) * 255).astype(np.uint8)
    image = Image.fromarray(np.broadcast_to(pixels, (3, *pixels.shape[1:])).transpose(1, 2, 0).copy())
    image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90)
    return encode_data_url("image/jpeg", buffer.getvalue())
