"""Merging class directories, sheets and the label table of a source directory."""

import pytest

from ds3l_fast import InputError
from ds3l_fast.core.logging import log_scope
from ds3l_fast.core.settings import Settings
from ds3l_fast.data.source_layout import scan_source_layout
from ds3l_fast.runs.config import merge_options, normalize_options


@pytest.fixture
def scan_source(tmp_path, monkeypatch):
    """A function that creates files, and returns the layout, its training labels by file stem, and the warnings."""
    monkeypatch.chdir(tmp_path)

    def scan_files(images, tables=None, **options):
        for name, content in (dict.fromkeys(images.split(), "") | (tables or {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)
        with log_scope(quiet=True) as warnings:
            layout = scan_source_layout(Settings(source=str(tmp_path), **normalize_options(options)))
        return layout, {file.stem: label for file, label in layout.labels["labeled"].items()}, "\n".join(warnings)

    return scan_files


@pytest.mark.parametrize("name", ["no_label", "_unlabeled"])
def test_placeholder_directory_joins_pool_unless_it_is_kept(scan_source, name):
    layout, labels, warnings = scan_source(f"labeled/cat/a.jpg labeled/{name}/b.jpg")
    assert labels == {"a": "cat"} and [file.stem for file in layout.pool] == ["b"]
    assert f"--keep-classes '{name}'" in warnings
    assert scan_source("unlabeled/c.jpg", keep_classes=name)[1:] == ({"a": "cat", "b": name}, "")


def test_placeholder_rows_cause_warning_unless_kept(scan_source):
    _, labels, warnings = scan_source("unlabeled/a.jpg unlabeled/b.jpg", {"labeled.csv": "a.jpg,EU\nb.jpg,NA"})
    assert labels == {"a": "EU"} and "--keep-classes 'NA'" in warnings
    assert scan_source("", keep_classes=["NA"])[1:] == ({"a": "EU", "b": "NA"}, "")


def test_nested_directories_are_reported_and_leaves_can_be_classes(scan_source):
    images = "labeled/h/Highway/a.jpg labeled/h/Herb/b.jpg labeled/r/River/c.jpg labeled/_unseen/1/d.jpg"
    _, labels, warnings = scan_source(f"{images} unlabeled/e.jpg")
    assert labels == {"a": "h", "b": "h", "c": "r"}
    assert "Herb/, Highway/ into 'h'" in warnings and "--leaf-classes" in warnings
    assert scan_source("", leaf_classes=True)[1:] == ({"a": "Highway", "b": "Herb", "c": "River"}, "")


def test_one_subdirectory_of_same_name_in_each_class_is_not_reported(scan_source):
    assert scan_source("labeled/cat/images/a.jpg labeled/dog/images/b.jpg unlabeled/c.jpg")[2] == ""


def test_spreadsheet_numbers_match_class_directories(scan_source):
    _, labels, _ = scan_source("labeled/01/a.jpg unlabeled/b.jpg", {"labeled.csv": "b.jpg,1"})
    assert labels == {"a": "01", "b": "01"}
    with pytest.raises(InputError, match="'01' and '1' are both labels"):
        scan_source("test/1/c.jpg")


def test_roboflow_tables_are_found_in_subset_directories(scan_source):
    tables = {f"{name}/_classes.csv": "filename, cat, dog\na.jpg, 0, 1\n" for name in ("train", "valid")}
    layout, labels, _ = scan_source("train/a.jpg valid/a.jpg unlabeled/b.jpg", tables)
    assert labels == {"a": "dog"} and [file.parent.name for file in layout.labels["val"]] == ["valid"]


def test_sheets_are_merged_in_order(scan_source):
    images = "labeled/cat/a.jpg unlabeled/b.jpg unlabeled/c.jpg unlabeled/d.jpg"
    tables = {"1.csv": "b.jpg,cat\nc.jpg,cat", "2.csv": "b.jpg,\nc.jpg,dog\nd.jpg,dog", "labeled.csv": "d.jpg,cow"}
    layout, labels, warnings = scan_source(images, tables, sheets=["1.csv", "2.csv"])
    assert labels == {"a": "cat", "b": "cat", "c": "dog", "d": "cow"}
    assert list(layout.base_labels.values()) == ["cat", "cat", "dog", "dog"]
    assert "2.csv overrides the label from 1.csv for 1 of" in warnings
    assert scan_source("", labeled=["1.csv", "2.csv"])[1] == {"b": "cat", "c": "dog", "d": "dog"}
    assert scan_source("", labeled=["1.csv", "labeled"])[1] == {"a": "cat", "b": "cat", "c": "cat"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"sheets": ("b",)}, ("a", "b")), ({}, ("a",)), ({"labeled": "c"}, None), ({"source": "other"}, None)],
)
def test_sheets_of_config_accumulate(options, expected):
    assert merge_options({"source": "photos", "labeled": "", "sheets": ("a",)}, options).get("sheets") == expected
