"""Clusters of rejected images, on synthetic features."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from ds3l_fast.analysis.clustering import NO_CLUSTER, cluster_ood_samples, select_representatives
from ds3l_fast.solvers.closed_form.fitting import fit
from tests.support.features import (
    CENTERS,
    NUM_SEEN,
    append_unlabeled,
    compute_fraction,
    fit_default_dataset,
    make_dataset,
    repeat_classes,
    sample_features,
)
from tests.support.processes import run_python


@pytest.mark.parametrize("sizes", [(40,), (90, 50, 20), (30,) * 12])
def test_cluster_count_is_inferred_from_relu_features(sizes):
    truth = repeat_classes(100, *sizes)
    clusters = cluster_ood_samples(sample_features(truth).flatten(1).relu().numpy(), truth.numpy() > 0)
    assert clusters.sizes.tolist() == list(sizes) and (clusters.cluster_ids[:100] == NO_CLUSTER).all()
    assert all(len(truth[rows].unique()) == 1 for rows in clusters.typical_rows)


def test_clusters_follow_classes_when_backgrounds_dominate():
    rng = np.random.default_rng(0)
    classes, backgrounds = rng.integers(7, size=900), rng.normal(size=(900, 3))
    centers = rng.normal(size=(10, 96))
    features = centers[classes] + 2 * backgrounds @ centers[7:] + 0.7 * rng.normal(size=(900, 96))
    is_unseen = classes >= 4
    without_labels = cluster_ood_samples(features, is_unseen).cluster_ids[is_unseen]
    with_labels = cluster_ood_samples(features, is_unseen, classes=np.minimum(classes, 3)).cluster_ids[is_unseen]
    assert adjusted_rand_score(classes[is_unseen], without_labels) < 0.6
    assert adjusted_rand_score(classes[is_unseen], with_labels) > 0.9


@pytest.mark.parametrize("accepted_classes", [[], [0], [0, 1], [0, 0, 5, 5]])
def test_clustering_works_without_within_class_scatter(accepted_classes):
    features = np.random.default_rng(0).normal(size=(len(accepted_classes) + 3, 4))
    classes = np.array([*accepted_classes, -1, -1, -1])
    clusters = cluster_ood_samples(features, classes < 0, classes=classes)
    assert clusters.sizes.tolist() == [3] and np.isfinite(clusters.typicality).all()


def test_representatives_span_core_and_skip_duplicates():
    rows = np.arange(100)
    representatives = select_representatives(rows, np.where(rows % 2, rows - 1, -1))
    assert len(set(representatives)) == 12 and not (representatives % 2).any()
    assert representatives[0] == 0 and 70 < representatives[-1] < 80


def test_typical_labels_match_no_cluster():
    _, labels, _, result = fit_default_dataset()
    assert result.find_cluster_class_matches(labels) == []


def test_class_with_atypical_labels_matches_its_rejected_cluster():
    features, labels, truth = make_dataset()
    features[:5] += 1.1 * CENTERS[9]
    features, labels = append_unlabeled(features, labels, sample_features(repeat_classes(30), 1) + 1.1 * CENTERS[9])
    result = fit(features, labels, NUM_SEEN)
    (match,) = result.find_cluster_class_matches(labels)
    is_member = result.cluster_ood_samples().cluster_ids[: len(truth)] == match.cluster_id
    assert match.label == 0 and compute_fraction(truth[is_member] == 0) > 0.9


def test_analysis_modules_do_not_import_torch():
    imports = "from ds3l_fast.analysis import active_learning, clustering, label_issues"
    process = run_python("-c", f"import sys; {imports}; print('torch' in sys.modules)")
    assert process.stdout.strip() == "False", process.stderr
