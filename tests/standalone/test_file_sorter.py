"""`sort_files` creates one file per image, and never replaces or removes a user's file."""

import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ds3l_fast import InputError
from ds3l_fast.standalone.file_sorter import FileAssignment, assign_class_directories, sort_files
from ds3l_fast.standalone.manifest import PLANNED_MANIFEST_FILENAME
from ds3l_fast.standalone.sort_plan import PARTIAL_FILENAME
from tests.support.sorted_directories import read_manifest, read_sorted_files

CLASSES = ["cat", "dog"]


@pytest.fixture
def assignments(tmp_path):
    """Four cats whose filenames collide, and one rejected image. Each file's content is its id."""
    assignments = []
    for image_id in "a/x.jpg", "b/x.jpg", "c/X.JPG", "d/x-2.jpg", "e/ood.jpg":
        (file := tmp_path / "pool" / image_id).parent.mkdir(parents=True)
        file.write_text(image_id)
        is_ood = "ood" in image_id
        assignments.append(FileAssignment(image_id, file, "cat", int(is_ood), "1" if is_ood else ""))
    return assignments


@pytest.fixture
def output_directory(tmp_path, assignments):
    """The result of sorting `assignments` into a directory that already held two files of the user's."""
    (tmp_path / "out/cat").mkdir(parents=True)
    (tmp_path / "out/cat/x.jpg").write_text("mine")
    (tmp_path / "out/cat/x-2.jpg").write_text("d/x-2.jpg")  # the user's own copy of an image
    sort_files(assignments, CLASSES, tmp_path / "out")
    return tmp_path / "out"


def reassign_to_dog(assignments):
    return [assignment._replace(prediction="dog", unseen=0, group="") for assignment in assignments]


def test_colliding_names_replace_no_file(assignments, output_directory):
    files = read_sorted_files(output_directory)
    assert sorted(files.values()) == sorted([b"mine", *(assignment.id.encode() for assignment in assignments)])
    assert len({name.casefold() for name in files}) == 6


def test_repeated_sort_changes_nothing(assignments, output_directory):
    expected = read_sorted_files(output_directory)
    assert sort_files(assignments, CLASSES, output_directory).removed_count == 0
    assert read_sorted_files(output_directory) == expected


def test_preexisting_files_are_never_removed(assignments, output_directory):
    assert sort_files(reassign_to_dog(assignments), CLASSES, output_directory).unmanaged_files == ["cat/x-2.jpg"]
    assert read_sorted_files(output_directory / "cat") == {"x.jpg": b"mine", "x-2.jpg": b"d/x-2.jpg"}


@given(st.lists(st.text("aA./\\: é_\0") | st.sampled_from(["CON", "_Unseen", "manifest.csv", "я" * 300]), unique=True))
def test_class_directories_are_valid_and_distinct(classes):
    names = list(assign_class_directories(classes).values())
    assert len({name.casefold() for name in names} - {"_unseen", "manifest.csv", "con"}) == len(classes)
    for name in names:
        assert 0 < len(name.encode()) < 255 and not set(name) & set("/\\:\0") and name == name.strip(". ")


@pytest.mark.parametrize("link", [False, True])
def test_second_sort_removes_outdated_files_and_reports_edited_ones(link, assignments, tmp_path):
    sort_files(assignments, ["cat"], directory := tmp_path / "out", link)
    (directory / "cat/x.jpg").unlink()
    (directory / "cat/x.jpg").write_text("retouched")
    result = sort_files(reassign_to_dog(assignments), CLASSES, directory, link)
    assert (result.removed_count, result.unmanaged_files) == (4, ["cat/x.jpg"]) and "cat/x.jpg" in str(result)
    assert read_sorted_files(directory / "cat") == {"x.jpg": b"retouched"}
    assert len(read_sorted_files(directory / "dog")) == 5 and not (directory / "_unseen").exists()


def test_originals_inside_output_directory_are_not_reported(assignments, tmp_path):
    assert sort_files(assignments, ["cat"], tmp_path).unmanaged_files == []
    assert len(read_sorted_files(tmp_path)) == 10


def test_second_batch_extends_manifest(assignments, tmp_path):
    sort_files(assignments[:1], ["cat"], directory := tmp_path / "out")
    assignments[0].original.unlink()  # the sorted copy is now the only one
    sort_files(assignments[1:], ["cat"], directory)
    actual = {row["id"]: (directory / row["file"]).read_text() for row in read_manifest(directory)}
    assert actual == {assignment.id: assignment.id for assignment in assignments}


@pytest.mark.parametrize("completed_count", range(5))
def test_interrupted_sort_leaves_no_orphan_file(completed_count, assignments, tmp_path, monkeypatch):
    copy_file, copies, directory = shutil.copyfile, [], tmp_path / "out"

    def copy_or_interrupt(original, temporary_path):
        if len(copies) == completed_count:
            temporary_path.write_text("half")
            raise KeyboardInterrupt
        copies.append(copy_file(original, temporary_path))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "copyfile", copy_or_interrupt)
        sort_files(assignments, ["cat"], directory)
    (directory / PARTIAL_FILENAME).write_text("half")  # as SIGKILL would leave it
    sort_files(reassign_to_dog(assignments), CLASSES, directory)
    manifest = read_manifest(directory)
    assert read_sorted_files(directory) == {row["file"]: row["id"].encode() for row in manifest} and len(manifest) == 5


def test_refilled_memory_card_keeps_first_batch(assignments, tmp_path):
    sort_files(assignments, CLASSES, directory := tmp_path / "out")
    for assignment in assignments:
        assignment.original.write_text(f"second {assignment.id}")
    result = sort_files(assignments, CLASSES, directory)
    assert (result.removed_count, result.unmanaged_files) == (0, [])
    files = read_sorted_files(directory)
    assert len(set(files.values())) == 10 and {row["file"] for row in read_manifest(directory)} == files.keys()


def test_renamed_copy_is_reported(assignments, tmp_path):
    sort_files(assignments, CLASSES, directory := tmp_path / "out")
    (directory / "cat/x.jpg").rename(directory / "_unseen/renamed.jpg")
    assert sort_files(assignments, CLASSES, directory).unmanaged_files == ["_unseen/renamed.jpg"]


@pytest.mark.parametrize("link", [False, True])
def test_linked_class_directories_do_not_grow(link, assignments, tmp_path):
    for name in "out", "album":
        (tmp_path / name).mkdir()
    for name in CLASSES:
        (tmp_path / "out" / name).symlink_to(tmp_path / "album")
    assignments[:2] = reassign_to_dog(assignments[:2])
    for _ in range(2):
        result = sort_files(assignments, CLASSES, tmp_path / "out", link)
        assert len(read_sorted_files(tmp_path / "album")) == 4 and not (result.unmanaged_files or result.removed_count)


def test_links_follow_moved_originals(assignments, tmp_path):
    sort_files(assignments, CLASSES, directory := tmp_path / "out", link=True)
    moved = [item._replace(original=item.original.rename(tmp_path / f"{n}.jpg")) for n, item in enumerate(assignments)]
    assert sort_files(moved, CLASSES, directory, link=True).removed_count == 5
    assert len(read_sorted_files(directory)) == len(list(directory.rglob("*.[jJ]*"))) == 5


@pytest.mark.parametrize(
    "edit",
    [
        lambda lines: [line.replace(",cat,", ",dog,") for line in lines],
        lambda lines: lines[:-1],
        lambda lines: [f"{line},note" for line in lines],
    ],
    ids=["cell", "deleted-row", "added-column"],
)
def test_edited_manifest_needs_overwrite_after_move(edit, assignments, output_directory, tmp_path):
    manifest = output_directory.rename(tmp_path / "moved") / "manifest.csv"
    manifest.write_text(content := "\n".join(edit(manifest.read_text().splitlines())))
    with pytest.raises(InputError, match="modified.*--overwrite"):
        sort_files(assignments, CLASSES, manifest.parent)
    assert manifest.read_text() == content
    sort_files(assignments, CLASSES, manifest.parent, overwrite=True)
    assert len(read_manifest(manifest.parent)) == 5 and len(read_sorted_files(manifest.parent)) == 6


def test_manifest_of_previous_release_is_read_and_backed_up(assignments, tmp_path):
    sort_files(assignments, CLASSES, directory := tmp_path / "out")
    manifest = directory / "manifest.csv"
    manifest.write_text(content := "\n".join(line.rsplit(",", 3)[0] for line in manifest.read_text().splitlines()))
    assert sort_files(reassign_to_dog(assignments), CLASSES, directory).removed_count == 5
    assert (directory / "manifest.previous.csv").read_text() == content


def test_sort_after_kill_following_manifest_write_succeeds(assignments, output_directory):
    shutil.copy(output_directory / "manifest.csv", output_directory / PLANNED_MANIFEST_FILENAME)
    assert sort_files(assignments, CLASSES, output_directory).removed_count == 0
    assert not (output_directory / PLANNED_MANIFEST_FILENAME).exists()


def test_concurrent_sort_is_refused(assignments, tmp_path):
    def start_second_sort(_):
        sort_files(assignments, CLASSES, tmp_path / "out")

    with pytest.raises(InputError, match="Another sort .* stale lock .*out/.sort.lock"):
        sort_files(assignments, CLASSES, tmp_path / "out", report_progress=start_second_sort)


IMAGE = st.tuples(st.sampled_from("abcd"), st.sampled_from(CLASSES))  # the content and the prediction


@given(
    st.lists(st.dictionaries(st.sampled_from(["1.jpg", "2.jpg", "3.jpg"]), IMAGE, min_size=1), min_size=2, max_size=5)
)
def test_reused_paths_never_lose_an_image(batches):
    with tempfile.TemporaryDirectory() as directory:
        root, expected_contents = Path(directory), set()
        for batch in batches:
            for name, (content, _) in batch.items():
                (root / name).write_text(content)
                expected_contents.add(content.encode())
            assignments = [FileAssignment(name, root / name, label, 0) for name, (_, label) in batch.items()]
            assert sort_files(assignments, CLASSES, root / "out").unmanaged_files == []
            files, manifest = read_sorted_files(root / "out"), read_manifest(root / "out")
            assert set(files.values()) == expected_contents and sorted(files) == sorted(row["file"] for row in manifest)
            actual = {row["id"]: (files[row["file"]].decode(), row["file"][:3]) for row in manifest[-len(batch) :]}
            assert actual == batch
