"""The closed-form solver on synthetic features: typical and degenerate pools, options and invalid input."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ds3l_fast import InputError
from ds3l_fast.core.labels import UNLABELED
from ds3l_fast.solvers.closed_form.fitting import ClosedFormOptions, ValidationSet, fit, refit
from ds3l_fast.solvers.closed_form.model import predict
from tests.support.features import (
    LAYER_COUNT,
    NUM_SEEN,
    WIDTH,
    compute_fraction,
    compute_open_set_accuracy,
    compute_test_accuracy,
    fit_default_dataset,
    make_dataset,
    repeat_classes,
)


def test_mixed_pool_has_high_open_set_accuracy():
    _, _, truth, result = fit_default_dataset()
    assert compute_open_set_accuracy(result, truth) > 0.97


def test_unseen_images_get_low_weights():
    _, _, truth, result = fit_default_dataset()
    assert result.weight[truth < NUM_SEEN].mean() > 0.85 > 0.15 > result.weight[truth >= NUM_SEEN].mean()


def test_fit_is_deterministic_and_works_in_inference_mode():
    features, labels, _, result = fit_default_dataset()
    with torch.inference_mode():
        assert torch.equal(fit(features, labels, NUM_SEEN).seen_score, result.seen_score)


def test_uninformative_layer_is_down_weighted():
    features, labels, _ = make_dataset((10, 10, 10), noise=2)
    assert fit(features.flip(1), labels, NUM_SEEN).embedding_index.layer_weights[-1] < 0.35  # its prior is 0.5


def test_imbalanced_labels_do_not_reduce_accuracy():
    classes = repeat_classes(100, 100, 100)
    balanced, imbalanced = (fit(*make_dataset((count, 2, 2), noise=2)[:2], NUM_SEEN) for count in (2, 200))
    first_class = classes[:100]
    assert compute_test_accuracy(imbalanced, first_class, 2) >= compute_test_accuracy(balanced, first_class, 2) - 0.05
    assert compute_test_accuracy(imbalanced, classes, 2) >= max(compute_test_accuracy(balanced, classes, 2) - 0.02, 0.9)
    assert imbalanced.model_selection.selected_accuracy > 0.9


def test_supervised_model_is_independent_of_pool():
    features, labels, truth, _ = fit_default_dataset()
    options = ClosedFormOptions(use_pool=False)
    with_pool, without_pool = (fit(features[:stop], labels[:stop], NUM_SEEN, options) for stop in (None, 15))
    torch.testing.assert_close(predict(without_pool.model, features)[1], with_pool.seen_score, atol=1e-2, rtol=0)
    assert compute_open_set_accuracy(with_pool, truth) > 0.85


@pytest.mark.parametrize(
    ("labeled", "pool"),
    [((1, 1), (1,)), ((1, 1), (0,)), ((4,), (20, 20)), ((3, 0, 3), (9, 0, 9)), ((2,) * 150, (4,) * 150)],
)
def test_extreme_sizes_work_with_single_half_precision_layer(labeled, pool):
    features, labels, truth = make_dataset(labeled, pool, noise=0.5)
    result, is_seen = fit(features.flatten(1)[:, None].half(), labels, len(labeled)), truth < len(labeled)
    assert result.seen_score.isfinite().all()
    assert compute_fraction(result.probabilities.argmax(1)[is_seen] == truth[is_seen]) > 0.95


def test_identical_features_give_finite_outputs():
    result = fit(torch.ones(30, 1, 4), torch.tensor([0, 1] + [UNLABELED] * 28), 2)
    assert result.probabilities.isfinite().all() and result.seen_score.isfinite().all()


@settings(max_examples=8)
@given(st.integers(1, 4), st.integers(1, 6), st.integers(0, 40), st.integers(0, 1000))
def test_outputs_are_consistent_for_any_size(num_classes, label_count, pool_size, seed):
    labels = torch.cat([repeat_classes(*[label_count] * num_classes), torch.full((pool_size,), UNLABELED)])
    features = torch.randn(len(labels), LAYER_COUNT, WIDTH, generator=torch.manual_seed(seed))
    result, is_labeled = fit(features, labels, num_classes), labels >= 0
    assert result.seen_score.isfinite().all() and ((result.confidence > 0) & (result.confidence <= 1)).all()
    assert (result.confidence <= result.probabilities.amax(1) + 1e-5)[~result.unseen].all()
    assert torch.equal(result.probabilities.argmax(1)[is_labeled], labels[is_labeled])
    np.testing.assert_array_equal(refit(result.embedding_index, labels, num_classes).seen_score, result.seen_score)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"features": torch.ones(4, 2)}, r"features must have shape .* got \[4, 2\]"),
        ({"features": torch.full((4, 1, 2), torch.nan)}, "features must be finite"),
        ({"labels": torch.tensor([0, 1])}, r"labels must be int64 of shape \[4\]"),
        ({"labels": torch.tensor([0, 1, 2, 3])}, "from 0 to 2.* got 3"),
        ({"labels": torch.full((4,), UNLABELED)}, "at least one class"),
        ({"options": ClosedFormOptions(torch.full((4,), torch.nan))}, "weights must be in .*nan"),
        (
            {"options": ClosedFormOptions(validation=ValidationSet(torch.ones(1, 1, 2), torch.tensor([7])))},
            "validation labels must be below 3, got 7",
        ),
    ],
)
def test_invalid_argument_raises_input_error(arguments, message):
    valid = {"features": torch.ones(4, 1, 2), "labels": torch.tensor([0, 1, 2, UNLABELED]), "num_classes": 3}
    with pytest.raises(InputError, match=message):
        fit(**valid | arguments)
