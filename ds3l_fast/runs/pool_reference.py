"""reference.safetensors: the pool data that `predict` compares new images with. This module does not import torch."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from ds3l_fast.analysis.drift import DriftReference
from ds3l_fast.core.tensor_io import select_by_prefix
from ds3l_fast.runs.run import Run
from ds3l_fast.standalone.errors import InputError, summarize_error
from ds3l_fast.standalone.files import write_bytes

POOL_REFERENCE_FILE = "reference.safetensors"


class PoolReference(NamedTuple):
    pool_outputs: bytes  # from `pack_pool_outputs`; empty if the pool has no files
    drift: DriftReference | None  # its field names are keys in the file


def write_pool_reference(run_directory: Path, reference: PoolReference) -> None:
    """Write `reference` into `run_directory` atomically."""
    arrays = {"pool_outputs": np.frombuffer(reference.pool_outputs, np.uint8)}
    if reference.drift is not None:
        arrays |= {f"drift.{name}": array for name, array in reference.drift._asdict().items()}
    write_bytes(run_directory / POOL_REFERENCE_FILE, safetensors.numpy.save(arrays))


def read_pool_reference(run: Run) -> PoolReference:
    """Return the pool reference of `run`. The file is optional: without it, the reference is empty.

    Raises:
        InputError: The file is damaged.
    """
    if not (path := run.get_result_path(POOL_REFERENCE_FILE)).exists():
        return PoolReference(b"", None)
    try:
        arrays = safetensors.numpy.load(path.read_bytes())
        drift = select_by_prefix("drift.", arrays)
        return PoolReference(arrays["pool_outputs"].tobytes(), DriftReference(**drift) if drift else None)
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({summarize_error(error)}).") from error
