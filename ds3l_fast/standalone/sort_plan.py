"""Compares an output directory with the files that a sort must create there. Images are identified by content."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ds3l_fast.standalone.manifest import PREEXISTING, ManifestEntry, read_manifest_entries

PARTIAL_FILENAME = ".copy.partial"
DigestFunction = Callable[[Sequence[Path]], list[bytes]]  # like `files.compute_file_digests`


@dataclass
class SortPlan:
    """The files that the output directory already holds. Each path is relative to it."""

    up_to_date: dict[int, ManifestEntry] = field(default_factory=dict)  # by the index of the requested entry
    outdated: list[str] = field(default_factory=list)  # created by a sort, and equal to an original of this one
    unmanaged: list[str] = field(default_factory=list)  # further files of these images, which the user owns
    unrelated: list[ManifestEntry] = field(default_factory=list)  # of images that are not part of this sort
    partial: list[str] = field(default_factory=list)  # left by a killed sort


class _ExistingFile(NamedTuple):
    path: Path  # with its directory resolved
    name: str  # relative to the output directory
    entry: ManifestEntry | None
    digest: str  # empty for a dangling link

    @property
    def mode(self) -> str:
        """`entry.made` if the file is as a sort created it, and otherwise PREEXISTING."""
        if self.entry is None or self.path.is_symlink() != (self.entry.made == "link"):
            return PREEXISTING
        return self.entry.made if self.entry.made == "link" or self.entry.digest in ("", self.digest) else PREEXISTING


def plan_sort(directory: Path, requested: Sequence[ManifestEntry], compute_digests: DigestFunction) -> SortPlan:
    """Classify the files in `directory`.

    Args:
        directory: The output directory.
        requested: An entry for each image, whose `file` is its destination directory.
        compute_digests: Hashes files.
    """
    plan = SortPlan()
    resolve_destination = cache(lambda destination: (directory / destination).resolve())
    pending: dict[tuple[str, Path], dict[str, int]] = defaultdict(dict)  # by digest and directory, then by original
    for index, entry in enumerate(requested):
        pending[entry.digest, resolve_destination(entry.file)].setdefault(entry.original, index)
    digests = {entry.digest for entry in requested} - {""}
    original_paths = {entry.original for entry in requested}
    original_filenames = {Path(entry.original).name for entry in requested}
    files = _read_existing_files(directory, requested, compute_digests, plan)
    other_batch_names = _find_identical_images(files, requested, compute_digests)
    # A file whose original is part of this sort claims that entry before an identical file can.
    for file in sorted(files, key=lambda file: not (file.entry and file.entry.original in original_paths)):
        mode, candidates = file.mode, pending.get((file.digest, file.path.parent), {})
        if file.entry and file.name in other_batch_names:
            plan.unrelated.append(file.entry)
        elif file.digest not in digests:
            if file.entry is None:
                continue
            entry, is_dangling = file.entry, mode == "link" and not file.digest
            is_requested = entry.digest in digests if entry.digest else Path(entry.original).name in original_filenames
            if is_dangling and is_requested:  # its original has moved
                plan.outdated.append(file.name)
            elif mode != "link" and entry.digest in digests:  # the user has changed the copy
                plan.unmanaged.append(file.name)
            else:
                plan.unrelated.append(entry._replace(digest=entry.digest or file.digest))
        elif (match := _select_original(file, mode, candidates, requested)) is not None:
            index = candidates.pop(match)
            name = PurePosixPath(requested[index].file, file.path.name)
            plan.up_to_date[index] = requested[index]._replace(file=str(name), made=mode)
        else:
            (plan.unmanaged if mode == PREEXISTING else plan.outdated).append(file.name)
    return plan


def _find_identical_images(
    files: Sequence[_ExistingFile], requested: Sequence[ManifestEntry], compute_digests: DigestFunction
) -> set[str]:
    """Return the names of `files` that equal a requested image, but whose own original is another, existing file."""
    digests = {entry.digest for entry in requested} - {""}
    filenames_and_digests = {(Path(entry.original).name, entry.digest) for entry in requested}
    originals = {
        file: Path(file.entry.original)
        for file in files
        if file.entry
        and file.digest in digests
        and (Path(file.entry.original).name, file.digest) not in filenames_and_digests
    }
    pairs = zip(originals, compute_digests(list(originals.values())), strict=True)
    return {file.name for file, original_digest in pairs if original_digest.hex() == file.digest}


def _select_original(
    file: _ExistingFile, mode: str, candidates: dict[str, int], requested: Sequence[ManifestEntry]
) -> str | None:
    """Return the key in `candidates`, the originals with the content and destination of `file`, that it represents."""
    previous = file.entry.original if file.entry else ""
    if not candidates:
        return None
    original = previous if previous in candidates else next(iter(candidates))
    if mode == PREEXISTING:
        return original
    # A link must point to the current path, and a copy must have the current name.
    is_current = original == previous if mode == "link" else Path(original).name == Path(previous).name
    return original if is_current and mode == requested[candidates[original]].made else None


def _read_existing_files(
    directory: Path, requested: Sequence[ManifestEntry], compute_digests: DigestFunction, plan: SortPlan
) -> list[_ExistingFile]:
    """Return the files that are in the manifest or have an original's size. Add partial copies to `plan`."""
    previous_entries = read_manifest_entries(directory)
    resolve_directory = cache(Path.resolve)

    def resolve_parent(path: Path) -> Path:
        return resolve_directory(path.parent) / path.name

    entries = {resolve_parent(directory / entry.file): entry for entry in previous_entries}
    subdirectories = {entry.file for entry in requested}
    subdirectories |= {str(PurePosixPath(entry.file).parent) for entry in previous_entries}
    names = _list_files(directory, subdirectories)
    plan.partial += [name for path, name in names.items() if path.name == PARTIAL_FILENAME]

    originals = [Path(entry.original) for entry in requested] if names else []
    sizes = set(map(_get_size, originals)) - {None}
    original_paths = {*map(resolve_parent, originals), *(path.resolve() for path in originals if path.is_symlink())}
    paths = [
        path
        for path in names
        if path.name != PARTIAL_FILENAME
        and path not in original_paths
        and (path in entries or _get_size(path) in sizes)
    ]
    return [
        _ExistingFile(path, names[path], entries.get(path), digest.hex())
        for path, digest in zip(paths, compute_digests(paths), strict=True)
    ]


def _list_files(directory: Path, subdirectories: Iterable[str]) -> dict[Path, str]:
    """Return each file's relative name by its real location. Links are followed only to `subdirectories`."""
    names: dict[Path, str] = {}
    visited: set[Path] = set()
    inner_subdirectories = (name for name in subdirectories if not Path(name).anchor and ".." not in Path(name).parts)
    for subdirectory in "", *sorted(inner_subdirectories):
        for parent, child_names, filenames in os.walk(directory / subdirectory):
            if (real_parent := Path(parent).resolve()) in visited:
                child_names.clear()
                continue
            visited.add(real_parent)
            child_names.sort()
            relative_parent = Path(parent).relative_to(directory)
            names |= {real_parent / name: (relative_parent / name).as_posix() for name in sorted(filenames)}
    return names


def _get_size(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except OSError:
        return None
