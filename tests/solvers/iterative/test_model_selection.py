"""The iterative solver's selection between DS3L and the supervised baseline."""

import pytest
import torch

from ds3l_fast.solvers.iterative.model_selection import select_model

LABELS = torch.arange(60) % 3
NOISE = torch.randn(60, 3, generator=torch.Generator().manual_seed(0))
WEAK_LOGITS, STRONG_LOGITS = (NOISE + margin * torch.eye(3)[LABELS] for margin in (1, 3))


@pytest.mark.parametrize(
    ("ds3l_logits", "supervised_logits", "expected"),
    [
        (STRONG_LOGITS, WEAK_LOGITS, "ds3l"),
        (WEAK_LOGITS, STRONG_LOGITS, "supervised"),
        (WEAK_LOGITS, WEAK_LOGITS, "supervised"),
        (3 * WEAK_LOGITS, WEAK_LOGITS, "supervised"),
    ],
    ids=["better", "worse", "equal", "only more confident"],
)
def test_ds3l_is_selected_only_if_more_accurate(ds3l_logits, supervised_logits, expected):
    selection = select_model(ds3l_logits.softmax(1), supervised_logits.softmax(1), LABELS, "val")
    assert selection.selected_model == expected
    assert selection.selected_accuracy == getattr(selection, f"{expected}_accuracy")
