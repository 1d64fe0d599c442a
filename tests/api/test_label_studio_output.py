"""`suggest` and `predict` write Label Studio tasks, whose export is read back as labels."""

import json
from dataclasses import replace
from urllib.parse import unquote
from xml.etree import ElementTree

import pytest

from ds3l_fast import InputError, Run, predict, suggest
from ds3l_fast.labels.label_studio import DOCUMENT_ROOT_VARIABLE
from ds3l_fast.labels.path_matching import PathResolver


def annotate_as_predicted(path):
    tasks = json.loads(path.read_text())
    path.write_text(json.dumps([{"id": 1, "annotations": task["predictions"], **task} for task in tasks], indent=1))


def test_suggested_tasks_round_trip(photo_run, tmp_path):
    (root, run), path = photo_run, tmp_path / "tasks.json"
    suggest(run, 3, path, format="label-studio", quiet=True)
    rows = suggest(run, 9, path, format="label-studio", quiet=True)
    choices = ElementTree.parse(tmp_path / "tasks.xml").iter("Choice")
    assert [choice.get("value") for choice in choices] == [*run.config["classes"], "_unseen"]
    assert PathResolver(root).read_labels(path) == {}  # a prediction is not a label
    annotate_as_predicted(path)
    assert PathResolver(root).read_labels(path) == {root / row.path: row.guess for row in rows}
    with pytest.raises(InputError, match="--overwrite"):
        suggest(run, 9, path, format="label-studio")


def test_predicted_tasks_are_relative_to_document_root(photo_run, tmp_path, monkeypatch):
    root, run = photo_run
    monkeypatch.setenv(DOCUMENT_ROOT_VARIABLE, str(root))
    (row,) = predict(run, file := root / "unlabeled/<i>0.webp")
    assert predict(run, file, tmp_path / "tasks.json", format="label-studio", quiet=True) == 1
    (task,) = json.loads((tmp_path / "tasks.json").read_text())
    assert unquote(task["data"]["image"]) == "/data/local-files/?d=unlabeled/<i>0.webp"
    result = {"from_name": "choice", "to_name": "image", "type": "choices", "value": {"choices": [row.outcome]}}
    assert task["predictions"] == [{"model_version": "ds3l", "score": row.confidence, "result": [result]}]


def test_sheet_of_run_is_never_overwritten(photo_run, tmp_path):
    run = Run(photo_run[1].path)
    run.settings = replace(run.settings, sheets=(str(tmp_path / "export.json"),))
    with pytest.raises(InputError, match="was trained on"):
        suggest(run, out=tmp_path / "export.json", format="label-studio", overwrite=True)


@pytest.mark.parametrize(("out", "format"), [(None, "label-studio"), ("tasks.csv", "label-studio"), ("a.json", "cvat")])
def test_invalid_format_is_refused(photo_run, out, format):
    with pytest.raises(InputError, match="format"):
        suggest(photo_run[1], out=out, format=format)
