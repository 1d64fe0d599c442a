"""pile.safetensors: the id, label and embedding of each image of a run. This module does not import torch."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from ds3l_fast.standalone.errors import InputError, summarize_error
from ds3l_fast.standalone.files import write_bytes

EMBEDDING_TABLE_FILE = "pile.safetensors"


class EmbeddingTable(NamedTuple):
    """One row for each labeled image outside the pool, followed by one for each row of scores.csv.

    The field names are the keys in the file, so renaming one requires a migration.
    """

    ids: list[str]
    in_pool: np.ndarray  # [rows], bool
    labels: np.ndarray  # [rows]: a class index, UNLABELED or UNSEEN
    embedding: np.ndarray  # [rows, dimensions], float16, of unit length
    top_probabilities: np.ndarray  # [rows, at most 8]: the largest class probabilities, in descending order
    duplicate_of: np.ndarray  # [rows]: an earlier row that is a near-duplicate, or -1
    held_out_rows: np.ndarray  # the labeled rows that have an out-of-fold prediction
    held_out: np.ndarray  # [held_out_rows, classes]: their out-of-fold probabilities
    truly_seen: np.ndarray  # [pool], bool, if the ground truth is known, as for a built-in dataset. Otherwise empty

    @property
    def max_softmax(self) -> np.ndarray:
        """[pool]: the largest class probability, or 1 for an image that is labeled with a class."""
        return np.where(self.labels >= 0, 1, self.top_probabilities[:, 0])[self.in_pool]

    @property
    def original_rows(self) -> np.ndarray:
        """[rows]: `duplicate_of` for a duplicate, and otherwise the row's own index."""
        return np.where(self.duplicate_of >= 0, self.duplicate_of, np.arange(len(self.ids)))


def write_embedding_table(path: Path, table: EmbeddingTable) -> None:
    """Write `table` to `path` atomically."""
    arrays = table._asdict() | {"ids": np.frombuffer(json.dumps(table.ids).encode(), np.uint8)}
    write_bytes(path, safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()}))


def read_embedding_table(path: Path) -> EmbeddingTable:
    """Read the table at `path`, or raise InputError if it is missing or damaged."""
    try:
        arrays = safetensors.numpy.load(path.read_bytes())
        return EmbeddingTable(json.loads(arrays.pop("ids").tobytes()), **arrays)
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is missing or damaged ({summarize_error(error)}).") from error
