"""`OutputFile` with links, pipes, devices and concurrent changes."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ds3l_fast import InputError, predict
from ds3l_fast.core.outputs import OutputFile


def write_output(path, text):
    OutputFile(path, "text", lambda _: True).write_text(text)


def test_symbolic_link_is_followed(tmp_path):
    (link := tmp_path / "link.txt").symlink_to(target := tmp_path / "target.txt")
    for text in "created", "replaced":
        write_output(link, text)
        assert link.is_symlink() and target.read_text() == text


def test_replaced_file_keeps_permissions(tmp_path):
    write_output(path := tmp_path / "private.txt", "first")
    path.chmod(0o600)
    write_output(path, "second")
    assert path.read_text() == "second" and path.stat().st_mode & 0o777 == 0o600


def test_named_pipe_receives_predictions(photo_run, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as executor:
        received = executor.submit(pipe.read_bytes)
        predict(photo_run[1], photo_run[0] / "test", pipe)
    header, *rows = received.result().splitlines(keepends=True)
    assert pipe.is_fifo() and header == b"id,prediction,confidence,seen_score,unseen,outcome\r\n" and len(rows) == 12


def test_character_device_is_not_replaced():
    controller, terminal = os.openpty()
    write_output(device := Path(os.ttyname(terminal)), "hello")
    assert device.is_char_device() and os.read(controller, 5) == b"hello"
    os.close(controller)
    os.close(terminal)


def test_file_created_after_validation_is_not_replaced(tmp_path):
    output = OutputFile(tmp_path / "a.csv", "text", lambda _: False)
    output.path.write_text("user content")
    with pytest.raises(InputError, match="--overwrite"):
        output.write_text("new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user content"]


def test_edited_file_is_not_replaced_after_directory_rename(tmp_path):
    for name in "edited.csv", "unedited.csv":
        write_output(tmp_path / "before" / name, name)
    (tmp_path / "before/edited.csv").write_text("corrected")
    directory = (tmp_path / "before").rename(tmp_path / "after")
    write_output(directory / "unedited.csv", "new")
    with pytest.raises(InputError, match="modified"):
        write_output(directory / "edited.csv", "new")


def test_unrecorded_editable_file_is_backed_up_once(tmp_path):
    (path := tmp_path / "a.csv").write_text("corrected on another machine")
    for text in "first", "second":
        OutputFile(path, "text", lambda _: True, is_editable=True).write_text(text)
    actual = {file.name: file.read_text() for file in tmp_path.iterdir()}
    assert actual == {"a.csv": "second", "a.previous.csv": "corrected on another machine"}
