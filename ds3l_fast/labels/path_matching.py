"""Resolves the paths in a label table to files. A path is accepted only if exactly one file matches it."""

import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from ds3l_fast.core.logging import logger
from ds3l_fast.labels.label_values import KEEP_CLASSES_HINT
from ds3l_fast.labels.table_parser import LabelRow, format_line, read_unresolved_rows, resolve_row_labels
from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.filenames import fold_filename
from ds3l_fast.standalone.listing import is_image_name, iter_image_files, list_top_level_images

LABEL_STUDIO_UPLOAD = re.compile(r"(?:.*[/=])?upload/(?:\d+/)?[0-9a-f]{8}-([^/]+)")
LABEL_STUDIO_LOCAL = re.compile(r"(?:.*/)?data/local-files/?\?d=(.+)")
ABSOLUTE_PATH_OR_URL = re.compile(r"/|[A-Za-z]:/|\w+://")


class PathIndex:
    """Looks up `paths`, which have forward slashes, by the abbreviated forms that people and tools write."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths_by_key: dict[str, list[str]] = defaultdict(list)
        for path in paths:
            self._paths_by_key[_make_lookup_key(path.rpartition("/")[2])].append(path)

    def find_matches(self, query: str) -> list[str]:
        """Return the best matches for `query`. Its directories must match too, unless they are another machine's."""
        if local := LABEL_STUDIO_LOCAL.fullmatch(query):
            return self._match_path(_decode_url(local[1]), is_remote=True)
        if upload := LABEL_STUDIO_UPLOAD.fullmatch(_decode_url(query)):
            # A copy of Label Studio's own media directory has the names with their prefixes.
            stored_name = upload[0].rpartition("/")[2]
            return self._match_path(stored_name) or self._match_path(upload[1], is_upload=True)
        if "://" in query:
            query = _decode_url(query.partition("?")[0])
        return self._match_path(query, bool(ABSOLUTE_PATH_OR_URL.match(query)) and not Path(query).parent.is_dir())

    def _match_path(self, query: str, is_remote: bool = False, is_upload: bool = False) -> list[str]:
        *query_directories, query_name = posixpath.normpath(fold_filename(query)).split("/")
        matches_by_rank: dict[tuple[int, int], list[str]] = defaultdict(list)
        for path in self._paths_by_key.get(_make_lookup_key(query_name), ()):
            *directories, name = fold_filename(path).split("/")
            common_depth = len(os.path.commonprefix([query_directories[::-1], directories[::-1]]))
            directories_match = is_remote or common_depth == min(len(query_directories), len(directories))
            if directories_match and (score := _score_name_match(query_name, name, is_upload)):
                matches_by_rank[common_depth, score].append(path)
        return matches_by_rank[max(matches_by_rank)] if matches_by_rank else []


class PathResolver:
    """Resolves paths to the images under `root`, and under `subset_directories`, which may be outside it.

    Tables are read with `known_classes`, the class names whose spelling is certain.
    """

    def __init__(
        self, root: Path, subset_directories: Iterable[Path] = (), known_classes: Collection[str] = ()
    ) -> None:
        self.known_classes = known_classes
        self.root, self._directories = root, [root, *subset_directories]
        self._resolved_directories: dict[Path, Path] = {}

    def get_canonical_path(self, file: Path) -> Path:
        """Return `file` with the symbolic links among its directories resolved."""
        if (directory := file.parent) not in self._resolved_directories:
            self._resolved_directories[directory] = directory.resolve()
        return self._resolved_directories[directory] / file.name

    def make_matcher(self, table: Path, subset_directory: Path | None = None) -> Callable[[str], list[str]]:
        """Return a function from a path in `table` to its best matches. Bare names prefer `subset_directory`."""
        sibling_index = PathIndex(file.name for file in list_top_level_images(table.parent))
        subset_files = list_top_level_images(subset_directory) if subset_directory else []
        subset_index = PathIndex(file.name for file in subset_files)

        def iter_match_lists(query: str) -> Iterator[list[str]]:
            """From the strictest interpretation of `query` to the loosest."""
            for base in (table.parent, self.root, Path.cwd()) if is_image_name(query) else ():
                yield [str(base / query)] if os.path.isfile(base / query) else []  # noqa: PTH113 (never raises)
            if subset_directory and "/" not in query:
                yield [str(subset_directory / name) for name in subset_index.find_matches(query)]
            yield [str(self.root / path) for path in self._index.find_matches(query)]
            yield [str(table.parent / name) for name in sibling_index.find_matches(query)]

        return lambda query: next(filter(None, iter_match_lists(query.replace("\\", "/"))), [])

    def read_labels(self, table: Path, subset_directory: Path | None = None) -> dict[Path, str]:
        """Return the label of each file that `table` labels. `subset_directory` is passed to `make_matcher`."""
        find_matches = self.make_matcher(table, subset_directory)
        first_rows: dict[Path, tuple[Path, LabelRow]] = {}
        unresolved_rows = read_unresolved_rows(table, lambda cell: bool(find_matches(cell)))
        rows = resolve_row_labels(table, unresolved_rows, self.known_classes)
        _warn_about_placeholders(table, unresolved_rows, rows)
        for row in rows:
            location = f"{table}, {format_line(table, row.line)}"
            if not row.label:
                if is_image_name(row.path) or find_matches(row.path):
                    continue
                raise InputError(f"{location}: {row.path!r} is not the name of an image. Fix or remove the line.")
            match = get_unique_match(table, row, find_matches(row.path))
            if match is None:
                raise InputError(f"{location}: no image in {self.root} matches {row.path!r}. Fix or remove the line.")
            file = Path(os.path.normpath(match))
            _, first_row = first_rows.setdefault(self.get_canonical_path(file), (file, row))
            check_labels_agree(table, first_row, row)
        return {file: row.label for file, row in first_rows.values()}

    @cached_property
    def _index(self) -> PathIndex:
        visited: set[Path] = set()
        files = (file for directory in self._directories for file in iter_image_files(directory, visited))
        return PathIndex(get_relative_id(file, self.root) for file in files)


def get_unique_match(table: Path, row: LabelRow, matches: Sequence[str]) -> str | None:
    """Return the only one of `matches` for `row` of `table`, or None. Raise InputError if there are several."""
    if len(matches) > 1:
        raise InputError(
            f"{table}, {format_line(table, row.line)}: {row.path} matches {len(matches):,} files, such as "
            f"{matches[0]} and {matches[1]}. Write more of its path."
        )
    return matches[0] if matches else None


def check_labels_agree(table: Path, first_row: LabelRow, row: LabelRow) -> None:
    """Raise InputError if `first_row` and `row` of `table`, which refer to one image, have different labels."""
    if first_row.label != row.label:
        raise InputError(
            f"{table}, {format_line(table, row.line)}: {row.path} is labeled both {row.label!r} and, "
            f"on {format_line(table, first_row.line)}, {first_row.label!r}. Keep one."
        )


def get_relative_id(file: Path, root: Path) -> str:
    """Return the image id of `file`: its path relative to `root`, with forward slashes."""
    path, prefix = str(file), f"{root}{os.sep}"
    return (path.removeprefix(prefix) if path.startswith(prefix) else os.path.relpath(path, root)).replace(os.sep, "/")


def _warn_about_placeholders(table: Path, unresolved_rows: list[LabelRow], rows: list[LabelRow]) -> None:
    pairs = zip(unresolved_rows, rows, strict=True)
    if counts := Counter(unresolved.label for unresolved, row in pairs if unresolved.label and not row.label):
        logger.warning(
            f"Rows of {table.name} with {' or '.join(map(repr, counts))} count as not labeled: {counts.total():,}. "
            f"{KEEP_CLASSES_HINT} {','.join(counts)!r}."
        )


def _decode_url(text: str) -> str:
    """Decode the percent escapes in `text`, and convert Windows separators (`%5C`) to slashes."""
    return unquote(text, errors="surrogateescape").replace("\\", "/")


def _strip_image_suffix(name: str) -> str:
    return name.rpartition(".")[0] if is_image_name(name) else name


def _make_upload_name(name: str) -> str:
    """Return the name that Label Studio gives an uploaded file."""
    return re.sub(r"[^-\w.]", "", name.replace(" ", "_"))


def _make_lookup_key(name: str) -> str:
    """Return a key that is equal for any two names with a positive `_score_name_match`."""
    return _make_upload_name(_strip_image_suffix(fold_filename(name))).lstrip("0")


def _score_name_match(query: str, name: str, is_upload: bool) -> int:
    """Return 3 for the full name, 2 for its stem, 1 for the stem without leading zeros, and otherwise 0."""
    if query == (_make_upload_name(name) if is_upload else name):
        return 3
    if query == _strip_image_suffix(name):
        return 2
    return int(query.isdecimal() and query == _strip_image_suffix(name).lstrip("0"))  # spreadsheets drop the zeros
