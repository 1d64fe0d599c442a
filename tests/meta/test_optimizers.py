"""The optimizers against torch's. Both engines share them, so engine parity cannot validate them."""

from functools import partial

import pytest
import torch
from torch import nn

from ds3l_fast.meta import optimizers
from ds3l_fast.meta.functional_module import FunctionalModule
from ds3l_fast.meta.optimizers import OptimizerConfig, OptimizerState
from ds3l_fast.meta.parity import compute_relative_error

WEIGHT_DECAY = 0.3


def measure_update_error(config, lr, torch_optimizer_class, **torch_options):
    """Return the relative error of a convolution weight's displacement after ten random gradients."""
    torch.manual_seed(0)
    layer = nn.Conv2d(9, 4, 1, bias=False).double()
    network = FunctionalModule(layer, torch.ones(2, 9, 1, 1).double(), torch.float64, channels_last=False)
    initial = network.read_flat_state()[0]
    state, parameter = OptimizerState.from_parameters(initial), nn.Parameter(initial.view(4, 9).clone())
    torch_optimizer = torch_optimizer_class([parameter], lr=0.01, weight_decay=WEIGHT_DECAY, **torch_options)
    for gradient in torch.randn(10, len(initial), dtype=torch.float64):
        state, _ = optimizers.apply_optimizer(state, gradient, initial.new_tensor(lr), config, network)
        parameter.grad = gradient.view(parameter.shape)
        torch_optimizer.step()
    return compute_relative_error(state.theta - initial, parameter.detach().flatten() - initial)


@pytest.mark.parametrize(
    ("name", "torch_optimizer_class", "torch_options"),
    [("sgd", torch.optim.SGD, {"momentum": 0.9}), ("adam", torch.optim.AdamW, {"betas": (0.9, 0.99)})],
)
def test_elementwise_optimizer_matches_torch(name, torch_optimizer_class, torch_options):
    config = OptimizerConfig(name, momentum=0.9, weight_decay=WEIGHT_DECAY)
    assert measure_update_error(config, 0.01, torch_optimizer_class, **torch_options) < 1e-12


def test_muon_matches_torch_with_nesterov_momentum():
    """torch orthogonalizes in bfloat16, which determines the tolerance."""
    config = OptimizerConfig("muon", momentum=0.9, weight_decay=WEIGHT_DECAY, muon_lr_multiplier=5.0)
    muon = partial(torch.optim.Muon, momentum=0.9, ns_steps=optimizers.NEWTON_SCHULZ_STEPS)
    assert measure_update_error(config, 0.002, muon) < 0.02
    assert measure_update_error(config, 0.002, muon, nesterov=False) > 0.05
