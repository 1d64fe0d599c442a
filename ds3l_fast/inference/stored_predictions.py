"""Recognizes a run's pool images by their file content, so that `predict` need not decode them again."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import batched
from pathlib import Path

from ds3l_fast.core.file_digests import CACHE_LOOKUP_SIZE
from ds3l_fast.data.summary_cache import find_pixel_digests, get_summary_cache
from ds3l_fast.standalone.predict_loop import PoolOutputs, Predictor
from ds3l_fast.standalone.predictions import Prediction


class StoredPredictions:
    """Takes the pool images out of a stream of files, and puts their stored rows into the stream of predictions.

    Args:
        predictor: The run's model.
        pool_outputs: The run's result of `pack_pool_outputs`.

    Attributes:
        count: The number of pool images taken out so far.
    """

    def __init__(self, predictor: Predictor, pool_outputs: bytes) -> None:
        self._pool_outputs = PoolOutputs(pool_outputs, predictor.classes)
        self._summary_cache = get_summary_cache(predictor.shape[-1], predictor.decode_options, quiet=True)
        self._pending: deque[Prediction | str] = deque()  # stored rows and new files, in input order
        self.count = 0

    def filter_new_files(self, files: Iterable[str]) -> Iterator[str]:
        """Yield those of `files` that are not known to be pool images."""
        for batch in batched(files, CACHE_LOOKUP_SIZE):
            digests = find_pixel_digests(list(map(Path, batch)), self._summary_cache)
            for file, digest in zip(batch, digests, strict=True):
                row = self._pool_outputs.find_by_digest(file, digest) if digest else None
                self._pending.append(row or file)
                if row:
                    self.count += 1
                else:
                    yield file

    def merge_rows(self, new_rows: Iterable[Prediction]) -> Iterator[Prediction]:
        """Yield all rows in input order. `new_rows` are for the readable files from `filter_new_files`."""
        for new_row in new_rows:
            while (entry := self._pending.popleft()) != new_row.id:
                if isinstance(entry, Prediction):
                    yield entry
            yield new_row
        yield from (entry for entry in self._pending if isinstance(entry, Prediction))
