"""`OpenSetEstimator`, the scikit-learn interface of the closed-form solver."""

import pickle

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import adjusted_rand_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ds3l_fast import InputError, OpenSetEstimator
from ds3l_fast.core.labels import UNLABELED, UNSEEN
from tests.support.features import NUM_SEEN, fit_default_dataset, make_dataset, repeat_classes, sample_features

SMALL_X, SMALL_Y = np.arange(8.0).reshape(4, 2), [0, 1, UNLABELED, UNLABELED]


@pytest.fixture(scope="module")
def estimator():
    features, labels, _ = make_dataset()
    return OpenSetEstimator().fit(features.numpy(), labels.numpy())


def test_fitted_attributes_equal_solver_outputs(estimator):
    result = fit_default_dataset()[3]
    np.testing.assert_array_equal(estimator.label_distributions_, result.probabilities)
    np.testing.assert_array_equal(estimator.seen_scores_, result.seen_score)
    np.testing.assert_array_equal(estimator.confidence_, result.confidence)
    np.testing.assert_array_equal(estimator.pool_weights_, result.weight)
    np.testing.assert_array_equal(estimator.duplicate_of_, result.duplicate_of)


def test_predictions_on_training_data_match_fitted_attributes(estimator):
    features = make_dataset().features
    np.testing.assert_array_equal(estimator.predict(features), estimator.transduction_)
    np.testing.assert_allclose(estimator.predict_proba(features), estimator.label_distributions_, atol=1e-3)
    np.testing.assert_allclose(estimator.score_samples(features), estimator.seen_scores_, atol=1e-2)
    np.testing.assert_allclose(estimator.predict_confidence(features), estimator.confidence_, atol=1e-3)


def test_pipeline_predicts_noncontiguous_classes_from_flat_features():
    features, labels, _ = make_dataset()
    outcomes = np.array([30, 7, 12, UNSEEN, UNSEEN])
    pipeline = make_pipeline(StandardScaler(), OpenSetEstimator())
    pipeline.fit(features.flatten(1).double().numpy(), np.where(labels.numpy() >= 0, outcomes[labels], UNLABELED))
    classes = repeat_classes(*[20] * 5)
    assert pipeline.classes_.tolist() == [7, 12, 30]
    assert pipeline.score(sample_features(classes, 1).flatten(1).numpy(), outcomes[classes]) > 0.9


def test_find_clusters_separates_unseen_classes(estimator):
    truth, cluster_ids = make_dataset().truth.numpy(), estimator.find_clusters().cluster_ids
    assert adjusted_rand_score(truth[truth >= NUM_SEEN], cluster_ids[truth >= NUM_SEEN]) > 0.9


def test_unpickled_estimator_refits_with_new_class(estimator):
    _, labels, truth = make_dataset()
    labels[-5:] = truth[-5:]
    refitted = pickle.loads(pickle.dumps(estimator)).refit(labels)
    assert refitted.classes_.tolist() == [0, 1, 2, 4]
    assert (refitted.transduction_[truth.numpy() == 4] == 4).mean() > 0.9


def test_cloned_parameters_reach_solver():
    assert (clone(OpenSetEstimator(weights="uniform")).fit(SMALL_X, SMALL_Y).pool_weights_ == 1).all()
    assert (clone(OpenSetEstimator(use_pool=False)).fit(SMALL_X, SMALL_Y).pool_weights_ == 0).all()


@pytest.mark.parametrize(
    "features",
    [SMALL_X.astype(int).tolist(), SMALL_X[::-1].copy()[::-1], torch.tensor(SMALL_X, requires_grad=True)],
    ids=["integer list", "negative strides", "requires grad"],
)
def test_array_types_give_equal_scores(features):
    expected = OpenSetEstimator().fit(SMALL_X, SMALL_Y).score_samples(SMALL_X)
    np.testing.assert_array_equal(OpenSetEstimator().fit(features, SMALL_Y).score_samples(features), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": np.ones(4)}, r"X must be .* got \[4\]"),
        ({"X": SMALL_X * np.nan}, "X must be finite"),
        ({"y": ["cat", "dog", "", ""]}, "y must be a dense numeric array"),
        ({"y": [0, 1]}, r"y must have shape \[4\], got \[2\]"),
        ({"y": [0, 1, 0.5, 1]}, "y must hold integers, got 0.5"),
        ({"y": [0, 1, -3, 1]}, "y must be a class .* got -3"),
        ({"y": [-1] * 4}, "at least one class"),
        ({"subjects": [0]}, r"subjects must have shape \[4\], got \[1\]"),
    ],
)
def test_invalid_fit_argument_raises_input_error(arguments, message):
    with pytest.raises(InputError, match=message):
        OpenSetEstimator().fit(**{"X": SMALL_X, "y": SMALL_Y} | arguments)


@pytest.mark.parametrize(("name", "value"), [("weights", "oracle"), ("random_state", None)])
def test_invalid_parameter_raises_input_error(name, value):
    with pytest.raises(InputError, match=f"{name} must be .* got {value!r}"):
        OpenSetEstimator(**{name: value}).fit(SMALL_X, SMALL_Y)


def test_predict_with_other_feature_shape_raises_input_error(estimator):
    with pytest.raises(InputError, match=r"\[3, 48\], as in fit, got \[1, 2\]"):
        estimator.predict(SMALL_X)


def test_predict_before_fit_raises_not_fitted_error():
    with pytest.raises(NotFittedError):
        OpenSetEstimator().predict(SMALL_X)


def test_tiny_features_give_the_same_predictions():
    rng, truth = np.random.default_rng(0), np.arange(90) % 3
    features = rng.normal(size=(90, 8)) + 4 * np.eye(8)[truth]
    labels = np.where((np.arange(90) < 15) & (truth < 2), truth, UNLABELED)
    expected, actual = (OpenSetEstimator().fit(x, labels).score_samples(x) for x in (features, features * 1e-8))
    np.testing.assert_allclose(actual, expected, atol=0.05)


def test_wrapped_unsigned_labels_are_refused():
    with pytest.raises(InputError, match="uint8"):
        OpenSetEstimator().fit(np.eye(3), np.array([0, 1, UNLABELED]).astype(np.uint8))
