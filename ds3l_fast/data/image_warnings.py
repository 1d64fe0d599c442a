"""Warns about images of which the model sees too little: narrow strips, unread channels and ambiguous bit depths."""

from collections.abc import Mapping

from ds3l_fast.core.logging import logger
from ds3l_fast.standalone.bit_depth import WhiteLevels
from ds3l_fast.standalone.decode import ImageProperties

MAX_ASPECT_RATIO = 3
MIN_STRIP_FRACTION = 0.1  # fewer strips are stray panoramas


def is_unusual(properties: ImageProperties) -> bool:
    """Return whether an image has more than 8 bits, or may cause one of this module's warnings."""
    return bool(properties.statistics or properties.unread_channel_count or _is_strip(properties))


def warn_about_strips(properties_by_id: Mapping[str, ImageProperties], image_count: int, image_size: int) -> None:
    """Warn if many of the `image_count` images lose their detail when they are resized to a square of `image_size`."""
    sizes = [properties.size for properties in properties_by_id.values() if _is_strip(properties)]
    sizes = sorted((size for size in sizes if max(size) > image_size), key=lambda size: max(size) / min(size))
    if len(sizes) < max(MIN_STRIP_FRACTION * image_count, 1):
        return
    width, height = sizes[len(sizes) // 2]
    short_side = min(width, height)
    logger.warning(
        f"{len(sizes):,} of {image_count:,} images are strips, typically {width} x {height} pixels: an aspect ratio of "
        f"{max(width, height) / short_side:.0f}:1. Each is squeezed into a square of {image_size} pixels, where small "
        f"objects are lost. Crop or tile them to about {min(width, 2 * short_side)} x {min(height, 2 * short_side)}."
    )


def _is_strip(properties: ImageProperties) -> bool:
    return max(properties.size) > MAX_ASPECT_RATIO * min(properties.size)


def warn_about_unread_channels(properties_by_id: Mapping[str, ImageProperties]) -> None:
    if ids := [image_id for image_id, properties in properties_by_id.items() if properties.unread_channel_count]:
        logger.warning(
            f"TIFF files with further bands or pages that are not read: {len(ids):,}, such as {ids[0]}. Only the "
            "colors of the first page are. To select up to three channels, pass --channels, as in --channels 4,3,2."
        )


def warn_about_mixed_depths(white_levels: WhiteLevels) -> None:
    for encoding, ranges in white_levels.items():
        if not isinstance(ranges, int) and len(ranges) > 1:
            levels = [int(white) for _, white in ranges]
            logger.warning(
                f"The {encoding} images seem to have {len(levels)} bit depths, with white at "
                f"{' and '.join(map(str, levels))}, and each is scaled by its own. If the lower ones are dark frames, "
                f"pass --set white_level={levels[-1]}."
            )
