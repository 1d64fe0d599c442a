"""The script that trains the decision network."""

from ds3l_fast.bench.studies.open_set.random_tasks import LabelingState
from ds3l_fast.bench.studies.open_set.train_decision_network import (
    compute_loss,
    initialize_weights,
    make_example,
    train_network,
)
from ds3l_fast.core.labels import UNSEEN
from ds3l_fast.solvers.closed_form.decision_network import load_network_weights
from tests.support.features import NUM_SEEN, fit_default_dataset


def test_training_reduces_loss_and_gives_shipped_shapes():
    features, labels, truth, result = fit_default_dataset()
    example = make_example(LabelingState(result, labels, truth.where(truth < NUM_SEEN, UNSEEN), features[:0]))
    weights, shipped = train_network([example] * 4, epoch_count=12), load_network_weights()
    assert compute_loss(weights, example) < 0.5 * compute_loss(initialize_weights([example]), example)
    assert {name: weights[name].shape for name in weights} == {name: shipped[name].shape for name in shipped}
