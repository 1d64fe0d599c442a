"""Labeled suggestion sheets for the images of `make_photos`."""

import csv

from tests.support.images import CLASS_COLORS


def get_true_label(path):
    return list(CLASS_COLORS)[int(path.split("/")[1][-1])] if "deep" in path else "yellow"


def fill_sheet(file, rows, get_label=get_true_label, column_count=4, delimiter=","):
    """Write the suggestions `rows` to `file` as a spreadsheet program would, labeled by `get_label(path)`."""
    lines = [("path", "label", "guess", "reason"), *(row._replace(label=get_label(row.path)) for row in rows)]
    with file.open("w", encoding="utf-8-sig", newline="") as stream:
        csv.writer(stream, delimiter=delimiter).writerows(line[:column_count] for line in lines)
    return file
