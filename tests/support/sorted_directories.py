"""Reads the output directory of a sort."""

import csv


def read_sorted_files(directory):
    """Return the content of each file under `directory`, except the manifest, by relative path."""
    files = (path for path in directory.rglob("*") if path.is_file() and path.name != "manifest.csv")
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def read_manifest(directory):
    with (directory / "manifest.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
