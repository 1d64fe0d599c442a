"""The meta-gradient against independent computations of it."""

import copy

import pytest
import torch
from torch import nn

from ds3l_fast.meta import optimizers
from ds3l_fast.meta.functional_module import FunctionalModule
from ds3l_fast.meta.inputs import StepFlags
from ds3l_fast.meta.meta_gradient import FusedMetaGradient, compute_reference_meta_gradient
from ds3l_fast.meta.parity import compute_relative_error
from ds3l_fast.meta.passes import TracedPasses
from ds3l_fast.meta.torch_internals.tracing import Compiler
from tests.support.trainers import make_small_network, make_small_trainer


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_reference_matches_finite_differences(optimizer, monkeypatch):
    module = make_small_network(batch_norm=True, dropout=True)
    trainer = make_small_trainer(module, base="pi", engine="reference", optimizer=optimizer, coefficient=10.0, lr=0.01)
    trainer.train_step()
    if optimizer == "adam":  # make the second moment independent of this step's gradient, as the Jacobian assumes
        monkeypatch.setattr(optimizers, "ADAM_BETA2", 1 - 1e-13)
        trainer.state.model.step_count.fill_(1e15)
    objective, flags = trainer.objective, StepFlags(unlabeled=True, meta=True)
    inputs, compute_weights = trainer.sample_step_inputs(1, flags)[0], objective.weight_net.compute_batch_weights

    def run_step(weight_offset):
        monkeypatch.setattr(
            objective.weight_net,
            "compute_batch_weights",
            lambda *arguments: (compute_weights(*arguments)[0] + weight_offset, weight_offset),
        )
        state, engine = copy.deepcopy(trainer.state), copy.copy(trainer.engine)
        meta_grad, outer_batch = engine.train_step(state, inputs, flags).meta_grad, engine._labeled_input
        outer_logits = engine._compute_logits(state.model.theta, outer_batch)
        return objective.compute_labeled_loss(outer_logits, outer_batch.target), meta_grad

    offsets = 1e-5 * torch.eye(8, dtype=torch.float64)
    expected = torch.stack([(run_step(offset)[0] - run_step(-offset)[0]) / 2e-5 for offset in offsets])
    actual = run_step(0 * offsets[0])[1]
    assert actual.abs().min() > 1e-9
    assert compute_relative_error(actual, expected) < 1e-5


def test_fused_engine_matches_torchopt():
    from ds3l_fast.bench.torchopt_engine import TorchOptEngine

    options = {"base": "pi", "optimizer": "sgd", "lr": 0.05, "coefficient": 10.0}
    fused = make_small_trainer(make_small_network(), **options)
    torchopt = make_small_trainer(make_small_network(), engine="reference", **options)
    torchopt.engine = TorchOptEngine(torchopt.objective)
    for _ in range(4):
        assert compute_relative_error(fused.train_step().meta_grad, torchopt.train_step().meta_grad) < 1e-7


def test_jvp_matches_double_backward_without_trainer():
    """A regression loss on 1-D signals, with no settings, images or engine."""
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Flatten(), nn.Linear(12, 2)).double()
    x, targets = torch.randn(5, 2, 6, dtype=torch.float64), torch.randn(5, 2, dtype=torch.float64)
    network, noise = FunctionalModule(module, x, torch.float64, channels_last=False), x.new_empty(5, 0)
    (theta, running_stats), layout = network.read_flat_state(), network.parameter_layout
    weights, outer_gradient = torch.rand(5, dtype=torch.float64, requires_grad=True), torch.randn_like(theta)
    coefficient, leaf = theta.new_tensor(3.0), theta.clone().requires_grad_()

    losses = (network(layout.unflatten(leaf), x, noise) - targets).square().sum(1)
    (gradient,) = torch.autograd.grad(coefficient * (weights * losses).mean(), leaf, create_graph=True)
    state = optimizers.OptimizerState.from_parameters(theta)
    updated, jacobian = optimizers.apply_sgd(state, gradient, theta.new_tensor(0.1), beta=0.9, weight_decay=0.0)
    expected = compute_reference_meta_gradient(updated.theta, weights, outer_gradient)

    compiler = Compiler(enabled=False)
    passes = TracedPasses(network, x, noise, with_tangent=True, compiler=compiler)
    outputs, _, saved = passes.forward(theta, running_stats, x, noise)
    compute_meta_gradient = FusedMetaGradient(layout, compiler, use_kernels=False)
    actual = compute_meta_gradient(passes, saved, 2 * (outputs - targets), coefficient, jacobian, outer_gradient)
    assert compute_relative_error(actual, expected) < 1e-12
