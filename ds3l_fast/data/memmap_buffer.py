"""A memory-mapped array in a temporary file, for data that may not fit in memory."""

import tempfile
import warnings
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from ds3l_fast.core.cache import get_cache_directory


class MemmapBuffer:
    """A growing array of `dtype` with rows of `row_shape`. Its file is unnamed, so even SIGKILL leaves nothing."""

    def __init__(self, dtype: DTypeLike, row_shape: Sequence[int]) -> None:
        self._dtype, self._row_shape, self._row_count = np.dtype(dtype), tuple(row_shape), 0
        try:  # in the cache directory, because the system's temporary directory is often in memory
            get_cache_directory().mkdir(parents=True, exist_ok=True, mode=0o700)
            self._file = tempfile.TemporaryFile(dir=get_cache_directory())  # noqa: SIM115
        except OSError:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __setitem__(self, row: int, values: np.ndarray) -> None:
        values = np.ascontiguousarray(values, self._dtype).reshape(self._row_shape)
        if self._file.tell() != row * values.nbytes:
            self._file.seek(row * values.nbytes)
        self._file.write(values.data)
        self._row_count = max(self._row_count, row + 1)

    def to_tensor(self) -> Tensor:
        """Return the rows written so far as a read-only tensor that is paged in on access."""
        shape = (self._row_count, *self._row_shape)
        if not self._row_count:
            return torch.from_numpy(np.empty(shape, self._dtype))
        self._file.flush()
        mapped = np.memmap(self._file, self._dtype, "r", shape=shape)
        with warnings.catch_warnings(action="ignore"):  # torch warns that the array is not writable
            return torch.from_numpy(mapped)
