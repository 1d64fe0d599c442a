"""The selection of images to label next."""

import numpy as np

from ds3l_fast.analysis.active_learning import REASONS, select_queries
from ds3l_fast.solvers.closed_form import embedding_index
from ds3l_fast.solvers.closed_form.fitting import fit, refit
from tests.support.features import NUM_SEEN, compute_open_set_accuracy, make_dataset, repeat_classes, sample_features


def test_queries_find_unlabeled_classes_and_do_not_bias_threshold(monkeypatch):
    monkeypatch.setattr(embedding_index, "MAX_NODES", 150)  # so that some queries are not nodes
    accuracies = []
    for seed in range(4):
        features, labels, truth = make_dataset(seed=seed)
        result = fit(features, labels, NUM_SEEN)
        tensors = result.embedding, result.probabilities, result.unseen, labels >= 0
        queries = select_queries(*(tensor.numpy() for tensor in tensors), 10)
        assert set(truth[queries.rows[:2]].tolist()) == {3, 4} and queries.reasons[0] == "rejected"
        assert set(queries.reasons) <= set(REASONS) and len(set(queries.rows)) == 10
        labels[queries.rows] = truth[queries.rows]
        accuracies.append(compute_open_set_accuracy(refit(result.embedding_index, labels, 5), truth, 5))
    assert np.mean(accuracies) > 0.97 and min(accuracies) > 0.94


def test_queries_exclude_labeled_images_and_duplicates():
    embedding, rows = sample_features(repeat_classes(3, 3)).flatten(1).numpy(), np.arange(6)
    duplicate_of = np.array([-1, 0, -1, -1, 3, -1])
    queries = select_queries(embedding, np.ones((6, 1)), rows < 0, rows == 1, 9, duplicate_of=duplicate_of)
    assert sorted(queries.rows) == [2, 3, 5]
