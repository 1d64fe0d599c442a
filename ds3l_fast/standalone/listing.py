"""Lists the image files in directories, and normalizes class names."""

import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.manifest import MANIFEST_FILENAME
from ds3l_fast.standalone.sorted_files import SortedFiles

# Includes formats that cannot be decoded, so that such files are reported instead of silently ignored.
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".pgm", ".ppm"),
    *(".heic", ".heif", ".hif", ".avif", ".jxl", ".jp2", ".dng", ".cr2", ".nef", ".arw"),
}
SYSTEM_DIRECTORIES = {"__macosx", "$recycle.bin", "system volume information", "@eadir", "lost+found"}
UNSEEN_LABEL = "_unseen"  # the label of an image that belongs to none of the classes
type LogFunction = Callable[[str], object]


def is_image_name(name: str) -> bool:
    return f".{name.rpartition('.')[2]}".lower() in IMAGE_SUFFIXES and "." in name


def normalize_class_name(text: str) -> str:
    """Return `text` stripped and in Unicode NFC, because macOS stores accented letters decomposed."""
    name = unicodedata.normalize("NFC", text.strip())
    return UNSEEN_LABEL if name.lower() == UNSEEN_LABEL else name


def check_label_spellings(labels: Iterable[str], location: str) -> None:
    """Raise InputError, naming `location`, if `labels` differ only in case or spacing or misspell UNSEEN_LABEL.

    `cat` and `Cat` are more likely a typo than two classes. Single letters are exempt: they can be real classes.
    """
    spellings: dict[str, str] = {}
    for label in sorted({label for label in labels if len(label) > 1}):
        key = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
        if key.lstrip("_") == UNSEEN_LABEL.lstrip("_") and label != UNSEEN_LABEL:
            raise InputError(
                f"{label!r} is a label in {location}. Write {UNSEEN_LABEL} for none of the classes, or rename it."
            )
        if (other := spellings.setdefault(key, label)) != label:
            raise InputError(f"{other!r} and {label!r} are both labels in {location}. Spell them alike, or rename one.")


def iter_image_files(
    directory: Path, visited: set[Path] | None = None, log: LogFunction | None = None
) -> Iterator[Path]:
    """Yield the images under `directory` recursively, sorted by name at each level.

    Symbolic links are followed. `visited` collects resolved directories, so that each is listed once. The files that a
    sort created in an output directory below `directory` are omitted, and `log` gets a message for each such directory.
    """
    skipped_counts: Counter[Path] = Counter()
    for file, sorted_files in _walk_image_files(directory, set() if visited is None else visited, None, None):
        if sorted_files and file in sorted_files:
            skipped_counts[sorted_files.directory] += 1
        else:
            yield file
    if log:
        for output_directory, count in skipped_counts.items():
            log(
                f"Images in {output_directory} that are skipped because a sort created them: {count:,}. To read them, "
                f"name that directory itself, or move its {MANIFEST_FILENAME} elsewhere."
            )


def _walk_image_files(
    directory: Path, visited: set[Path], own_files: SortedFiles | None, enclosing_files: SortedFiles | None
) -> Iterator[tuple[Path, SortedFiles | None]]:
    """Yield each image, and the sort output that it lies in. `own_files` is that of the manifest in `directory`."""
    if (resolved := directory.resolve()) in visited:
        return
    visited.add(resolved)
    for entry in _list_visible_entries(directory):
        path = directory / entry.name
        if entry.is_dir():
            sorted_files = own_files if own_files and entry.name in own_files.class_directories else enclosing_files
            yield from _walk_image_files(path, visited, SortedFiles(path), sorted_files)
        elif is_image_name(entry.name) and (entry.is_file() or entry.is_symlink()):
            yield path, enclosing_files


def list_subdirectories(directory: Path) -> list[Path]:
    return [directory / entry.name for entry in _list_visible_entries(directory) if entry.is_dir()]


def list_top_level_images(directory: Path) -> list[Path]:
    entries = _list_visible_entries(directory)
    return [directory / entry.name for entry in entries if is_image_name(entry.name) and not entry.is_dir()]


def validate_input_paths(paths: str | Path | Iterable[str | Path]) -> list[str]:
    """Return `paths` as strings, exactly as written, or raise InputError if one does not exist."""
    input_paths = [str(paths)] if isinstance(paths, (str, Path)) else [str(path) for path in paths]
    if missing := [path for path in input_paths if not Path(path).exists()]:
        raise InputError(f"There is no file or directory {missing[0]}.")
    return input_paths


def expand_input_paths(input_paths: Iterable[str], log: LogFunction | None = None) -> Iterator[str]:
    """Yield each file in `input_paths`, and each directory's images, prefixed with that directory as written."""
    for path in input_paths:
        if Path(path).is_dir():
            for file in iter_image_files(Path(path), log=log):
                yield f"{path.rstrip('/')}/{file.relative_to(path).as_posix()}"
        else:
            yield path


def _list_visible_entries(directory: Path) -> list[os.DirEntry]:
    try:
        with os.scandir(directory) as entries:
            visible = [
                entry
                for entry in entries
                if not entry.name.startswith(".") and entry.name.lower() not in SYSTEM_DIRECTORIES
            ]
    except OSError as error:
        raise InputError(f"Cannot list the directory {directory}: {error.strerror}.") from error
    return sorted(visible, key=lambda entry: entry.name)
