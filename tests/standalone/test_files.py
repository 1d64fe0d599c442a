"""CSV escaping."""

import csv
import io

from hypothesis import given
from hypothesis import strategies as st

from ds3l_fast.standalone.files import NUMBER_PATTERN, unescape_cell, write_rows


@given(st.text("=+-@'a1 \t,\"\n", min_size=1))
def test_cell_round_trips_and_is_never_formula(text):
    write_rows(file := io.StringIO(), ["name"], [[text]])
    (cell,) = list(csv.reader(io.StringIO(file.getvalue())))[1]
    assert unescape_cell(cell) == text
    assert cell[0] not in "=+-@\t" or NUMBER_PATTERN.fullmatch(cell)
