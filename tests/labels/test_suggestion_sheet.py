"""A suggestion sheet that is appended to a label table."""

from ds3l_fast.labels.path_matching import PathResolver
from ds3l_fast.labels.table_editor import LabelTableEditor
from ds3l_fast.labels.table_parser import read_label_table


def write_labels(root, labels_by_number):
    """Label pool images in labeled.csv, as the review page does."""
    resolver = PathResolver(root)
    labels = {
        resolver.get_canonical_path(root / f"unlabeled/deep 0/{number}.jpg"): label
        for number, label in labels_by_number.items()
    }
    LabelTableEditor(root / "labeled.csv", resolver).write_labels(labels)


def test_editor_preserves_format_of_each_appended_sheet(photos):
    table = photos / "labeled.csv"
    table.write_text("label;path\nred;unlabeled/deep 0/0.jpg\nred;unlabeled/deep 0/1.jpg\npath,label\n")
    write_labels(photos, {0: "pink", 1: "", 2: "red"})
    assert [row.label for row in read_label_table(table)] == ["pink", "", "red"]
