"""The OOD score from label propagation on a kNN graph."""

from types import SimpleNamespace

import pytest
import torch

from ds3l_fast.ood.graph_score import GraphOptions, fit_graph, score_features
from tests.support.features import (
    compute_fraction,
)

OPTIONS = GraphOptions(neighbor_count=20, alpha=0.9, whitening_exponent=0.0, purity_exponent=1.0)
LABELS = torch.arange(30) % 3


def sample_clusters(classes, seed):
    return 6 * torch.eye(16)[classes] + torch.randn(len(classes), 16, generator=torch.Generator().manual_seed(seed))


@pytest.fixture(scope="module", params=[[0, 1, 2], [0, 1, 2, 3, 4], [3, 4]], ids=["clean", "mixed", "unseen"])
def fitted(request):
    pool_classes = torch.tensor(request.param).repeat(300)
    features = sample_clusters(torch.cat([LABELS, pool_classes]), seed=0)
    graph, scores, out_of_fold = fit_graph(features, LABELS, 3, OPTIONS)
    return SimpleNamespace(graph=graph, scores=scores, out_of_fold=out_of_fold, pool=features[30:], truth=pool_classes)


def test_unseen_pool_classes_are_rejected(fitted):
    assert compute_fraction((fitted.scores.seen_score < 0) == (fitted.truth > 2)) > 0.9


def test_score_features_reproduces_fitted_scores(fitted):
    torch.testing.assert_close(score_features(fitted.graph, fitted.pool, OPTIONS), fitted.scores)


def test_out_of_fold_predictions_cover_all_labels(fitted):
    rows, probabilities = fitted.out_of_fold
    assert probabilities.argmax(1).equal(LABELS[rows]) and len(rows.unique()) == 30


def test_new_images_are_rejected_only_if_class_is_new(fitted):
    classes = torch.arange(600) % 3
    seen, unseen = (score_features(fitted.graph, sample_clusters(classes + shift, 1), OPTIONS) for shift in (0, 8))
    assert compute_fraction(seen.seen_score < 0) < 0.1 and compute_fraction(unseen.seen_score < 0) > 0.8


def test_tensor_keys_match_run_format(fitted):
    graph, tensors = fitted.graph, fitted.graph.to_tensors()
    assert list(tensors) == [
        "mean",
        "basis",
        "scale",
        "nodes",
        "reach",
        "mass",
        "least_log_mass",
        "least_closeness",
        "closeness_spread",
    ]
    assert tensors["reach"] is graph.node_radius and tensors["least_closeness"] is graph.threshold.min_similarity
    torch.testing.assert_close(graph.from_tensors(tensors), graph)
