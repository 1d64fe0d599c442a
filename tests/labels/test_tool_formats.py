"""Labels as other tools write them: placeholders, JSON cells, one-hot tables, lists and Label Studio's exports."""

import csv
import json

import pytest

from ds3l_fast import InputError
from ds3l_fast.labels.ground_truth import read_ground_truth
from ds3l_fast.labels.path_matching import PathIndex, PathResolver
from ds3l_fast.labels.table_editor import LabelTableEditor
from ds3l_fast.labels.table_parser import read_label_table

ONE_HOT = "filename, cat, big dog, Unlabeled\na.jpg, 1, 0, 0\nmy b.jpg, 0, 1, 0\nc.jpg, 0, 0, 1\n"
MARKED_ONE_HOT = "filename,cat,big dog\na.jpg,x,\nmy b.jpg,,X\nc.jpg,,\n"
IMAGE_LIST = "a.jpg cat\nmy b.jpg   big dog\nc.jpg\n"


@pytest.fixture
def read_labels(tmp_path):
    def read_content(content, name="labels.csv", known_classes=()):
        (table := tmp_path / name).write_text(content)
        return {row.path: row.label for row in read_label_table(table, known_classes=known_classes)}

    return read_content


@pytest.fixture
def read_cell(tmp_path):
    def read_content(cell, known_classes=()):
        with (table := tmp_path / "labels.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("path", "label"), ("a.jpg", cell)])
        return read_label_table(table, known_classes=known_classes)[0].label

    return read_content


@pytest.mark.parametrize("cell", ["NA", "N/A", "#N/A", "nan", "NULL", "None", "<NA>", r"\N", "?", "no_label"])
def test_placeholder_is_unlabeled_unless_it_is_a_known_class(read_cell, cell):
    assert (read_cell(cell), read_cell(cell, known_classes={cell})) == ("", cell)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        *[(cell, "") for cell in ("[]", "{}", "[null]", '{"choices": []}')],
        *[(cell, "cat") for cell in ('["cat"]', "['cat']", '{"choices": ["cat"]}', '[{"taxonomy": [["pet", "cat"]]}]')],
        *[(cell, cell) for cell in ("[blurry]", "none", "-1")],
        ("[7]", "7"),
    ],
)
def test_cell_with_one_class_is_read(read_cell, cell, expected):
    assert read_cell(cell) == expected


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ('["cat", "dog"]', r"several labels \(cat, dog\)"),
        ("['cat', 'dog']", "several labels"),
        ('[{"x": 1, "y": 2, "rectanglelabels": ["cat"]}]', "box"),
    ],
)
def test_cell_with_several_classes_or_boxes_is_refused_by_line(read_cell, cell, message):
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        read_cell(cell)


@pytest.mark.parametrize(
    "content",
    [
        ONE_HOT,
        ",image,cat,big dog\n0,a.jpg,1.0,0.0\n1,my b.jpg,0.0,1.0\n2,c.jpg,0.0,0.0",
        MARKED_ONE_HOT,
        "file;cat;big dog\na.jpg;✓;-\nmy b.jpg;-;✓\nc.jpg;-;-",
        IMAGE_LIST,
        'path label\na.jpg cat\n"my b.jpg" "big dog"\nc.jpg ',
        "annotation_id,category,choice,image,label\n1,x,cat,a.jpg,x\n2,x,big dog,my b.jpg,x\n,x,,c.jpg,x",
        "animal,annotation_id,annotator,id,image\ncat,1,1,1,a.jpg\nbig dog,2,1,2,my b.jpg\n,,,3,c.jpg",
    ],
)
def test_tool_formats_are_parsed(read_labels, content):
    assert read_labels(content) == {"a.jpg": "cat", "my b.jpg": "big dog", "c.jpg": ""}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ONE_HOT + "d.jpg, 1, 1, 0", r"line 5: .*several labels \(cat, big dog\)"),
        ("file,cat,dog\na.jpg,✓,x\nb.jpg,x,", "both ✓ and x"),
        ("file,axis,notes\na.jpg,x,\nb.jpg,y,", "which column"),
        ("a.jpg 0 1\nb.jpg 1 0", "one-hot table with no header"),
        ("a.jpg 3 1 2\nb.jpg 4 1 2", "which column"),
        ("annotation_id,animal,image,label\n1,cat,a.jpg,dog\n2,dog,b.jpg,dog", "which column.*'choice'"),
        ("a.jpg,01\nb.jpg,1", "'01' and '1' are both labels.*--keep-classes 01,1"),
    ],
)
def test_ambiguous_table_is_refused(read_labels, content, message):
    with pytest.raises(InputError, match=message):
        read_labels(content)


def test_reformatted_numbers_match_known_classes(tmp_path):
    (table := tmp_path / "sample.csv").write_text("a.jpg,1\nb.jpg,2.0\nc.jpg,3\nd.jpg,1.1")
    truth = read_ground_truth(table, ["a.jpg", "b.jpg", "c.jpg", "d.jpg"], str(tmp_path), ["01", "2", "1.1", "1.10"])
    assert list(truth.labels.values()) == ["01", "2", "3", "1.1"]


@pytest.mark.parametrize("content", [ONE_HOT, MARKED_ONE_HOT, IMAGE_LIST])
def test_editor_preserves_format(tmp_path, content):
    for name in "a.jpg", "my b.jpg", "c.jpg", "new d.jpg":
        (tmp_path / name).touch()
    (table := tmp_path / "labeled.csv").write_text(content)
    changes = {"a.jpg": "", "my b.jpg": "cat", "c.jpg": "big dog", "new d.jpg": "big dog"}
    editor = LabelTableEditor(table, PathResolver(tmp_path))
    editor.write_labels({tmp_path.resolve() / name: label for name, label in changes.items()})
    assert {row.path: row.label for row in read_label_table(table)} == changes


@pytest.mark.parametrize(
    "query",
    [
        "/data/local-files/?d=photos%5Cpool%5Cmy%20cat.jpg",
        "data/local-files/?d=my%20cat.jpg",
        "upload/1/1a2b3c4d-my_cat.jpg",
        "/data/upload%5C1%5C1a2b3c4d-my_cat.jpg",
        "/storage-data/uploaded/?filepath=upload/1/1a2b3c4d-my_cat.jpg",
    ],
)
def test_label_studio_path_is_matched(query):
    assert PathIndex(["pool/my cat.jpg", "pool/dog.jpg"]).find_matches(query) == ["pool/my cat.jpg"]


def make_annotation(*choices, kind="choices", **fields):
    return {"result": [{"from_name": "tag", "to_name": "image", "type": kind, "value": {kind: choices}}], **fields}


def make_task(image, *annotations):
    return {"data": {"image": image, "label": "x"}, "annotations": annotations, "predictions": [make_annotation("x")]}


def test_json_export_gives_only_submitted_annotations(read_labels):
    tasks = [
        make_task("a.jpg", make_annotation("cat"), make_annotation("cat"), make_annotation("x", was_cancelled=True)),
        make_task("b.jpg", make_annotation("x"), make_annotation("dog", ground_truth=True)),
        make_task("c.jpg"),
        {"image": "d.jpg", "id": 4, "label": "x", "choice": "cat", "annotation_id": 4},  # JSON-MIN
        {"image": "e.jpg", "id": 5, "annotator": 1, "annotation_id": 5},
    ]
    expected = {"a.jpg": "cat", "b.jpg": "dog", "c.jpg": "", "d.jpg": "cat", "e.jpg": ""}
    assert read_labels(json.dumps(tasks), "export.json") == expected


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (make_task("b.jpg", make_annotation("cat"), make_annotation("dog")), "several labels"),
        (make_task("b.jpg", make_annotation("cat", kind="rectanglelabels")), "rectanglelabels"),
        ({"images": []}, "expected an image"),
        (7, "expected an image"),
    ],
)
def test_invalid_json_task_is_refused_by_position(read_labels, task, message):
    with pytest.raises(InputError, match=f"task 2: .*{message}"):
        read_labels(json.dumps([make_task("a.jpg"), task]), "export.json")


@pytest.mark.parametrize("field", ["choice", "animal"])
def test_json_min_task_without_annotation_is_unlabeled(read_labels, field):
    tasks = [
        {"image": "a.jpg", "reason": "uncertain", "annotation_id": 1},
        {"image": "b.jpg", "reason": "uncertain", "camera": "x", "annotation_id": 2, field: "cat"},
        {"image": "c.jpg", "camera": "x"},
    ]
    assert read_labels(json.dumps(tasks), "export.json") == {"a.jpg": "", "b.jpg": "cat", "c.jpg": ""}
    assert read_labels(json.dumps(tasks[:1]), "export.json") == {"a.jpg": ""}


def test_json_min_with_two_candidate_fields_is_refused(read_labels):
    tasks = [{"image": "a.jpg", "camera": "x"}, {"image": "b.jpg", "animal": "cat"}]
    with pytest.raises(InputError, match="which field.*animal, camera"):
        read_labels(json.dumps(tasks), "export.json")


@pytest.mark.parametrize(
    "cell", ["#VALUE!", "#REF!", "#DIV/0!", "#NAME?", "#NV", "#N/D", "#¡VALOR!", "Err:502", "####"]
)
def test_spreadsheet_error_is_refused_unless_it_is_a_known_class(read_cell, cell):
    with pytest.raises(InputError, match="line 2: .*spreadsheet error value"):
        read_cell(cell)
    assert read_cell(cell, known_classes={cell}) == cell


@pytest.mark.parametrize("cell", ["#1", "#FF0000", "#cats", "C#"])
def test_class_with_number_sign_is_read(read_cell, cell):
    assert read_cell(cell) == cell


@pytest.mark.parametrize("content", ["a.jpg dress 0\nb.jpg big hat 1\nc.jpg", "a.jpg 0 dress\nb.jpg 1 hat"])
def test_list_with_class_indices_is_refused(read_labels, content):
    with pytest.raises(InputError, match="line 1: .*class and its index"):
        read_labels(content)


@pytest.mark.parametrize("labels", [("stage 1", "stage 2"), ("Boeing 737", "glider"), ('"dress 0"', '"hat 1"')])
def test_list_with_numbers_in_class_names_is_read(read_labels, labels):
    content = f"a.jpg {labels[0]}\nb.jpg {labels[1]}"
    assert list(read_labels(content).values()) == [label.strip('"') for label in labels]


@pytest.mark.parametrize("mark", ["1", "x"])
def test_one_hot_table_with_one_used_column_is_read(read_labels, mark):
    assert read_labels(f"filename,dress,hat\na.jpg,{mark},\nb.jpg,,") == {"a.jpg": "dress", "b.jpg": ""}


def test_one_hot_table_with_blank_column_is_read(read_labels):
    content = "filename,dress,hat,bag\na.jpg,1,,\nb.jpg,,1,\nc.jpg,,,"
    assert read_labels(content) == {"a.jpg": "dress", "b.jpg": "hat", "c.jpg": ""}
