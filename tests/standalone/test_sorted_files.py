"""A sort's output is skipped by filename and content, and the skip is logged."""

import shutil

import pytest

from ds3l_fast.standalone.file_sorter import FileAssignment, sort_files
from ds3l_fast.standalone.listing import iter_image_files


@pytest.mark.parametrize("has_originals", [True, False])
@pytest.mark.parametrize("link", [True, False])
def test_sorted_files_are_skipped_and_unrelated_files_are_listed(tmp_path, link, has_originals):
    (card := tmp_path / "card").mkdir()
    assignments = [FileAssignment(name, card / f"{name}.jpg", name, 0) for name in ("cat", "dog")]
    for assignment in assignments:
        assignment.original.write_text(assignment.id)
    sort_files(assignments, ["cat", "dog"], output_directory := tmp_path / "pool/sorted", link)
    (output_directory / "cat/cat.jpg").rename(output_directory / "dog/cat.jpg")
    (unrelated_file := output_directory / "cat/cat.jpg").write_text("another photo")
    if not has_originals:
        shutil.rmtree(card)
    messages = []
    assert list(iter_image_files(tmp_path / "pool", log=messages.append)) == [unrelated_file]
    assert len(messages) == 1 and f"{output_directory} " in messages[0] and ": 2." in messages[0]
