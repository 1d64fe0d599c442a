"""Records random samples in a label history, so that `audit` can tell which rows were trained on after the draw."""

from collections.abc import Collection, Iterable
from pathlib import Path

from ds3l_fast.labels.history_file import HistoryFile, HistoryRecord


def record_sample(table: Path, sample: dict[str, str]) -> None:
    """Append `sample` to the history of `table`. It maps ids, in the order drawn, to their training labels or ""."""
    file, record = HistoryFile(table), HistoryRecord("sample", sample)
    with file.lock():
        if record not in file.read_new_records():
            file.append_record(record)


def find_sample(tables: Iterable[Path], sheet_ids: Collection[str]) -> dict[str, str] | None:
    """Return the sample in the histories of `tables` that a sheet with the images `sheet_ids` came from.

    A sheet may omit the end of its sample, and up to half of the rows before that. The sample with the fewest such
    gaps is returned, and among equals the earliest.
    """
    best_sample, best_length = None, 2 * len(sheet_ids) + 1
    for event, sample in (record for table in tables for record in HistoryFile(table).read_new_records()):
        if event == "sample" and all(image_id in sample for image_id in sheet_ids):
            prefix_length = max(index for index, image_id in enumerate(sample, 1) if image_id in sheet_ids)
            if prefix_length < best_length:
                best_sample, best_length = sample, prefix_length
    return best_sample
