"""Locates a run's pool images by content, using the digests in digests.csv. This module does not import torch."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ds3l_fast.core.file_digests import get_file_digests
from ds3l_fast.core.settings import BUILTIN_DATASETS, TENSOR_SOURCE, Settings
from ds3l_fast.labels.path_matching import get_relative_id
from ds3l_fast.runs import pool
from ds3l_fast.runs.run import Run
from ds3l_fast.standalone.files import write_csv
from ds3l_fast.standalone.listing import iter_image_files

DIGESTS_FILE = "digests.csv"


class PoolFile(NamedTuple):
    id: str  # its current path, relative to the source directory
    path: Path
    row: dict[str, Any]  # of scores.csv
    is_verified: bool  # whether `row` is known to describe the current content of `path`


def write_pool_digests(run_directory: Path, settings: Settings, pool_ids: Iterable[str]) -> None:
    """Record the content digest of each pool file, if `settings.source` is a directory."""
    if settings.source not in (*BUILTIN_DATASETS, TENSOR_SOURCE):
        ids = list(pool_ids)
        digests = get_file_digests([_get_path(settings, image_id) for image_id in ids])
        write_csv(run_directory / DIGESTS_FILE, ("id", "digest"), zip(ids, map(bytes.hex, digests), strict=True))


def locate_pool_files(run: Run, settings: Settings) -> tuple[list[PoolFile], list[str]]:
    """Match the rows of scores.csv with the files that now have their content.

    Args:
        run: A finished run on image files.
        settings: The run's settings, with the current location of its source.

    Returns:
        The files, including those whose content has changed, and the ids of the images that are missing.
    """
    scores = run.scores()
    ids = pool.get_pool_ids(run, scores)
    files = [PoolFile(id, _get_path(settings, id), row, True) for id, row in zip(ids, scores, strict=True)]
    if not (run.path / DIGESTS_FILE).exists():
        return _verify_by_timestamps(run, files)
    saved_digests = {row["id"]: bytes.fromhex(row["digest"]) for row in run.scores(DIGESTS_FILE)}
    rows_by_digest = {digest: row for row in scores if (digest := saved_digests.get(row["id"]))}
    digests = get_file_digests([file.path for file in files])
    located = [
        file
        if digest == saved_digests.get(file.row["id"])
        else file._replace(row=rows_by_digest.get(digest, file.row), is_verified=digest in rows_by_digest)
        for file, digest in zip(files, digests, strict=True)
        if digest
    ]
    found_digests = set(digests) - {b""}
    if lost_digests := rows_by_digest.keys() - found_digests:
        other_paths = _list_other_images(settings, {file.path for file in files})
        for path, digest in zip(other_paths, get_file_digests(other_paths), strict=True):
            if digest in lost_digests:
                found_digests.add(digest)
                located.append(
                    PoolFile(get_relative_id(path, Path(settings.source)), path, rows_by_digest[digest], True)
                )
    absent_files = (file for file, digest in zip(files, digests, strict=True) if not digest)
    return located, [file.id for file in absent_files if saved_digests.get(file.row["id"]) not in found_digests]


def _verify_by_timestamps(run: Run, files: list[PoolFile]) -> tuple[list[PoolFile], list[str]]:
    """For a run that predates DIGESTS_FILE. Renaming a file changes its ctime."""
    result_stat = (run.path / "result.json").stat()
    located, missing_ids = [], []
    for file in files:
        if file.path.is_file():
            stat = file.path.stat()
            is_unchanged = stat.st_mtime <= result_stat.st_mtime and stat.st_ctime <= result_stat.st_ctime
            located.append(file._replace(is_verified=is_unchanged))
        else:
            missing_ids.append(file.id)
    return located, missing_ids


def _list_other_images(settings: Settings, known_paths: set[Path]) -> list[Path]:
    location = pool.find_existing_locations(settings).get("unlabeled")
    directory = location.directory if location else None
    return [path for path in iter_image_files(directory) if path not in known_paths] if directory else []


def _get_path(settings: Settings, image_id: str) -> Path:
    return Path(os.path.normpath(Path(settings.source, image_id)))
