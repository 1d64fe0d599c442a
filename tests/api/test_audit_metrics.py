"""The per-class precision and recall of `audit`."""

import numpy as np
from sklearn.metrics import precision_recall_fscore_support

from ds3l_fast import audit, suggest
from tests.support.saved_runs import FORMAT_1_RUN
from tests.support.sheets import fill_sheet


def test_audit_precision_and_recall_match_scikit_learn(tmp_path):
    rows, names = suggest(FORMAT_1_RUN, 60, random=True), [*"012345", "_unseen"]
    labels = {row.path: row.guess if index % 3 else names[index % 5 + 2] for index, row in enumerate(rows)}
    result = audit(FORMAT_1_RUN, fill_sheet(tmp_path / "sample.csv", rows, labels.get))
    guesses = [row.guess for row in rows]
    expected = precision_recall_fscore_support(
        list(labels.values()), guesses, labels=names, average=None, zero_division=np.nan
    )
    for key, values in zip(("precision", "recall"), expected, strict=False):
        np.testing.assert_allclose(np.array([record[key] for record in result.per_class], float), values)
    assert str(result).splitlines()[-1].startswith("_unseen")
