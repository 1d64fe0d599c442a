"""Parsing label tables, and resolving their rows to files."""

import csv
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ds3l_fast import InputError
from ds3l_fast.labels.path_matching import PathResolver, get_relative_id
from ds3l_fast.labels.table_parser import read_label_table
from tests.support.processes import run_python

FILES = ("a/1.jpg", "b 2.PNG", "pool/000123.jpg", "pool/deep/my cat.jpg", "x/same.jpg", "y/same.jpg", "pool/café.png")


@pytest.fixture
def read_labels(tmp_path):
    """A function from a table's content to its labels by image id."""
    for name in FILES:
        (file := tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        file.touch()

    def read_content(content):
        (table := tmp_path / "labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        root = tmp_path / "source"
        return {get_relative_id(file, root): label for file, label in PathResolver(root).read_labels(table).items()}

    return read_content


@pytest.mark.parametrize(
    "text",
    [
        "path,label\na/1.jpg,cat\nb 2.PNG,007\n",
        "\ufeffLabel;Path\r\n cat ;a\\1.jpg\r\n;\r\n007;b 2.PNG\r\n",
        'sep=,\nMy labels,,\n\n#,File name,Class\n1,"a/1.jpg" ,"cat"\n2,b 2.PNG,007\n',
        "a/1.jpg\tcat\nb 2.PNG\t007",
        "id,breed\n1,cat\nb 2,007",
        "Bild;Tier\n1;cat\nb 2;007",
        "1,cat\nb 2,007",
        "path,label\n1,cat\nb 2.PNG,007",
        "1,cat\nb 2.PNG,007",
        ",id,breed\n0,1,cat\n1,b 2,007",
        'path,label,note\na/1.jpg,cat,"two\nlines"\nb 2.PNG,007,5" wide',
        "path,label,guess,reason\nx/same.jpg,,cat,doubt\na/1.jpg,cat,dog,doubt\nb 2.PNG,007,cat,new\nmissing.jpg,,,",
        "id,prediction,unseen,label\na/1.jpg,dog,1,cat\nb 2.PNG,dog,0,007\nx/same.jpg,dog,1,",
        "annotation_id,annotator,choice,id,image\n1,1,cat,7,/data/upload/1/1a2b3c4d-1.jpg\n"
        "2,1,007,8,/data/upload/1/5e6f7a8b-b_2.PNG\n3,1,,9,/data/upload/1/9c0d1e2f-same.jpg",
    ],
)
def test_spreadsheet_and_labeling_tool_formats_are_parsed(read_labels, text):
    assert read_labels(text) == {"a/1.jpg": "cat", "b 2.PNG": "007"}


@pytest.mark.parametrize(
    ("query", "expected_id"),
    [
        ("000123", "pool/000123.jpg"),
        ("123", "pool/000123.jpg"),
        ("My Cat.JPG", "pool/deep/my cat.jpg"),
        ("deep/my cat", "pool/deep/my cat.jpg"),
        (unicodedata.normalize("NFD", "café.png"), "pool/café.png"),
        (r"C:\Users\me\photos\y\same.jpg", "y/same.jpg"),
        ("/data/local-files/?d=photos/pool/deep/my%20cat.jpg", "pool/deep/my cat.jpg"),
        ("s3://bucket/x/same.jpg?signature=1", "x/same.jpg"),
    ],
)
def test_abbreviated_path_resolves_to_unique_match(read_labels, query, expected_id):
    assert read_labels(f"id,breed\n{query},pug") == {expected_id: "pug"}


def test_rejected_rows_of_corrected_scores_are_labeled_unseen(read_labels):
    rows = "a/1.jpg,'=cat,0.9,2,0\nb 2.PNG,dog,0.9,-2,1\nx/same.jpg,_Unseen,0.5,1,FALSE"
    expected = {"a/1.jpg": "=cat", "b 2.PNG": "_unseen", "x/same.jpg": "_unseen"}
    assert read_labels(f"id,prediction,confidence,seen_score,unseen\n{rows}") == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a/1.jpg,cat\n1.jpg,dog", "line 2.*both"),
        ("a/1.jpg,cat\nb 2.PNG,Cat", "Spell them alike"),
        ("a/1.jpg,cat,dog", "which column"),
        ("a/1.jpg,cat\nb 2.PNG,dog,small", "more cells"),
        ("a/1.jpg,caf\xe9".encode("cp1252"), "UTF-8"),
        ("path,label\nsame.jpg,cat", "line 2.*matches 2 files.*x/same.jpg.*y/same.jpg"),
        ("path,label\nother/1.jpg,cat", "line 2: no image.*other/1.jpg"),
        ("path,label\nmissing,cat\na/1.jpg,dog", "line 2: no image.*'missing'"),
        ("missing,cat\na/1.jpg,cat", "line 1: no image.*'missing'"),
        ("path,label\na/1.jpg,cat\nb 2.PNG;dog", "line 3.*not the name of an image"),
        ("path,label\na/1.jpg,cat\n,dog", "line 3.*has no image"),
        ('path,label\na/1.jpg,"cat\nb 2.PNG,dog\n', "line 2: a quote"),
        ('path,label\na/1.jpg,cat\nb 2.PNG,"dog', "line 3: a quote"),
        ('path,label\na/1.jpg,"cat\nb 2.PNG,dog"', "line 2: a quote"),
        ('path,label,note\na/1.jpg,cat,"a\nb 2.PNG,dog,"b"', "line 2: a quote"),
        pytest.param('path,label\na/1.jpg,"cat\n' + "b 2.PNG,dog\n" * 20_000, "line 2: a quote", id="long"),
        ('image,choice\na/1.jpg,"{""choices"": [""a"", ""b""]}"', "several labels"),
        ("path,label\na/1.jpg,cat\0", "line 2.*control character"),
        ("id,prediction,unseen\na/1.jpg,cat,maybe", "line 2: unseen must be"),
    ],
)
def test_ambiguous_table_error_names_line(read_labels, content, message):
    with pytest.raises(InputError, match=message):
        read_labels(content)


@given(st.lists(st.text('ab ,;|"', max_size=6).map(str.strip), min_size=1, max_size=8), st.sampled_from(",;\t"))
def test_written_rows_round_trip(tmp_path_factory, names, delimiter):
    rows = [(f"{number}{'.jpg' * (number % 2)}", name.replace(" ", "_")) for number, name in enumerate(names)]
    with (table := tmp_path_factory.mktemp("table") / "labels.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("path", "label"), *rows])
    assert [(row.path, row.label) for row in read_label_table(table)] == rows


@pytest.mark.parametrize(
    "first_section", ["path,label\na.jpg,cat\n", "Label;Path;Notes\ncat;a.jpg;ok\n", "a.jpg\tcat\n"]
)
@pytest.mark.parametrize("delimiter", ",;")
def test_appended_sheet_has_its_own_columns(tmp_path, first_section, delimiter):
    sheet = "\ufeffpath,label,guess,reason\nb.jpg,dog,cat,near\nc.jpg,,cat,far\n".replace(",", delimiter)
    (table := tmp_path / "labeled.csv").write_text(first_section + sheet, encoding="utf-8")
    rows, last_line = read_label_table(table), (first_section + sheet).count("\n")
    assert [row[1:] for row in rows] == [("a.jpg", "cat"), ("b.jpg", "dog"), ("c.jpg", "")] and rows[
        -1
    ].line == last_line


def test_unseen_without_underscore_is_rejected(tmp_path):
    (table := tmp_path / "labeled.csv").write_text("path,label\na.jpg,cat\nc.jpg,Unseen\n")
    with pytest.raises(InputError, match="Write _unseen"):
        read_label_table(table)


def test_headerless_table_may_have_no_labels(tmp_path):
    (table := tmp_path / "labeled.csv").write_text("a.jpg,\nb.jpg,\n")
    assert [row[1:] for row in read_label_table(table)] == [("a.jpg", ""), ("b.jpg", "")]


def test_label_parsing_does_not_import_torch():
    script = "import sys; sys.modules['torch'] = None; import ds3l_fast.data.source_layout"
    assert run_python("-c", script).stderr == ""
