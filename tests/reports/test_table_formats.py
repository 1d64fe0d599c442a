"""Each table format escapes its special characters."""

import pytest

from ds3l_fast.reports.table import MeanStd, Table


@pytest.mark.parametrize(
    ("format_name", "expected"),
    [
        ("latex", r"a\_b|c & 2.00 $\pm$ 1.41 \\"),
        ("markdown", r"| a_b\|c | 2.00 ± 1.41 |"),
        ("csv", "data,value,value_std"),
    ],
)
def test_table_is_rendered_with_escaping(format_name, expected):
    table = Table("Title", [{"data": "a_b|c", "value": MeanStd.from_values([1.0, 3.0])}])
    assert expected in " ".join(table.render(format_name).split())
