"""Copies or symlinks images into class directories, and records the created files in a manifest.

No file is ever replaced. A file is removed only if the manifest says that a sort created it, and its original has the
same content.
"""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.filenames import FilenameAllocator, fold_filename, sanitize_filename
from ds3l_fast.standalone.files import compute_file_digests
from ds3l_fast.standalone.listing import UNSEEN_LABEL
from ds3l_fast.standalone.locks import lock_path
from ds3l_fast.standalone.manifest import (
    MANIFEST_FILENAME,
    PLANNED_MANIFEST_FILENAME,
    ManifestEntry,
    check_manifest_replaceable,
    is_legacy_manifest,
    write_manifest,
)
from ds3l_fast.standalone.sort_plan import PARTIAL_FILENAME, DigestFunction, SortPlan, plan_sort

LOCK_FILENAME = ".sort.lock"
LEGACY_MANIFEST_BACKUP = "manifest.previous.csv"
REVIEW_DIRECTORY = "_review"


class FileAssignment(NamedTuple):
    """The prediction that determines an image's destination."""

    id: str
    original: Path  # absolute
    prediction: str
    unseen: int
    group: str = ""
    confidence: float = 1.0
    needs_review: bool = False


class SortResult(NamedTuple):
    """The result of `sort`.

    Attributes:
        output_directory: The directory that was sorted into.
        filed: The number of images under a class.
        set_aside: The number of rejected images, under `_unseen/`.
        removed_count: The number of outdated files of a previous sort that were removed.
        unmanaged_files: Further files of these images that the user moved, added or changed. They are left as they are.
        review_count: The number of images under `_review/`.
    """

    output_directory: Path
    filed: int
    set_aside: int
    removed_count: int
    unmanaged_files: list[str]
    review_count: int = 0

    def __str__(self) -> str:
        counts = f"{self.filed:,} under a class, {self.set_aside:,} under {UNSEEN_LABEL}"
        if self.review_count:
            counts += f", {self.review_count:,} under {REVIEW_DIRECTORY}"
        lines = [f"Sorted into {self.output_directory}: {counts}."]
        if self.removed_count:
            lines.append(f"Outdated files of a previous sort that were removed: {self.removed_count:,}.")
        if self.unmanaged_files:
            lines.append(
                f"Kept {len(self.unmanaged_files):,} that you moved, added or changed, so those images appear twice: "
                + ", ".join(self.unmanaged_files[:5])
            )
        return "\n".join(lines)


def sort_files(
    assignments: Sequence[FileAssignment],
    classes: Sequence[str],
    output_directory: Path,
    link: bool = False,
    *,
    overwrite: bool = False,
    compute_digests: DigestFunction = compute_file_digests,
    report_progress: Callable[[int], None] = lambda _: None,
) -> SortResult:
    """Create a file for each image in its destination directory, and remove a previous sort's outdated files.

    Args:
        assignments: The images.
        classes: All class names, which determine the directory names.
        output_directory: The parent of the class directories.
        link: Make symbolic links instead of copies.
        overwrite: Replace a manifest that was edited.
        compute_digests: Hashes files.
        report_progress: Called with the number of files created so far.

    Raises:
        InputError: Another sort is writing to `output_directory`, or its manifest must not be replaced.
    """
    class_directories = assign_class_directories(classes)
    destinations = {assignment: _get_destination(assignment, class_directories) for assignment in assignments}
    for path in {output_directory / parent for leaf in set(destinations.values()) for parent in (leaf, *leaf.parents)}:
        if os.path.lexists(path) and not path.is_dir():
            raise InputError(f"{path} is a file or a dangling link, but must be a directory. Choose another --out.")
    with lock_path(
        output_directory / LOCK_FILENAME,
        busy_message=f"Another sort is writing to {output_directory}. Wait for it, or choose another --out.",
        error_prefix=f"Cannot sort into {output_directory}",
        hint="Choose another --out.",
    ):
        if not overwrite:
            check_manifest_replaceable(output_directory)
        digests = compute_digests([assignment.original for assignment in destinations])
        requested = [
            _make_entry(assignment, destination, link, digest)
            for (assignment, destination), digest in zip(destinations.items(), digests, strict=True)
        ]
        plan = plan_sort(output_directory, requested, compute_digests)
        _apply_plan(output_directory, requested, plan, overwrite, report_progress)

    review_count = sum(assignment.needs_review for assignment in destinations)
    rejected_count = sum(bool(assignment.unseen) for assignment in destinations if not assignment.needs_review)
    accepted_count = len(destinations) - rejected_count - review_count
    return SortResult(
        output_directory, accepted_count, rejected_count, len(plan.outdated), plan.unmanaged, review_count
    )


def assign_class_directories(classes: Sequence[str]) -> dict[str, str]:
    """Return a distinct directory name for each of `classes`. A name that needs no sanitizing has priority."""
    used_names, directories = {UNSEEN_LABEL, REVIEW_DIRECTORY, MANIFEST_FILENAME}, {}
    for name in sorted(classes, key=lambda name: (sanitize_filename(name) != name, name)):
        candidates = (sanitize_filename(name) + (f"-{number}" if number > 1 else "") for number in count(1))
        directories[name] = next(candidate for candidate in candidates if fold_filename(candidate) not in used_names)
        used_names.add(fold_filename(directories[name]))
    return directories


def exclude_output_directory(output_directory: Path, input_paths: Sequence[str], files: Iterable[str]) -> Iterator[str]:
    """Filter out the `files` in `output_directory`, which `input_paths` can contain, as with `. --out sorted`."""
    for path in input_paths:
        if is_within_directory(Path(path), output_directory):
            raise InputError(f"{path} is inside the output directory {output_directory}. Choose another --out.")
    return (file for file in files if not is_within_directory(Path(file).parent, output_directory))


def is_within_directory(path: Path, directory: Path) -> bool:
    return path.resolve().is_relative_to(directory.resolve())


def _get_destination(assignment: FileAssignment, class_directories: dict[str, str]) -> PurePosixPath:
    if assignment.needs_review:
        return PurePosixPath(REVIEW_DIRECTORY)
    if assignment.unseen:
        return PurePosixPath(UNSEEN_LABEL, assignment.group and sanitize_filename(assignment.group))
    return PurePosixPath(class_directories[assignment.prediction])


def _apply_plan(
    directory: Path,
    requested: Sequence[ManifestEntry],
    plan: SortPlan,
    overwrite: bool,
    report_progress: Callable[[int], None],
) -> None:
    """The planned manifest is written before any new file, so a sort that follows a kill recognizes those files."""
    _remove_files(directory, plan.outdated + plan.partial)
    allocator = FilenameAllocator(directory)
    new_entries = {
        index: entry._replace(file=allocator.allocate_path(PurePosixPath(entry.file), Path(entry.original).name))
        for index, entry in enumerate(requested)
        if index not in plan.up_to_date
    }
    entries = [entry for _, entry in sorted((plan.up_to_date | new_entries).items())]
    write_manifest(directory / PLANNED_MANIFEST_FILENAME, plan.unrelated + entries)
    for created_count, entry in enumerate(new_entries.values()):
        report_progress(created_count)
        _create_file(directory, entry)
    if not overwrite:
        check_manifest_replaceable(directory)  # it may have been edited during the sort
    if is_legacy_manifest(manifest := directory / MANIFEST_FILENAME):  # it has no checksums, and so may hold edits
        shutil.copyfile(manifest, directory / allocator.allocate_path(PurePosixPath(), LEGACY_MANIFEST_BACKUP))
    write_manifest(manifest, plan.unrelated + entries)
    (directory / PLANNED_MANIFEST_FILENAME).unlink()


def _remove_files(directory: Path, files: list[str]) -> None:
    """Also removes the subdirectories that become empty."""
    for file in files:
        (directory / file).unlink()
    for leaf in {PurePosixPath(file).parent for file in files}:
        with suppress(OSError):  # not empty
            for subdirectory in (leaf, *leaf.parents[:-1]):
                (directory / subdirectory).rmdir()


def _create_file(directory: Path, entry: ManifestEntry) -> None:
    """A copy is renamed to its final name only once it is complete."""
    path = directory / entry.file
    temporary_path = path.with_name(PARTIAL_FILENAME)  # a class directory can be a link to another file system
    path.parent.mkdir(parents=True, exist_ok=True)
    if entry.made == "link":
        try:
            path.symlink_to(entry.original)
        except OSError as error:
            raise InputError(f"Cannot create the link {path}: {error.strerror}. Sort without --link.") from error
        return
    try:
        shutil.copyfile(entry.original, temporary_path)
        with suppress(OSError):  # some file systems store neither times nor permissions
            shutil.copystat(entry.original, temporary_path)
        if os.path.lexists(path):
            raise InputError(f"{path} appeared during the sort, and was not replaced. Sort again.")
        temporary_path.rename(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _make_entry(assignment: FileAssignment, destination: PurePosixPath, link: bool, digest: bytes) -> ManifestEntry:
    return ManifestEntry(
        id=assignment.id,
        file=str(destination),
        prediction=assignment.prediction,
        unseen=str(assignment.unseen),
        group=assignment.group,
        original=str(assignment.original),
        made="link" if link else "copy",
        confidence=str(assignment.confidence),
        digest=digest.hex(),
    )
