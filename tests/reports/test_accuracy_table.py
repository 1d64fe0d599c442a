"""The layout and the statistics of a sweep's accuracy table."""

import json

import pytest
import scipy.stats

from ds3l_fast.reports.accuracy_table import build_accuracy_table

SUPERVISED = {0: 70.0, 1: 80.0, 2: 90.0}
ACCURACIES = {
    "supervised": {0.0: SUPERVISED, 0.6: SUPERVISED},
    "vat": {0.6: {2: 89.0, 1: 79.0, 0: 69.0}, 0.0: {0: 71.0, 1: 82.0, 2: 93.0}},
}


def test_text_has_methods_by_ratios_and_differences_paired_by_seed():
    lines = build_accuracy_table("mnist", ACCURACIES).render("markdown").splitlines()
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines[2:])
    assert header == ["method", "ratio 0", "ratio 0.6", "runs"]
    assert rows == [
        ["supervised", "80.00 ± 10.00", "80.00 ± 10.00", "3"],
        ["vat", "82.00 ± 11.00", "79.00 ± 10.00", "3"],
        ["vat - supervised", "+2.00 (-0.48, +4.48)", "-1.00 (-1.00, -1.00)", "3"],
    ]


def test_json_has_interval_of_paired_t_test():
    row = json.loads(build_accuracy_table("mnist", ACCURACIES).render("json"))[2]
    expected = scipy.stats.ttest_rel([71, 82, 93], [70, 80, 90]).confidence_interval()
    assert (row["method"], row["ratio"], row["accuracy"], row["accuracy_std"]) == ("vat", 0, 82, 11)
    assert [row["difference_low"], row["difference_high"]] == pytest.approx(list(expected))


def test_difference_needs_baseline_and_interval_needs_two_seeds():
    assert "supervised" not in str(build_accuracy_table("mnist", {"vat": ACCURACIES["vat"]}))
    row = build_accuracy_table("mnist", {"supervised": {0.0: {0: 70.0}}, "vat": {0.0: {0: 72.0}}}).rows[1]
    assert (row["difference"], row["difference_low"]) == (2, None)
