"""Correctness checks that require a GPU. They are plain functions, so they run with or without pytest."""

import os
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import Any
from unittest import mock

import torch
from torch import nn

from ds3l_fast.bench import workload
from ds3l_fast.core.device import configure_cuda_math
from ds3l_fast.core.fallbacks import FallbackLog
from ds3l_fast.core.settings import BASE_METHODS, CUSTOM_MODULE, TENSOR_SOURCE, Settings
from ds3l_fast.kernels import ops
from ds3l_fast.kernels import reference as reference_kernels
from ds3l_fast.meta import cuda_graph
from ds3l_fast.meta.fused import FusedEngine
from ds3l_fast.meta.parity import compute_relative_error
from ds3l_fast.models.classifier import NeuralClassifier
from ds3l_fast.solvers import presets
from ds3l_fast.solvers.iterative.parity import compare_trajectories
from ds3l_fast.solvers.iterative.preflight import build_validated_trainer
from ds3l_fast.solvers.iterative.trainer import Trainer
from ds3l_fast.standalone.errors import InputError

SHAPES = ((1, 2), (50, 6), (33, 37), (7, 1000), (3, 2500))
TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5}


def check_kernel_parity(device: torch.device) -> None:
    """Compare each Triton kernel with its torch reference."""
    torch.manual_seed(0)
    for shape, kind, dtype, scale in product(
        SHAPES, reference_kernels.LOSS_KINDS, (*TOLERANCES, torch.bfloat16), (2, 1e4)
    ):
        compute_dtype = torch.promote_types(dtype, torch.float32)
        logits, tangent = (scale * torch.randn(2, *shape, device=device)).to(dtype)
        target = (scale * torch.randn(shape, device=device, dtype=compute_dtype)).softmax(1)
        weights = torch.rand(shape[0], device=device, dtype=compute_dtype)
        assert ops.uses_triton(device)
        arguments = logits, target, weights, kind, target.amax(1).median(), 0.1
        actual, expected = ops.weighted_loss(*arguments), reference_kernels.weighted_loss(*arguments)
        torch.testing.assert_close(actual, expected, rtol=TOLERANCES[compute_dtype], atol=TOLERANCES[compute_dtype])
        backward_arguments = expected[1], tangent, weights[0] / scale
        torch.testing.assert_close(
            ops.weight_backward(*backward_arguments), reference_kernels.weight_backward(*backward_arguments)
        )


def check_engine_parity(device: torch.device) -> None:
    """Compare the engines for every base method in float64, through CUDA graph capture and replay."""
    split = workload.make_synthetic_split((3, 16, 16), 6)
    for base in (base for base in BASE_METHODS if base != "supervised"):
        settings = workload.make_paper_settings(
            "wrn-10-1", base, precision="float64", compile="off", labeled_batch=8, unlabeled_batch=8
        )
        reference = workload.make_trainer(replace(settings, engine="reference"), split, device)
        _assert_meta_gradients_match(workload.make_trainer(settings, split, device), reference, 1e-8)


def _assert_meta_gradients_match(fused: Trainer, reference: Trainer, tolerance: float) -> None:
    for _ in range(cuda_graph.WARMUP_STEPS + 3):
        assert compare_trajectories(fused, reference, 1).errors["meta-gradient"] < tolerance, fused.settings.base


def check_graph_parity(device: torch.device, stream_count: int = 1) -> None:
    """A graph on `stream_count` streams must give the same parameters as eager steps, in every phase."""
    split = workload.make_synthetic_split((3, 16, 16), 6)
    options = {"source": "cifar10", "model": "small-8", "steps": 100, "precision": "float64", "compile": "off"}
    for base in "vat", "temporal-ensembling":
        settings, parameters = presets.resolve_settings(options | {"base": base, "cuda_streams": stream_count}), []
        for uses_graph in True, False:
            trainer = workload.make_trainer(replace(settings, cuda_graph=uses_graph), split, device)
            for _ in range(settings.steps):
                trainer.train_step()
            parameters.append(torch.cat([trainer.state.model.theta, trainer.state.weight_net.theta]))
        assert (error := compute_relative_error(*parameters)) < 1e-7, f"{base}: relative error {error:.1e}"


def check_bfloat16_transformer(device: torch.device) -> None:
    """Check that the fused engine trains a transformer in bfloat16."""
    torch.manual_seed(0)
    block = nn.TransformerEncoderLayer(64, 4, 64, dropout=0.0, batch_first=True)
    module = nn.Sequential(nn.Conv2d(3, 8, 2, 2), nn.Flatten(2), block, nn.Flatten(), nn.Linear(512, 6))
    settings = Settings(
        source=TENSOR_SOURCE, model=CUSTOM_MODULE, base="pi", precision="bfloat16", compile="off", start=0.0
    )
    trainer = workload.make_trainer(settings, workload.make_synthetic_split((3, 16, 16), 6), device, module)
    for _ in range(cuda_graph.WARMUP_STEPS + 2):
        meta_grad = trainer.train_step().meta_grad
        assert meta_grad is not None and meta_grad.abs().sum() > 0
    assert trainer.objective.network.precision == torch.bfloat16 and trainer.settings.engine == "fused"


def check_compiled_replay(device: torch.device) -> None:
    """Check that compiled steps match the reference, and replay without host synchronization."""
    settings, split = (
        workload.make_paper_settings("cnn", "pi", compile="on"),
        workload.make_synthetic_split((1, 28, 28), 6),
    )
    reference = workload.make_trainer(replace(settings, engine="reference"), split, device)
    trainer = workload.make_trainer(settings, split, device)
    with configure_cuda_math():
        _assert_meta_gradients_match(trainer, reference, 1e-2)  # rounding error accumulates over the steps
    assert trainer.graph_runner
    replay_count, initial_parameters = trainer.graph_runner.replay_count, trainer.state.model.theta.clone()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(10):
            trainer.train_step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.graph_runner.replay_count == replay_count + 10
    assert trainer.state.model.step_count == trainer.step and not trainer.state.model.theta.equal(initial_parameters)


def _train_with_preflight(device: torch.device, shape: tuple[int, int, int], **options: Any) -> dict[str, str]:
    """Train through every phase and a graph refresh, and return the disabled optimizations with their reasons."""
    settings, split = presets.resolve_settings({"steps": 40} | options), workload.make_synthetic_split(shape, 6, 512)
    classifier, fallbacks = NeuralClassifier(settings, split.classes, shape).to(device), FallbackLog(strict=False)
    with configure_cuda_math():
        trainer = build_validated_trainer(settings, classifier, split, fallbacks)
        for _ in range(settings.steps):
            trainer.train_step()
    assert trainer.state.model.step_count == settings.steps
    return fallbacks.dropped


def check_capture_fallback(device: torch.device) -> None:
    """Check that a step that cannot be captured disables only the CUDA graph."""

    def step_with_sync(*arguments: Any, step: Any = FusedEngine.train_step) -> Any:
        torch.ones(1, device=device).item()
        return step(*arguments)

    with mock.patch.object(FusedEngine, "train_step", step_with_sync):
        assert list(_train_with_preflight(device, (1, 8, 8), source="digits")) == ["cuda_graph"]
    assert not _train_with_preflight(device, (1, 8, 8), source="digits")  # a later capture succeeds


def check_missing_compiler_fallback(device: torch.device) -> None:
    """Check that a missing C compiler disables the Triton kernels and compilation."""
    with mock.patch.dict(os.environ, CC="no-such-compiler"):
        assert list(_train_with_preflight(device, (1, 8, 8), source="digits", compile="on")) == ["kernels", "compile"]


def check_memory_limit(device: torch.device) -> dict[str, float]:
    """Check that fine-tuning fits in 7 GiB and that a larger step is refused. Return the reserved GiB.

    The driver and its libraries use up to 1 GiB more, so this simulates a GPU of 8 GiB.
    """
    torch.cuda.set_per_process_memory_fraction(min(7 * 2**30 / torch.cuda.mem_get_info()[1], 1.0))
    options: dict[str, Any] = {"source": "/photos", "init": "random"}
    reserved_gib = {}
    for preset, size, precision in ("quick", 168, "mixed"), ("full", 224, "float32"):
        torch.cuda.reset_peak_memory_stats()
        dropped = _train_with_preflight(device, (3, size, size), **options, preset=preset, precision=precision)
        assert dropped.keys() <= ({"cuda_graph"} if preset == "full" else set()), dropped  # a graph retains memory
        reserved_gib[f"{preset}, {precision}"] = torch.cuda.max_memory_reserved() / 2**30
    try:
        _train_with_preflight(device, (3, 32, 32), source="cifar10", unlabeled_batch=65_536)
    except InputError as error:
        assert "unlabeled_batch=32768" in str(error)
        return reserved_gib
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    raise AssertionError("a step that cannot fit was not refused")


Check = Callable[[torch.device], object]
CHECKS: tuple[Check, ...] = (
    check_kernel_parity,
    check_engine_parity,
    check_graph_parity,
    check_bfloat16_transformer,
    check_compiled_replay,
    check_missing_compiler_fallback,
    check_capture_fallback,
)
MEMORY_CHECKS: tuple[Check, ...] = (check_memory_limit,)
