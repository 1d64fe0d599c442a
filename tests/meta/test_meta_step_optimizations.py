"""The optimizations of `MetaStep`'s traced passes: each preserves the results, and saves work or memory."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models.resnet import BasicBlock

from ds3l_fast.bench.measurement import measure_peak_megabytes
from ds3l_fast.meta.functional_module import FunctionalModule
from ds3l_fast.meta.passes import TracedPasses
from ds3l_fast.meta.torch_internals import rewrites
from ds3l_fast.meta.torch_internals.token_pruning import TokenPruningMode
from ds3l_fast.meta.torch_internals.tracing import Compiler, Subgraph, get_inputs_and_outputs, trace_functional_graph
from tests.meta.test_meta_step import assert_steps_match, make_batch, make_meta_step


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


@pytest.fixture
def skip_inductor(monkeypatch):
    """Run the graphs that Inductor would receive eagerly."""
    monkeypatch.setattr(Compiler, "compile_and_run", lambda _, module, inputs: (module.forward, module(*inputs)))


def count_flops(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_flop_counts()["Global"]


def test_vision_transformer_matches_double_backward_and_skips_unread_tokens(skip_inductor):
    model = VisionTransformer(8, 2, 1, num_classes=3, embed_dim=16, depth=1, num_heads=2, init_values=0.5)
    meta_step = assert_steps_match(model, partial(make_batch, (1, 8, 8)), step_count=1, compile=True)
    assert meta_step.dropped == {}
    (trace,), images = meta_step._passes._traces.values(), make_batch((1, 8, 8))[0]
    traced, eager = (
        count_flops(lambda run=run: run(images)) for run in (partial(trace.run_forward, is_inner=False), model)
    )
    assert sum(traced.values()) < sum(eager.values()) / 2


def mutate_operand(x):
    result = (doubled := 2 * x) + x
    doubled.zero_()
    return result


def apply_in_no_grad(x):
    with torch.no_grad():
        return x * x


TOKEN_FUNCTIONS = [
    lambda x: F.linear(x, torch.eye(4).roll(1, 0), torch.arange(4.0)),
    lambda x: F.layer_norm(x, (4,)),
    lambda x: F.layer_norm(x, (4, 4)),
    lambda x: F.gelu(x) * torch.arange(4.0)[:, None],
    lambda x: x + x.mean(1, keepdim=True),
    lambda x: x + x.transpose(1, -1) + x.transpose(0, 1),
    lambda x: x.reshape(4, 4, 2, 2).transpose(2, 3).reshape(4, 4, 4),
    lambda x: x.reshape(4, 2, 8).transpose(1, 2).reshape(4, 4, 4),
    lambda x: F.scaled_dot_product_attention(x, x, x, scale=0.1),
    lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    lambda x: F.dropout(x, 0.3),
    lambda x: F.dropout(x, 0.3, training=False),
    mutate_operand,
    apply_in_no_grad,
]


@pytest.mark.parametrize("index", [0, -1])
def test_pruned_token_equals_the_slice_of_random_compositions(index):
    for _ in range(200):
        x = source = torch.randn(4, 4, 4, requires_grad=True)
        functions = [TOKEN_FUNCTIONS[choice] for choice in torch.randint(len(TOKEN_FUNCTIONS), (3,)).tolist()]
        with TokenPruningMode("cpu"):
            for function in functions:
                x = function(x)
            x = x + source
            token = x[:, index]
        assert token.data_ptr() != x[:, index].data_ptr()
        actual, expected = (
            (y, *torch.autograd.grad(y.square().sum(), source, retain_graph=True)) for y in (token, x[:, index])
        )
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def test_mutation_through_a_pruned_token_is_refused():
    with pytest.raises(RuntimeError, match="in place"), TokenPruningMode("cpu"):
        (torch.ones(2, 2, 2) * 2)[:, 0].zero_()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_transformer_layers_are_rewritten_only_on_a_cpu(device):
    x = torch.ones(2, 4, device=device)
    module = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.GELU()).to(device)
    network = FunctionalModule(module, x, torch.float32, channels_last=False)
    forward_code = TracedPasses(network, x, x[:, :0], True, Compiler(True))._passes._forward._module.code
    assert ("gelu_backward" in forward_code) == ("native_layer_norm" not in forward_code) == (device == "cpu")


def test_weight_gradient_as_a_product_matches_double_backward(monkeypatch):
    monkeypatch.setattr(rewrites, "MIN_FILTERS_FOR_PRODUCT", 1)
    model = nn.Sequential(nn.Conv2d(2, 4, (3, 2), (2, 1), (1, 0)), nn.Tanh(), nn.Conv2d(4, 3, 3), nn.Flatten())
    meta_step = assert_steps_match(model, partial(make_batch, (2, 6, 4)), step_count=1)
    assert meta_step.dropped == {}
    assert next(iter(meta_step._passes._traces.values()))._passes._backward._module.code.count("aten.unfold") == 4


def test_compiled_passes_save_only_the_outputs_of_convolutions(skip_inductor):
    model = nn.Sequential(nn.Conv2d(1, 3, 3), BasicBlock(3, 3), BasicBlock(3, 3), nn.Conv2d(3, 3, 3), nn.Flatten())
    meta_step = assert_steps_match(model, partial(make_batch, (1, 5, 5)), step_count=1, compile=True)
    assert meta_step.dropped == {}
    trace = next(iter(meta_step._passes._traces.values()))
    _, saved = trace._passes.forward(trace._gather_inputs([make_batch((1, 5, 5))[0]], copy_parameters=False))
    assert sum(tensor.shape == (6, 3, 3, 3) for tensor in saved) == 4  # the first convolution is recomputed
    assert sum(tensor.shape == (3, 3, 3, 3) for tensor in saved) == 5  # the weights, and no converted copy


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_subgraph_releases_each_input_after_its_last_use(is_compiled):
    def multiply_matrices(*matrices):
        return [matrices[0] @ matrices[1] @ matrices[2] @ matrices[3]]

    def make_inputs():
        return [torch.eye(64) for _ in range(4)]

    traced = trace_functional_graph(multiply_matrices, *make_inputs(), for_inductor=is_compiled)
    subgraph = Subgraph(traced, *get_inputs_and_outputs(traced), Compiler(is_compiled), minimize_memory=True)
    assert subgraph(make_inputs())[0].equal(torch.eye(64))
    megabytes = measure_peak_megabytes(lambda: subgraph(make_inputs()), torch.device("cpu"))
    assert megabytes < 5.5 * torch.eye(64).nbytes / 1e6


@pytest.mark.slow
def test_transformer_is_traced_under_autocast():
    model = VisionTransformer(4, 2, 1, num_classes=3, embed_dim=8, depth=1, num_heads=2)
    meta_step, batch = make_meta_step(model), make_batch((1, 4, 4), dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        meta_step(batch, batch, lambda _, losses: losses)
    assert meta_step.dropped == {}
