"""The cached summary of each decoded image file: its pixel digest, properties and sketches."""

from collections.abc import Sequence
from functools import cache
from importlib.metadata import distributions
from itertools import islice
from pathlib import Path

import numpy as np

from ds3l_fast.core.cache import Cache, compute_code_digest
from ds3l_fast.core.file_digests import get_file_digests
from ds3l_fast.data.sketches import LUMA_SKETCH_SHAPE, SKETCH_SHAPE, compute_sketches
from ds3l_fast.standalone.bit_depth import WhiteLevels, select_range
from ds3l_fast.standalone.color_correction import find_srgb_transform
from ds3l_fast.standalone.decode import DecodeOptions, decode
from ds3l_fast.standalone.files import compute_digest
from ds3l_fast.standalone.rasters import read_tiff

SUMMARY_RECORD = np.dtype(
    [
        ("digest", "u1", 16),  # of the decoded pixels
        ("size", "<u4", 2),
        ("encoding", "S24"),
        ("extrema", "<f8", 2),
        ("unread_channel_count", "<u4"),
        ("sketch", "<f2", SKETCH_SHAPE),
        ("luma_sketch", "u1", LUMA_SKETCH_SHAPE),
    ]
)
DECODER_LIBRARIES = ("pillow", "pillow-heif", "tifffile", "imagecodecs")


def get_summary_cache(image_size: int, options: DecodeOptions, quiet: bool = False) -> Cache:
    """Return the cache that holds a SUMMARY_RECORD under each key from `get_summary_keys`."""
    return Cache(f"summaries at {image_size} px with {tuple(options)} by {get_decoder_version()}", quiet)


def get_summary_keys(files: Sequence[Path], white_levels: WhiteLevels) -> list[bytes]:
    """Return a key for each of `files`, or b"" for an unreadable one. It depends on the content, not on the path."""
    return [digest and digest + repr(white_levels).encode() for digest in get_file_digests(files)]


def find_pixel_digests(files: Sequence[Path], summary_cache: Cache) -> list[bytes | None]:
    """Return the cached pixel digest of each of `files`. It is None if it is missing, or depends on white levels."""
    summaries = summary_cache.get(get_summary_keys(files, {}))
    records = (np.frombuffer(summary, SUMMARY_RECORD)[0] if summary else None for summary in summaries)
    return [None if record is None or record["encoding"] else record["digest"].tobytes() for record in records]


@cache
def get_decoder_version() -> str:
    """Return a cache key that changes with any code that a summary depends on."""
    modules = (
        function.__module__ for function in (decode, read_tiff, select_range, find_srgb_transform, compute_sketches)
    )
    # A library that only some formats need may be absent.
    libraries = ", ".join(
        f"{name} {entry.version}" for name in DECODER_LIBRARIES for entry in islice(distributions(name=name), 1)
    )
    return f"{compute_code_digest(*modules)} {compute_digest(str(SUMMARY_RECORD)).hex()[:8]} with {libraries}"
