"""Importance sampling of the pool."""

import pytest
import torch

from ds3l_fast.meta.inputs import StepFlags
from tests.support.trainers import make_small_network, make_small_trainer


def test_importance_weighted_samples_estimate_pool_mean():
    trainer = make_small_trainer(make_small_network(False, False), gate_slope=3.0)
    pool_state = trainer.pool_state
    pool_state.update_sampling_weights(trainer.state.weight_net.theta)
    indices = [trainer.sample_step_inputs(step, StepFlags(unlabeled=True))[1] for step in range(500)]
    samples, pool_mean = pool_state.gather_weight_inputs(torch.cat(indices)), float(pool_state.seen_score.mean())
    assert samples.seen_score.mean() > pool_mean + 0.3
    assert (samples.seen_score * samples.importance).mean() == pytest.approx(pool_mean, abs=0.1)
