"""`MetaStep` against an independent double backward."""

import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, AdamW
from torchvision.models.resnet import BasicBlock

from ds3l_fast import InputError, MetaStep
from ds3l_fast.meta.custom_loop import pass_selection
from ds3l_fast.meta.parity import compute_relative_error
from ds3l_fast.meta.passes import PartitionedPasses
from ds3l_fast.meta.torch_internals.tracing import Compiler
from tests.support.double_backward import compute_expected_step
from tests.support.fake_cuda import install_fake_cuda_graphs

cross_entropy = partial(F.cross_entropy, reduction="none")


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


class Lambda(nn.Module):
    """Calls `function(self, inputs)`, with `layers` as submodules."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, inputs):
        return self.function(self, inputs)


def make_mlp(*middle):
    return nn.Sequential(nn.Linear(4, 5), *middle, nn.Tanh(), nn.Linear(5, 3))


def make_batch(shape=(4,), size=6, dtype=torch.float64):
    return torch.randn(size, *shape, dtype=dtype), torch.randint(3, (size,))


def make_meta_step(model, optimizer=None, compute_losses=cross_entropy, **options):
    optimizer = optimizer or SGD(model.parameters(), 0.1, momentum=0.9)
    return MetaStep(model, optimizer, compute_losses, lambda *args: compute_losses(*args).mean(), **options)


def assert_steps_match(
    model,
    make_batch=make_batch,
    optimizer=None,
    compute_losses=cross_entropy,
    step_count=2,
    before_step=None,
    **options,
):
    """Compare the weight gradient, the parameters and the buffers after each step, and return the `MetaStep`."""
    model.double()
    optimizer = optimizer or SGD(model.parameters(), 0.1, momentum=0.9)
    meta_step = make_meta_step(model, optimizer, compute_losses, **options)
    for index in range(step_count):
        optimizer.zero_grad()
        if before_step:
            before_step(index)
        inner, outer = make_batch(), make_batch()
        weights = torch.rand(len(inner[1]), dtype=torch.float64, requires_grad=True)
        state, weight_gradient = compute_expected_step(model, optimizer, compute_losses, inner, outer, weights)
        result = meta_step(inner, outer, lambda *_, weights=weights: weights)
        assert compute_relative_error(result.weight_gradient, weight_gradient) < 1e-8
        assert weights.grad.equal(result.weight_gradient)
        torch.testing.assert_close(model.state_dict(), state, rtol=1e-8, atol=1e-9)
    return meta_step


ARCHITECTURES = {
    "resnet": (
        (3, 6, 6),
        lambda: nn.Sequential(
            nn.Conv2d(3, 4, 3),
            nn.MaxPool2d(2),
            BasicBlock(4, 4),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(4, 3),
        ),
    ),
    "conv1d": (
        (2, 7),
        lambda: nn.Sequential(
            nn.Conv1d(2, 4, 3, bias=False), nn.BatchNorm1d(4), nn.GELU(), nn.Conv1d(4, 3, 5), nn.Flatten()
        ),
    ),
    "transformer": (
        (3, 4),
        lambda: nn.Sequential(
            nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), nn.Flatten(), nn.Linear(12, 3)
        ),
    ),
    "lstm": ((3, 4), lambda: Lambda(lambda self, x: self.lstm(x)[0][:, -1], lstm=nn.LSTM(4, 3, batch_first=True))),
    "view": ((3, 2, 2), lambda: Lambda(lambda self, x: self.conv(x).view(len(x), -1), conv=nn.Conv2d(3, 3, 1))),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_forward_mode_matches_double_backward(name):
    shape, build_model = ARCHITECTURES[name]
    model = build_model()
    optimizer = AdamW(model.parameters(), 0.01, eps=1e-6)
    assert assert_steps_match(model, partial(make_batch, shape), optimizer).dropped == {}


@pytest.mark.parametrize(
    "build_optimizer",
    [
        partial(SGD, weight_decay=0.1),
        partial(SGD, momentum=0.8, dampening=0.3, maximize=True),
        partial(SGD, momentum=0.8, nesterov=True),
        partial(Adam, weight_decay=0.1, betas=(0.5, 0.6), amsgrad=True),
    ],
)
def test_optimizer_options_groups_and_scheduler_are_followed(build_optimizer):
    model = make_mlp()
    groups = [{"params": model[0].parameters(), "lr": 0.3}, {"params": [model[2].weight]}]  # not model[2].bias
    optimizer = build_optimizer(groups, lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    assert_steps_match(model, optimizer=optimizer, step_count=3, before_step=lambda index: index and scheduler.step())


def test_existing_gradient_is_part_of_the_step():
    model = make_mlp()
    assert_steps_match(
        model,
        optimizer=Adam(model.parameters(), 0.1),
        before_step=lambda _: model(make_batch()[0]).square().mean().backward(),
    )


def test_nested_inputs_and_outputs_with_an_unused_head():
    def forward(self, inputs):
        logits = self.mlp(self.embedding(inputs["tokens"]) * inputs["pair"][0] * inputs["pair"][1])
        return {"logits": logits, "extra": (self.head(logits), logits.argmax(1), None)}

    def make_nested_batch():
        x, labels = make_batch()
        return {"tokens": torch.randint(5, (6,)), "pair": (x, 2.0)}, labels

    model = Lambda(forward, mlp=make_mlp(), embedding=nn.Embedding(5, 4), head=nn.Linear(3, 2))
    optimizer = SGD(model.parameters(), 0.1, weight_decay=0.1)
    meta_step = assert_steps_match(model, make_nested_batch, optimizer, lambda out, y: cross_entropy(out["logits"], y))
    assert meta_step.dropped == {}
    assert model.head.weight.grad is None


def test_loss_may_couple_examples():
    assert_steps_match(make_mlp(), compute_losses=lambda z, _: cross_entropy(z @ z.T, torch.arange(len(z))))


def test_loss_without_second_derivative_is_supported():
    def compute_ctc_losses(logits, labels):
        lengths = torch.ones(len(labels), dtype=torch.long)
        return F.ctc_loss(logits.log_softmax(1)[None], labels[:, None], lengths, lengths, reduction="none")

    (x, labels), gradients = make_batch(), []
    for compute_losses in compute_ctc_losses, cross_entropy:  # equal for one frame and one symbol that is not blank
        torch.manual_seed(0)
        meta_step, batch = make_meta_step(make_mlp().double(), None, compute_losses), (x, labels.clamp(min=1))
        gradients.append(meta_step(batch, batch, lambda _, losses: losses).weight_gradient)
    assert compute_relative_error(*gradients) < 1e-8


def test_loss_may_read_parameters():
    model = make_mlp().double()
    temperature = nn.Parameter(torch.tensor(2.0, dtype=torch.float64))
    batch = make_batch()
    wrapper = Lambda(lambda self, x: self.mlp(x) * self.temperature.square(), mlp=model, temperature=temperature)
    _, expected = compute_expected_step(
        wrapper, SGD(wrapper.parameters(), 0.1), cross_entropy, batch, batch, torch.ones(6).double()
    )
    meta_step = make_meta_step(
        model, SGD(wrapper.parameters(), 0.1), lambda z, y: cross_entropy(z * temperature.square(), y)
    )
    actual = meta_step(batch, batch, lambda _, losses: torch.ones_like(losses)).weight_gradient
    assert compute_relative_error(actual, expected) < 1e-8


def test_other_batch_sizes_run_eagerly_until_they_are_frequent(monkeypatch):
    monkeypatch.setattr(pass_selection, "MIN_OCCURRENCES_TO_TRACE", 3)
    sizes, traced_sizes = iter([6, 6, 5, 6, 5, 6, 5, 6]), []
    trace_module = pass_selection.TracedModule
    monkeypatch.setattr(
        pass_selection, "TracedModule", lambda *args: traced_sizes.append(len(args[2])) or trace_module(*args)
    )
    assert_steps_match(make_mlp(nn.BatchNorm1d(5)), lambda: make_batch(size=next(sizes)), step_count=4)
    assert traced_sizes == [6, 5]


@pytest.mark.parametrize(
    "modify",
    [lambda m: m.eval(), lambda m: m[0].requires_grad_(False), lambda m: setattr(m[2], "negative_slope", 0.5)],
    ids=["eval", "freeze", "attribute"],
)
def test_changes_to_the_module_after_tracing_take_effect(modify):
    model = make_mlp(nn.BatchNorm1d(5), nn.LeakyReLU())
    assert assert_steps_match(model, before_step=lambda index: index and modify(model)).dropped == {}


def test_change_to_a_nested_attribute_takes_effect():
    config = SimpleNamespace(loss={"temperature": 1.0})
    model = Lambda(lambda self, x: self.mlp(x) / self.config.loss["temperature"], mlp=make_mlp(), config=config)
    assert_steps_match(model, before_step=lambda index: config.loss.update(temperature=1 + index))


def test_parameter_hook_added_after_tracing_takes_effect():
    model = make_mlp().double()
    meta_step = make_meta_step(model)
    meta_step(make_batch(), make_batch(), lambda _, losses: losses)
    model.zero_grad()
    for parameter in model.parameters():
        parameter.register_hook(torch.zeros_like)
    assert not meta_step(make_batch(), make_batch(), lambda _, losses: losses).weight_gradient.any()


def test_reassigned_buffer_is_updated_by_the_inner_batch_only():
    counter = Lambda(lambda self, x: setattr(self, "count", self.count + 1) or x)
    counter.register_buffer("count", torch.zeros(()))
    assert_steps_match(make_mlp(counter), step_count=3)
    assert counter.count == 3


def test_eval_mode_set_by_compute_weights_matches_the_fallback():
    """The second inner batch has the size of the first outer batch, which was traced in evaluation mode."""

    def run_steps(is_traced):
        torch.manual_seed(0)
        model = make_mlp(nn.BatchNorm1d(5)).double()
        if not is_traced:
            model.register_forward_hook(lambda *_: None)

        def compute_weights(_, losses):
            model.eval()
            return losses

        meta_step, results = make_meta_step(model), []
        for inner_size in 8, 6, 8:
            model.train().zero_grad()
            results.append(meta_step(make_batch(size=inner_size), make_batch(size=6), compute_weights))
        assert ("forward_mode" not in meta_step.dropped) == is_traced
        return results, model.state_dict()

    torch.testing.assert_close(run_steps(is_traced=True), run_steps(is_traced=False))


def test_outer_loss_that_calls_the_model_leaves_the_buffers_unchanged():
    model, inner_batch, outer_inputs = make_mlp(nn.BatchNorm1d(5)).double(), make_batch(), make_batch()[0]
    expected_mean = 0.1 * model[0](inner_batch[0]).mean(0)
    optimizer = SGD(model.parameters(), 0.1)
    meta_step = MetaStep(model, optimizer, cross_entropy, lambda outputs, x: F.mse_loss(outputs, model(-x)))
    meta_step(inner_batch, (outer_inputs, outer_inputs), lambda _, losses: losses)
    assert meta_step.dropped == {} and model[1].num_batches_tracked == 1
    torch.testing.assert_close(model[1].running_mean, expected_mean)


def test_no_grad_block_gets_no_tangent():
    def forward(self, x):
        with torch.no_grad():
            scale = self.mlp(x).exp()
        return self.mlp(x) * scale

    assert assert_steps_match(Lambda(forward, mlp=make_mlp())).dropped == {}


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


def reverse_gradient(self, x):
    if x.requires_grad:
        x.register_hook(torch.neg)
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: Cube.apply(x),
        lambda self, x: x if x.sum() > 0 else -x,
        lambda self, x: setattr(self, "features", x.detach()) or x,
        lambda self, x: self.cache.update(features=x.detach()) or x,
        lambda self, x: x * (random.random() < 2),
        reverse_gradient,
    ],
    ids=["no jvp", "data-dependent branch", "stored tensor", "tensor in a dict", "python random", "gradient hook"],
)
def test_untraceable_module_falls_back_with_one_log_line(function, capsys):
    model = make_mlp(nn.BatchNorm1d(5), Lambda(function, cache={"features": None}))
    assert list(assert_steps_match(model).dropped) == ["forward_mode"]
    assert capsys.readouterr().err.count("double backward") == 1


def test_dropout_mask_is_shared_by_gradient_and_tangent():
    """Under plain SGD, sum(weights * weight_gradient) is the outer gradient's product with the update."""
    model = make_mlp(nn.Dropout(0.5)).double()
    meta_step = MetaStep(model, SGD(model.parameters(), 0.1), cross_entropy, lambda _: model[0].weight.sum())
    before, batch = model[0].weight.sum().item(), make_batch(size=40)
    result = meta_step(batch, batch[:1], lambda _, losses: losses)
    assert meta_step.dropped == {}
    assert (result.weights @ result.weight_gradient).item() == pytest.approx(result.outer_loss.item() - before)


def test_bfloat16_autocast_is_close_to_float32():
    model, batch = make_mlp(nn.BatchNorm1d(5), nn.LayerNorm(5)), make_batch(size=32, dtype=torch.float32)
    optimizer = SGD(model.parameters(), 0.5)
    _, expected = compute_expected_step(model, optimizer, cross_entropy, batch, batch, torch.ones(32))
    meta_step, dtypes = make_meta_step(model, optimizer), []
    with torch.autocast("cpu", torch.bfloat16):
        result = meta_step(batch, batch, lambda outputs, _: dtypes.append(outputs.dtype) or torch.ones(32))
    assert (dtypes, meta_step.dropped) == ([torch.bfloat16], {})
    assert compute_relative_error(result.weight_gradient, expected) < 0.05


def test_cuda_graphs_replay_every_pass(monkeypatch):
    install_fake_cuda_graphs(monkeypatch)
    assert assert_steps_match(make_mlp(nn.BatchNorm1d(5)), step_count=5, cuda_graph=True).dropped == {}


def test_miscompiled_pass_is_dropped_by_the_preflight_check(monkeypatch):
    compute_jvp = PartitionedPasses.jvp
    monkeypatch.setattr(Compiler, "compile_and_run", lambda _, module, inputs: (module.forward, module(*inputs)))
    monkeypatch.setattr(
        PartitionedPasses,
        "jvp",
        lambda self, *args: [x * (1.2 if self._jvp._compiler.enabled else 1) for x in compute_jvp(self, *args)],
    )
    dropped = assert_steps_match(make_mlp(), compile=True).dropped
    assert list(dropped) == ["compile"]
    assert "meta-gradient differs from the reference by 20%" in dropped["compile"]


def test_other_optimizer_is_refused_by_name():
    model = make_mlp()
    with pytest.raises(InputError, match="RMSprop"):
        make_meta_step(model, torch.optim.RMSprop(model.parameters()))


@pytest.mark.parametrize(
    ("compute_losses", "compute_weights", "message"),
    [
        (F.cross_entropy, lambda _, losses: losses, "reduction='none'"),
        (cross_entropy, lambda _, losses: losses[:, None], r"shape \[6\], got a tensor of shape \[6, 1\]"),
    ],
)
def test_wrong_shape_is_refused_before_the_step(compute_losses, compute_weights, message):
    model = make_mlp().double()
    with pytest.raises(InputError, match=message):
        make_meta_step(model, None, compute_losses)(make_batch(), make_batch(), compute_weights)
    assert model[0].weight.grad is None
