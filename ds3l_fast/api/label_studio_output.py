"""The output of `suggest` and `predict` for Label Studio: a file of tasks, and its labeling interface."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from ds3l_fast.core.logging import logger
from ds3l_fast.core.outputs import OutputFile, read_file_header
from ds3l_fast.labels import label_studio
from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.files import is_stream

LABEL_STUDIO_FORMAT = "label-studio"


def is_label_studio_format(format: str | None) -> bool:
    """Return whether `format` requests Label Studio tasks. Raise InputError unless it is that or None."""
    if format not in (None, LABEL_STUDIO_FORMAT):
        raise InputError(f"format must be {LABEL_STUDIO_FORMAT!r} or omitted, got {format!r}.")
    return format is not None


class LabelStudioOutput:
    """Validates `out`, a .json file for the tasks, and the .xml file of the same name for the interface."""

    def __init__(self, out: str | Path | None, overwrite: bool) -> None:
        if out is None or not label_studio.is_json_table(Path(out)) or is_stream(Path(out)):
            raise InputError(f"--format {LABEL_STUDIO_FORMAT} requires --out with a .json file, got {out}.")
        self._tasks_file = OutputFile(out, "Label Studio tasks", _is_task_file, overwrite)
        self._config_file = OutputFile(Path(out).with_suffix(".xml"), "a labeling interface", _is_config, overwrite)

    def write_tasks(self, tasks: Iterable[label_studio.Task], classes: Sequence[str], paths: Iterable[Path]) -> int:
        """Write `tasks`, whose images are under the files and directories `paths`, and return their number."""
        directories = [path if path.is_dir() else path.parent for path in map(Path, map(os.path.abspath, paths))]
        directory = Path(os.path.commonpath(directories or [Path.cwd()]))
        document_root = label_studio.find_document_root(directory)
        with self._tasks_file.write_atomically() as temporary_path, temporary_path.open("w", encoding="utf-8") as file:
            task_count = label_studio.write_tasks(file, tasks, document_root)
        self._config_file.write_text(label_studio.format_labeling_config(classes))
        logger.info(
            f"In Label Studio, use {self._config_file.path} as the labeling interface and {directory} as a local "
            f"storage, with {label_studio.DOCUMENT_ROOT_VARIABLE}={document_root}."
        )
        return task_count


def _is_task_file(path: Path) -> bool:
    """An export from Label Studio has ids and annotations before the data, and so does not match."""
    return read_file_header(path).split()[:2] == [b"[", b'{"data":']


def _is_config(path: Path) -> bool:
    return f"<!-- {label_studio.MODEL_VERSION} -->".encode() in read_file_header(path)
