import pytest
from torch import autograd, nn

from ds3l_fast import InputError
from ds3l_fast.core.fallbacks import FallbackLog
from ds3l_fast.meta.reference import ReferenceEngine
from tests.support.trainers import make_small_network, make_small_trainer

# The keys of a checkpoint file since format 2.
CHECKPOINT_KEYS = {
    *(
        f"{owner}.{name}"
        for owner in ("model", "weight_net")
        for name in ("theta", "momentum", "second_moment", "steps")
    ),
    *("average", "running", "carried", "totals", "seen_score", "importance", "graph_target", "ensemble"),
}


def test_checkpoint_keys_are_stable():
    assert make_small_trainer(make_small_network()).state_dict().keys() == CHECKPOINT_KEYS


@pytest.mark.parametrize("missing_key", ["model.momentum", "importance"])
def test_checkpoint_with_missing_tensor_is_rejected(missing_key):
    trainer = make_small_trainer(make_small_network())
    tensors = {key: tensor for key, tensor in trainer.state_dict().items() if key != missing_key}
    with pytest.raises(InputError, match=f"lacks the tensors .'{missing_key}'"):
        trainer.load_state_dict(3, tensors)


def test_unknown_pool_table_is_rejected():
    trainer = make_small_trainer(make_small_network())
    with pytest.raises(KeyError, match="score"):
        trainer.pool_state.update_tables({"score": trainer.pool_state.seen_score})


def test_building_classifier_does_not_affect_training():
    control, trainer = (
        make_small_trainer(make_small_network(batch_norm=True, dropout=True), base="pi") for _ in range(2)
    )
    for _ in range(3):
        trainer.build_classifier()
        control.train_step()
        trainer.train_step()
    assert trainer.state.model.theta.equal(control.state.model.theta)


class ReverseModeOnlyLayer(nn.Module):
    class DoubleFunction(autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, grad: 2 * grad)

    def forward(self, x):
        return self.DoubleFunction.apply(x)


def test_module_without_forward_mode_falls_back_to_reference_engine(capsys):
    module = nn.Sequential(make_small_network(), ReverseModeOnlyLayer())
    trainer = make_small_trainer(module, base="vat", fallbacks=FallbackLog(strict=False))
    assert isinstance(trainer.engine, ReferenceEngine)
    (message,) = capsys.readouterr().err.splitlines()
    assert "jvp" in message
    assert trainer.train_step().meta_grad.abs().sum() > 0
