"""The files that a directory export holds next to model.onnx: a copy of `ds3l_fast/standalone/`."""

from importlib.resources import files
from pathlib import Path

from ds3l_fast.core.outputs import read_file_header

PACKAGE = "ds3l_fast.standalone"
# The start of each file whose first line differed in an earlier export, which a new export may also replace.
PREVIOUS_HEADERS = {
    "decode.py": b'"""From an image file to bytes of one shape, as a person would see it.',
    "errors.py": b'"""The errors that a user can mend.',
    "files.py": b'"""Writing files so that a crash or a full disk leaves the old one whole,',
    "listing.py": b'"""Finding the image files, and their classes, in folders."""',
    "onnx_runtime.py": b'"""The one way in which ONNX Runtime is started.',
    "sort.py": b'"""Sorts images into class folders with the model.onnx beside this file.',
}


def read_sorter_files() -> dict[str, str]:
    """Return each file's text by filename. The modules import each other as top-level modules."""
    return {
        file.name: file.read_text(encoding="utf-8").replace(f"\nfrom {PACKAGE}.", "\nfrom ")
        for file in sorted(files(PACKAGE).iterdir(), key=lambda file: file.name)
        if file.name.endswith((".py", ".txt")) and file.name != "__init__.py"
    }


def is_sorter_file(text: str, path: Path) -> bool:
    """Return whether the non-empty file at `path` is a version of the sorter file with the content `text`."""
    first_line = read_file_header(path).splitlines()[0]
    if path.name in PREVIOUS_HEADERS and first_line.startswith(PREVIOUS_HEADERS[path.name]):
        return True
    return first_line == text.encode().splitlines()[0]
