"""Self-training of the closed-form solver's metric."""

import numpy as np

from ds3l_fast.solvers.closed_form.embedding_index import build_embedding_index
from ds3l_fast.solvers.closed_form.fitting import fit, refit
from ds3l_fast.solvers.closed_form.metric_refinement import refine_metric
from tests.support.features import NUM_SEEN, compute_open_set_accuracy, make_dataset


def test_refined_metric_raises_accuracy_on_noisy_features():
    gains = []
    for seed in range(3):
        features, labels, truth = make_dataset((10,) * NUM_SEEN, (100,) * 5, seed, noise=3)
        unrefined = refit(build_embedding_index(features, labels), labels, NUM_SEEN)
        refined = fit(features, labels, NUM_SEEN)
        assert refined.embedding.shape == unrefined.embedding.shape
        gains.append(compute_open_set_accuracy(refined, truth) - compute_open_set_accuracy(unrefined, truth))
    assert np.mean(gains) > 0.05


def test_index_without_pool_is_unchanged():
    features, labels, _ = make_dataset()
    index = build_embedding_index(features, labels, use_pool=False)
    assert refine_metric(index, labels, NUM_SEEN, seed=0) is index
