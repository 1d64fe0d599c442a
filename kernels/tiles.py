"""Partitions a [batch_size, num_classes] matrix into one tile per Triton program."""

import triton

TILE_SIZE = 512  # elements: four per thread at the default four warps, which avoids register spills
LAUNCH_OPTIONS = {"enable_fp_fusion": True}  # Triton 3.9 warns unless a launch sets this option


def get_tile_shape(num_classes: int) -> dict[str, int]:
    """Return the constants for `num_classes`. Short rows share a program, and long rows are split into blocks."""
    block = min(triton.next_power_of_2(num_classes), TILE_SIZE)
    return {"CLASSES": num_classes, "BLOCK": block, "ROWS": min(TILE_SIZE // block, 32)}
