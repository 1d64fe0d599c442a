"""Creating and locking a run directory."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from ds3l_fast.core.file_digests import get_stat_signature
from ds3l_fast.core.formatting import quote_path
from ds3l_fast.core.settings import Settings
from ds3l_fast.runs.run import Run
from ds3l_fast.standalone.errors import InputError, TrainingInterrupted
from ds3l_fast.standalone.files import read_json, write_json
from ds3l_fast.standalone.locks import lock_path

DEFAULT_RUNS_DIRECTORY = Path("runs")
# The entries that a run writes after config.json. result.json marks a finished run, so it is written last and
# removed first.
RESULT_FILES = (
    *("result.json", "model.safetensors", "pile.safetensors", "scores.csv", "baseline.csv", "skipped.csv"),
    *("label_issues.csv", "pictures.json", "report.html", "metrics.jsonl", "checkpoints", "tensorboard"),
    *("reference.safetensors", "digests.csv"),
)
LOCK_FILE = ".lock"
PENDING_OPTIONS_FILE = ".request.json"  # holds the user's options until config.json is written


def create_run_directory(settings: Settings) -> Path:
    """Create a new directory under DEFAULT_RUNS_DIRECTORY, named after `settings` and the current time."""
    stem = f"{Path(settings.source).name}-{settings.base}-{datetime.now():%Y%m%d-%H%M%S}"
    try:
        DEFAULT_RUNS_DIRECTORY.mkdir(exist_ok=True)
    except FileExistsError as error:
        raise InputError(
            f"{DEFAULT_RUNS_DIRECTORY.absolute()} is a file or a dangling link. Remove it, or pass --out."
        ) from error
    for attempt in count(1):
        directory = DEFAULT_RUNS_DIRECTORY / (stem if attempt == 1 else f"{stem}-{attempt}")
        with suppress(FileExistsError):
            directory.mkdir()
            break
    return directory


@contextmanager
def lock_run_directory(directory: Path, allow_existing_run: bool) -> Iterator[None]:
    """Hold an exclusive lock on `directory`. On exit, remove the directory if it is empty.

    Raises:
        InputError: `directory` is locked, has unrelated files, or has a run and `allow_existing_run` is false.
    """
    try:
        with lock_path(
            directory / LOCK_FILE,
            busy_message=f"Another run is writing to {directory}. Wait for it, or choose another --out.",
            error_prefix=f"Cannot use {directory} as a run directory",
            hint="Choose another --out.",
        ):
            if _has_config(directory):
                Run(directory)  # raises if config.json belongs to another program
                if not allow_existing_run:
                    raise InputError(
                        f"{directory} already holds a run. Add --resume or --overwrite, or choose another --out."
                    )
            elif any(not entry.name.startswith(".") for entry in directory.iterdir()):
                raise InputError(f"{directory} holds files that are not a run's. Choose a new or empty --out.")
            yield
    finally:
        if not _has_config(directory):
            with suppress(OSError):
                directory.rmdir()


def read_pending_options(directory: Path) -> dict[str, Any]:
    """Return the options of a run in `directory` that was interrupted before it wrote config.json, or {}."""
    path = directory / PENDING_OPTIONS_FILE
    return read_json(path) if path.exists() and not _has_config(directory) else {}


@contextmanager
def record_pending_options(directory: Path, options: dict[str, Any]) -> Iterator[None]:
    """Save `options` in `directory` for --resume while the data is read. Remove them if they raise InputError."""
    is_first_attempt = not (directory / PENDING_OPTIONS_FILE).exists()
    if not _has_config(directory):
        write_json(directory / PENDING_OPTIONS_FILE, options)
    try:
        yield
    except InputError:
        if is_first_attempt:
            remove_entries(directory, PENDING_OPTIONS_FILE)
        raise
    finally:
        if _has_config(directory):
            remove_entries(directory, PENDING_OPTIONS_FILE)


@contextmanager
def add_resume_hint(directory: Path, is_resumed: bool) -> Iterator[None]:
    """Give a bare KeyboardInterrupt the command that resumes `directory`, unless that would resume a replaced run."""
    config = directory / "config.json"
    replaced_signature = get_stat_signature(config) if _has_config(directory) and not is_resumed else None
    try:
        yield
    except KeyboardInterrupt as interrupt:
        if interrupt.args or get_stat_signature(config) == replaced_signature:
            raise
        command = f"ds3l train --out {quote_path(directory)} --resume"
        raise TrainingInterrupted(f"Interrupted. Resume with: {command}") from None


def remove_entries(directory: Path, *names: str) -> None:
    """Delete the files and subdirectories `names` of `directory`, if they exist. Symbolic links are not followed."""
    for path in (directory / name for name in names):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def _has_config(directory: Path) -> bool:
    return (directory / "config.json").exists()
