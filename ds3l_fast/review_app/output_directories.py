"""Proposes and validates the directories that the page saves a run to and sorts into."""

import os
from itertools import count
from pathlib import Path

from ds3l_fast.api.sort import check_output_directory
from ds3l_fast.review_app.run_saver import RunOrigin
from ds3l_fast.runs.pool import find_existing_locations
from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.file_sorter import is_within_directory
from ds3l_fast.standalone.manifest import MANIFEST_FILENAME, check_manifest_replaceable


def propose_run_directory(run: RunOrigin) -> Path:
    """Return `<run>-reviewed`, numbered if that path exists."""
    stem = f"{run.path.resolve()}-reviewed"
    candidates = (Path(stem if number == 1 else f"{stem}-{number}") for number in count(1))
    return next(candidate for candidate in candidates if not candidate.exists())


def propose_sort_directory(run: RunOrigin) -> Path:
    """Return the first valid one of `<source>-sorted`, `<run>-sorted` and `~/<source name>-sorted`."""
    source = Path(run.settings.source).resolve()
    for candidate in f"{source}-sorted", f"{run.path.resolve()}-sorted":
        try:
            return parse_sort_directory(candidate, run)
        except InputError:
            continue
    return Path.home() / f"{source.name}-sorted"


def parse_run_directory(text: str) -> Path:
    """Return `text` as an absolute path. Raise InputError if a new run cannot be written there."""
    directory = _parse_writable_directory(text)
    if (directory / "config.json").exists():
        raise InputError(f"{directory} already contains a run. Choose another directory.")
    return directory


def parse_sort_directory(text: str, run: RunOrigin) -> Path:
    """Return `text` as an absolute path. Raise InputError if the pool of `run` cannot be sorted into it."""
    directory = _parse_writable_directory(text)
    subset_directories = [location.directory for location in find_existing_locations(run.settings).values()]
    for source in Path(run.settings.source), *filter(None, subset_directories):
        if is_within_directory(directory, source):
            raise InputError(f"{directory} is inside the source {source}. Choose a directory outside it.")
    check_output_directory(directory, run.classes, run.settings)
    try:
        check_manifest_replaceable(directory)
    except InputError as error:
        raise InputError(
            f"{directory} has a {MANIFEST_FILENAME} that was edited, or that ds3l did not write. "
            "Move that file, or choose another directory."
        ) from error
    return directory


def _parse_writable_directory(text: str) -> Path:
    if not text.strip() or not text.isprintable():
        raise InputError(f"Enter a directory name, not {text!r}.")
    directory = Path(os.path.abspath(os.path.expanduser(text.strip())))  # noqa: PTH100, PTH111 (never raises)
    ancestor = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    if not ancestor.is_dir():
        raise InputError(f"{ancestor} is not a directory. Choose another name.")
    if not os.access(ancestor, os.W_OK | os.X_OK):
        raise InputError(f"{ancestor} is read-only. Choose another directory.")
    return directory
