import pytest
import torch
from torch import nn

from ds3l_fast import Split, train
from tests.support.trainers import make_small_trainer


@pytest.mark.parametrize("engine", ["fused", "reference"])
def test_weight_net_learns_to_upweight_correct_targets(engine):
    """The weights start constant. Half of the pool has wrong targets and a low `seen_score`."""
    torch.manual_seed(0)
    labels = torch.arange(260) % 3
    x = torch.randn(260, 6) + 2 * torch.eye(6)[labels]
    split, is_correct = Split.from_tensors((x[:60], labels[:60]), x[60:]), torch.arange(200) < 100
    options = {"augment": "features", "labeled_strength": 0.0, "student_strength": 0.1, "unlabeled_batch": 32}
    options |= {"graph_targets": 1.0, "gate_slope": 0.0, "lr": 0.03}
    trainer = make_small_trainer(nn.Linear(6, 3), split, engine=engine, **options)
    seen_score, targets = 2.0 * is_correct - 1, torch.eye(3)[(labels[60:] + ~is_correct) % 3]
    trainer.pool_state.update_tables({"seen_score": seen_score, "graph_target": targets})
    for _ in range(120):
        trainer.train_step()
    weights = trainer.objective.weight_net(trainer.state.weight_net.theta, None, seen_score.double())
    assert weights[is_correct].mean() > 3 * weights[~is_correct].mean()


def test_scores_contain_learned_weights(tmp_path):
    run = train("digits", out=tmp_path, steps=60, gate_slope=0.0, device="cpu", quiet=True)
    assert len({row["weight"] for row in run.scores()}) > 100
