import copy

import pytest
import torch
from torch.utils import _pytree as pytree

from ds3l_fast.meta.state import TrainingState
from tests.support.trainers import make_small_network, make_small_trainer


def test_state_dict_contains_every_tensor_once():
    state = TrainingState.from_parameters(torch.ones(3), torch.ones(2), torch.ones(1))
    assert sorted(map(id, state.state_dict().values())) == sorted(map(id, pytree.tree_leaves(state)))


@pytest.mark.parametrize("engine", ["fused", "reference"])
def test_non_finite_step_changes_no_state(engine):
    trainer = make_small_trainer(make_small_network(batch_norm=True), base="temporal-ensembling", engine=engine)
    trainer.train_step()
    expected = copy.deepcopy(trainer.state.state_dict())
    trainer.pool_state.importance.fill_(torch.nan)
    trainer.train_step()
    torch.testing.assert_close(trainer.state.state_dict(), expected, rtol=0, atol=0)
