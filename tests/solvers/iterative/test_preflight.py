"""The preflight check, with a fault injected into each optimization of the step."""

import sysconfig

import pytest
import torch
from torch import nn

from ds3l_fast import Ds3lError, InputError, Split, train
from ds3l_fast.kernels import ops, reference
from ds3l_fast.meta.fused import FusedEngine
from ds3l_fast.meta.reference import ReferenceEngine
from ds3l_fast.meta.torch_internals import layers, rewrites
from ds3l_fast.meta.torch_internals.tracing import Compiler
from ds3l_fast.solvers.iterative import preflight
from ds3l_fast.solvers.iterative.sampler import BatchSampler
from ds3l_fast.solvers.iterative.trainer import Trainer
from tests.support.fake_cuda import install_fake_cuda_graphs
from tests.support.interruption import interrupt_training

torch.manual_seed(0)
LABELS = torch.arange(64) % 3
FEATURES = torch.randn(64, 5) + 2 * torch.eye(5)[LABELS]
SPLIT = Split.from_tensors((FEATURES[:24], LABELS[:24]), FEATURES[24:])
MODULE = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
OPTIONS = {"model": MODULE, "base": "pi", "steps": 6, "start": 0.0, "meta_every": 1, "guard": False, "device": "cpu"}
OPTIONS |= {"labeled_batch": 16, "unlabeled_batch": 16, "compile": "on", "precision": "bfloat16"}


@pytest.fixture(autouse=True)
def fake_optimizations(monkeypatch):
    """Install correct fakes of the CUDA graph, the kernels and Inductor."""
    install_fake_cuda_graphs(monkeypatch)
    monkeypatch.setattr(ops, "uses_triton", lambda device: True)
    monkeypatch.setattr(ops, "_weighted_loss", reference.weighted_loss)
    monkeypatch.setattr(ops, "_weight_backward", reference.weight_backward)
    monkeypatch.setattr(Compiler, "compile_and_run", lambda _, module, arguments: (module, module(*arguments)))
    monkeypatch.setattr("ds3l_fast.reports.html_report.HtmlReport.render", lambda *_: "")


def inject_stale_graph_inputs(patch):
    patch.setattr(torch, "_foreach_copy_", lambda *_: None)


def inject_stale_sampling_row(patch, copy=torch._foreach_copy_):
    patch.setattr(torch, "_foreach_copy_", lambda targets, sources: len(targets) > 1 and copy(targets, sources))


def inject_sync_in_sampling(patch, split_row=BatchSampler.split_row):
    patch.setattr(BatchSampler, "split_row", lambda self, row: (row[0].item(), split_row(self, row))[1])


def inject_sync_in_meta_step_sampling(patch, sample_inputs=Trainer._sample_inputs):
    def sample_with_sync(self, row, flags):
        if flags.meta:
            row[0].item()
        return sample_inputs(self, row, flags)

    patch.setattr(Trainer, "_sample_inputs", sample_with_sync)


def inject_sync_in_step(patch, train_step=FusedEngine.train_step):
    patch.setattr(FusedEngine, "train_step", lambda *arguments: (torch.ones(1).item(), train_step(*arguments))[1])


def inject_compiler_error(patch):
    def compile_and_run(self, module, arguments):
        if self.enabled:
            raise RuntimeError("injected")
        return module, module(*arguments)

    patch.setattr(Compiler, "compile_and_run", compile_and_run)


def inject_wrong_batch_norm_decomposition(patch):
    def compute_doubled_output(*arguments):
        y, *statistics = rewrites._decompose_batch_norm(*arguments)
        return 2 * y, *statistics

    patch.setitem(rewrites.INDUCTOR_DECOMPOSITIONS, torch.ops.aten.native_batch_norm.default, compute_doubled_output)


def inject_wrong_kernel_scale(patch):
    patch.setattr(ops, "_weight_backward", lambda *arguments: 1.5 * reference.weight_backward(*arguments))


def inject_unweighted_loss_kernel(patch):
    def compute_unweighted_loss(logits, target, weights, *arguments):
        return reference.weighted_loss(logits, target, weights.mean().expand(len(weights)), *arguments)

    patch.setattr(ops, "_weighted_loss", compute_unweighted_loss)


def inject_zero_bfloat16_tangent(patch, jvp=layers.BatchNormFunction.jvp):
    def compute_faulty_jvp(ctx, dx, *tangents):
        return jvp(ctx, dx * (dx.dtype != torch.bfloat16), *tangents)

    patch.setattr(layers.BatchNormFunction, "jvp", staticmethod(compute_faulty_jvp))


def inject_missing_gradient_term(patch, apply_optimizer=FusedEngine._apply_optimizer):
    def apply_last_gradient(self, model, gradients, schedule):
        return apply_optimizer(self, model, gradients[-1:], schedule)

    patch.setattr(FusedEngine, "_apply_optimizer", apply_last_gradient)


@pytest.mark.parametrize(
    ("inject_fault", "setting", "disabled_value"),
    [
        (inject_stale_graph_inputs, "cuda_graph", False),
        (inject_stale_sampling_row, "cuda_graph", False),
        (inject_sync_in_sampling, "cuda_graph", False),
        (inject_sync_in_meta_step_sampling, "cuda_graph", False),
        (inject_sync_in_step, "cuda_graph", False),
        (inject_compiler_error, "compile", "off"),
        (inject_wrong_batch_norm_decomposition, "compile", "off"),
        (inject_wrong_kernel_scale, "kernels", False),
        (inject_unweighted_loss_kernel, "kernels", False),
        (inject_zero_bfloat16_tangent, "precision", "float32"),
        (inject_missing_gradient_term, "engine", "reference"),
    ],
)
def test_only_faulty_optimization_is_disabled(inject_fault, setting, disabled_value, monkeypatch, tmp_path, capsys):
    inject_fault(monkeypatch)
    run = train(SPLIT, out=tmp_path, **OPTIONS)
    assert list(run.dropped) == [setting] and run.config[setting] == disabled_value and run.is_finished
    assert capsys.readouterr().err.count(run.dropped[setting]) == 1


def test_passing_check_changes_no_setting_or_result(tmp_path, monkeypatch):
    checked = train(SPLIT, out=tmp_path / "checked", **OPTIONS | {"base": "vat"})
    monkeypatch.setattr(preflight, "check_step_parity", lambda trainer: "")
    unchecked = train(SPLIT, out=tmp_path / "unchecked", **OPTIONS | {"base": "vat"})
    assert not checked.dropped and checked.scores() == unchecked.scores()


def test_module_with_random_layer_passes(tmp_path):
    class GaussianNoise(nn.Module):
        def forward(self, x):
            return x + torch.randn_like(x)

    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(5, 32), GaussianNoise(), nn.ReLU(), nn.Linear(32, 3))
    assert not train(SPLIT, out=tmp_path, **OPTIONS | {"model": module}).dropped


def test_run_with_fallback_resumes_with_original_options(tmp_path, monkeypatch):
    inject_compiler_error(monkeypatch)
    interrupt_training(SPLIT, tmp_path, at_step=3, **OPTIONS)
    run = train(SPLIT, out=tmp_path, resume=True, **OPTIONS)
    assert run.result["resumed_from_step"] == 3 and run.dropped == {"compile": "injected"}


def test_out_of_memory_error_suggests_smaller_batches(tmp_path, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(FusedEngine, "train_step", raise_out_of_memory)
    with pytest.raises(InputError, match="does not fit.*--set unlabeled_batch=8"):
        train(SPLIT, out=tmp_path / "run", **OPTIONS)
    assert not (tmp_path / "run").exists()


def test_failing_reference_step_suggests_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(ReferenceEngine, "train_step", lambda *_: 1 / 0)
    with pytest.raises(Ds3lError, match="Even the reference step fails.*--device cpu"):
        train(SPLIT, out=tmp_path, **OPTIONS)


@pytest.mark.parametrize("missing_tool", ["C++ compiler", "Python.h"])
def test_missing_build_tool_is_reported(missing_tool, tmp_path, monkeypatch):
    if missing_tool == "Python.h":
        monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path))
        monkeypatch.setattr(sysconfig, "get_config_var", lambda _: str(tmp_path))
    else:
        monkeypatch.setenv("CXX", "no-such-compiler")
    assert missing_tool in train(SPLIT, out=tmp_path, **OPTIONS).dropped["compile"]
