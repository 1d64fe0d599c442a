"""The rewritten graphs that Inductor receives, run eagerly against the reference. Compiling them would take minutes."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from ds3l_fast.meta.torch_internals.tracing import Compiler, TracedFunction
from ds3l_fast.models import architectures
from tests.support.trainers import assert_trainers_match, make_small_trainer, make_trainer_pair


@pytest.fixture
def graph_sources(monkeypatch):
    """Replace compilation by eager execution, and collect the source code of each graph."""
    sources = []

    def record_and_run(compiler, module, arguments):
        sources.append(module.code)
        return module, module(*arguments)

    monkeypatch.setattr(Compiler, "compile_and_run", record_and_run)
    return sources


@pytest.mark.parametrize("optimizer", ["sgd", "muon"])
def test_decomposed_batch_norm_matches_reference(optimizer, graph_sources):
    module = architectures.build_wide_resnet(10, 1, 3, 4)
    assert_trainers_match(*make_trainer_pair(module, base="pi", optimizer=optimizer, compile="on"), steps=3)
    assert not any("native_batch_norm.default" in source for source in graph_sources)


def test_jvp_has_one_convolution_per_layer(graph_sources):
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ELU(), nn.Conv2d(4, 4, 6), nn.Flatten())
    assert_trainers_match(*make_trainer_pair(module, base="pi", compile="on"), steps=1)
    assert max(source.count("aten.convolution.default") for source in graph_sources) == 2


def test_jvp_skips_convolution_of_zero_input_tangent():
    def count_convolution_flops(weights):
        trainer = make_small_trainer(nn.Sequential(nn.Conv2d(3, 4, 8), nn.Flatten()), base="pi", weights=weights)
        trainer.train_step()
        with FlopCounterMode(display=False) as counter:
            trainer.train_step()
        return counter.get_flop_counts()["Global"][torch.ops.aten.convolution]

    assert 3 * count_convolution_flops("learned") == 4 * count_convolution_flops("uniform")


def add_zero_padded_shortcuts(x, branches):
    first_channels = x.new_zeros(x.shape)
    first_channels[:, :2] = x[:, :2]
    last_channels = torch.zeros(x.shape, dtype=x.dtype)
    last_channels[:, 2:] = x[:, 2:]
    return (branches[0](x) + last_channels) + first_channels


BRANCH_SUMS = {
    "zero-padded": add_zero_padded_shortcuts,
    "three-terms": lambda x, branches: branches[0](x) + branches[1](x.relu()) + branches[2](x.tanh()),
    "broadcast": lambda x, branches: branches[0](x) + branches[1](x.mean((2, 3), keepdim=True)),
    "doubled": lambda x, branches: (y := branches[0](x)) + y,
}


class BranchBlock(nn.Module):
    def __init__(self, sum_branches):
        super().__init__()
        self.sum_branches = sum_branches
        self.branches = nn.ModuleList(nn.Conv2d(4, 4, 1, bias=False) for _ in range(3))

    def forward(self, x):
        return self.sum_branches(x, self.branches)


@pytest.mark.parametrize("name", BRANCH_SUMS)
def test_rewrites_preserve_sums_in_module(name, graph_sources):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 4, 1), BranchBlock(BRANCH_SUMS[name]), nn.Flatten(), nn.Linear(256, 4))
    fused, reference = make_trainer_pair(module, base="pi", optimizer="sgd", compile="on", labeled_batch=6)
    assert fused.settings.engine == "fused"
    assert_trainers_match(fused, reference, steps=2)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_traced_function_distinguishes_inputs_that_were_aliased_when_traced(is_compiled):
    function, one = TracedFunction(lambda x, y: x - 2 * y, Compiler(is_compiled)), torch.ones(1)
    assert function(one, one) == -1
    assert function(one, 5 * one) == -9
