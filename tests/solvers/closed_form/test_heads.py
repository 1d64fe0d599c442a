"""The pool's weights in the DS3L head."""

import pytest
import torch

from ds3l_fast.solvers.closed_form.embedding_index import build_embedding_index
from ds3l_fast.solvers.closed_form.fitting import ClosedFormOptions, fit, refit
from ds3l_fast.solvers.closed_form.heads import InnerProblem, learn_weight_net
from ds3l_fast.solvers.closed_form.labeled_set import build_labeled_set
from tests.support.features import NUM_SEEN, fit_default_dataset, make_dataset


@pytest.mark.parametrize("are_pseudo_labels_correct", [True, False])
def test_weight_net_weights_pool_by_effect_on_held_out_labels(are_pseudo_labels_correct):
    features, labels, truth = make_dataset((10, 10, 10), (60,) * 3)
    index = build_embedding_index(features, labels)
    labeled, _ = build_labeled_set(index, labels, NUM_SEEN)
    noisy = labeled._replace(embedding=labeled.embedding + 0.5 * torch.randn(30, 32, generator=torch.manual_seed(0)))
    targets = torch.eye(NUM_SEEN + 1)[(truth[index.node_rows] + (not are_pseudo_labels_correct)) % NUM_SEEN]
    is_held_out, ones = torch.arange(30) % 10 > 1, torch.ones(len(targets))
    problem = InnerProblem(noisy.select_rows(~is_held_out), index.node_embedding, ones, targets, 0 * ones)
    weight = float(learn_weight_net([(problem, labeled.select_rows(is_held_out))])(torch.tensor(0.0)))
    assert weight > 0.6 if are_pseudo_labels_correct else weight < 0.4  # it starts at 0.5


def test_fit_uses_learned_weights():
    result = fit(*make_dataset(noise=2.5)[:2], NUM_SEEN)
    assert (result.weight - result.seen_score.sigmoid()).abs().max() > 0.02  # the sigmoid is the initial weight net


def test_uniform_and_oracle_weights_change_pool_head():
    _, labels, truth, result = fit_default_dataset()
    uniform, oracle = (
        refit(result.embedding_index, labels, NUM_SEEN, ClosedFormOptions(weights, guard=False))
        for weights in ("uniform", truth < NUM_SEEN)
    )
    assert (uniform.weight == 1).all() and torch.equal(oracle.weight, (truth < NUM_SEEN).float())
    assert not torch.allclose(uniform.model.decision.pool_head, oracle.model.decision.pool_head, atol=0.1)
