"""The decision network and its evidence: symmetry, rank statistics, and newly labeled classes."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ds3l_fast.solvers.closed_form.decision_network import compute_readout, load_network_weights
from ds3l_fast.solvers.closed_form.evidence import compare_ranks
from ds3l_fast.solvers.closed_form.fitting import fit
from tests.support.features import NUM_SEEN, compute_open_set_accuracy, fit_default_dataset, make_dataset


@settings(max_examples=6)
@given(st.permutations(range(NUM_SEEN + 1)))
def test_readout_is_equivariant_to_column_order(order):
    result, order = fit_default_dataset()[3], torch.tensor(order)
    evidence, expected = result.evidence, result.model.readout
    permuted = evidence._replace(
        pair_statistics=evidence.pair_statistics[:, order],
        node_columns=order.argsort()[evidence.node_columns],
        has_labels=evidence.has_labels[order],
    )
    actual = compute_readout(load_network_weights(), permuted)
    torch.testing.assert_close(actual.cluster_logits, expected.cluster_logits[:, order], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(actual.node_state, expected.node_state, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("label_rows", "has_deficit"), [(slice(5, None, 10), False), (slice(-40, None), True)])
def test_rank_deficit_shows_pool_region_without_labels(label_rows, has_deficit):
    label_weights = torch.zeros(400)
    label_weights[label_rows] = 1
    scores, columns = torch.linspace(-5, 9, 400), torch.zeros(400, dtype=torch.int64)
    quantile, _, deficit, *_ = compare_ranks(scores, columns, 1 - label_weights, label_weights)
    assert 0.45 < quantile[200] < 0.6
    assert deficit[200] > 4 if has_deficit else deficit.abs().max() < 0.5


@pytest.mark.parametrize("seed", range(3))
def test_class_with_one_atypical_label_is_predicted_for_its_cluster(seed):
    features, labels, truth = make_dataset((8, 8, 8, 1), (100,) * 4, seed)
    features[24] = torch.lerp(features[24], features[0], 0.55)  # a correction: it resembles the class it was given
    assert compute_open_set_accuracy(fit(features, labels, 4), truth, 4) > 0.9


def test_fit_leaves_global_random_state_unchanged():
    load_network_weights.cache_clear()
    state = torch.get_rng_state()
    fit(*make_dataset(pool=(10,) * 4)[:2], NUM_SEEN)
    assert torch.equal(torch.get_rng_state(), state)
