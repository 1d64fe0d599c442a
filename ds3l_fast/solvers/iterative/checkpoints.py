"""Saves and loads a fit's checkpoints, and keeps the previous one as a backup."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from ds3l_fast.core.logging import logger
from ds3l_fast.core.tensor_io import TensorFileContent, load_tensors, serialize_tensors
from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.files import write_atomically

CheckpointMigration = Callable[[dict[str, Tensor]], dict[str, Tensor]]


class CheckpointManager:
    """The checkpoint files of one fit.

    Args:
        directory: Contains the files of all fits of a run.
        fit_name: The stem of this fit's file names.
        migrate_tensors: Converts loaded tensors from an older format. The default leaves them unchanged.
    """

    def __init__(self, directory: Path, fit_name: str, migrate_tensors: CheckpointMigration = dict) -> None:
        self._latest_path = directory / f"{fit_name}.safetensors"
        self._backup_path = directory / f"{fit_name}.previous.safetensors"
        self._migrate_tensors = migrate_tensors

    def save(self, tensors: dict[str, Tensor], metadata: dict[str, Any]) -> None:
        """Write a checkpoint atomically. The previous one becomes the backup."""
        with write_atomically(self._latest_path) as temporary_path:
            temporary_path.write_bytes(serialize_tensors(tensors, metadata))
            if self._latest_path.exists():
                self._latest_path.replace(self._backup_path)

    def load(self) -> TensorFileContent | None:
        """Return the tensors and metadata of the newest intact checkpoint, or None if no file exists.

        Raises:
            InputError: Every existing file is corrupt.
        """
        if (content := self._load_newest_intact()) is None:
            return None
        tensors, metadata = content
        return self._migrate_tensors(tensors), metadata

    def _load_newest_intact(self) -> TensorFileContent | None:
        paths = [path for path in (self._latest_path, self._backup_path) if path.exists()]
        if len(paths) == 2:
            try:
                return load_tensors(self._latest_path)
            except InputError as error:
                logger.info(f"{error} Resuming from the previous checkpoint.")
        try:
            content = load_tensors(paths[-1]) if paths else None
        except InputError as error:
            raise InputError(f"{error} Delete {self._latest_path.parent} to train from the first step.") from error
        if len(paths) == 2:
            self._latest_path.unlink()  # otherwise the next save would make the corrupt file the backup
        return content
