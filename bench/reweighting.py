"""The second table of `ds3l bench --peer`: `MetaStep` beside other implementations of example reweighting."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torchvision.models import resnet18
from torchvision.models.resnet import BasicBlock

from ds3l_fast.bench.measurement import measure_peak_megabytes, time_interleaved
from ds3l_fast.bench.parity import TOLERANCES
from ds3l_fast.bench.reweighting_loops import (
    DoubleBackwardLoop,
    HigherLoop,
    MetaStepLoop,
    ReweightingLoop,
    TorchOptLoop,
)
from ds3l_fast.core.device import configure_cuda_math
from ds3l_fast.core.logging import logger
from ds3l_fast.meta.cuda_graph import WARMUP_STEPS
from ds3l_fast.meta.parity import compute_relative_error
from ds3l_fast.reports.table import Table
from ds3l_fast.standalone.errors import Ds3lError, InputError

NUM_CLASSES = 10
LoopBuilder = Callable[..., ReweightingLoop]
LIBRARY_LOOPS = {"higher": HigherLoop, "torchopt": TorchOptLoop}


def build_resnet18() -> nn.Module:
    model = resnet18(num_classes=NUM_CLASSES)
    model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()  # the stem for 32 px
    return model


def build_resnet32() -> nn.Module:
    model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU())
    for in_channels, out_channels, stride in (16, 16, 1), (16, 32, 2), (32, 64, 2):
        shortcut = nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 1, stride, bias=False), nn.BatchNorm2d(out_channels)
        )
        model.append(BasicBlock(in_channels, out_channels, stride, shortcut if stride > 1 else None))
        model.extend(BasicBlock(out_channels, out_channels) for _ in range(4))
    return model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, NUM_CLASSES)])


def build_vit() -> nn.Module:
    return VisionTransformer(32, 4, num_classes=NUM_CLASSES, embed_dim=192, depth=6, num_heads=3, mlp_ratio=2)


MODEL_BUILDERS: dict[str, Callable[[], nn.Module]] = {
    "resnet-18": build_resnet18,
    "resnet-32": build_resnet32,
    "vit": build_vit,
}


def select_models(names: Sequence[str] | None, peer: bool) -> Sequence[str]:
    """Validate the values of `--peer-model` and `--peer`, and return the models to time."""
    if names and not peer:
        raise InputError("--peer-model requires --peer.")
    if unknown := [name for name in names or () if name not in MODEL_BUILDERS]:
        raise InputError(f"--peer-model must be one of {', '.join(MODEL_BUILDERS)}, got {unknown[0]!r}.")
    return (names or list(MODEL_BUILDERS)) if peer else []


def benchmark_loops(names: Sequence[str], engine_row: dict[str, Any], seconds: float, includes_compiled: bool) -> Table:
    """Time the models `names` with the device and batch sizes of `engine_row`, a row of the engines' benchmark."""
    device, batch_sizes = (
        torch.device(engine_row["device"]),
        (engine_row["unlabeled_batch"], engine_row["labeled_batch"]),
    )
    return build_table(
        [row for name in names for row in compare_loops(name, device, batch_sizes, seconds, includes_compiled)]
    )


def compare_loops(
    model_name: str,
    device: torch.device,
    batch_sizes: tuple[int, int],
    seconds: float,
    includes_compiled: bool,
    exclusive_use: Callable[[], AbstractContextManager] = nullcontext,
) -> list[dict[str, Any]]:
    """Return one row per loop, in float32 on random 32 px images. `batch_sizes` are the inner and the outer one.

    Raises:
        Ds3lError: A loop's gradient for the weight net differs from the double backward's.
    """
    logger.info(f"Timing MetaStep and its peers on {model_name}...")
    builders: dict[str, LoopBuilder] = {"double-backward": DoubleBackwardLoop}
    builders |= {name: loop for name, loop in LIBRARY_LOOPS.items() if find_spec(name)} | {"meta-step": MetaStepLoop}
    errors = _measure_gradient_errors(builders, _make_loop_arguments(model_name, (2, 2), device, torch.float64))
    if includes_compiled:  # these two are covered by MetaStep's own preflight check
        builders["meta-step-compiled"] = partial(MetaStepLoop, compile=True)
    if device.type == "cuda":
        builders["meta-step-graphs"] = partial(MetaStepLoop, compile=includes_compiled, cuda_graph=True)
    arguments = _make_loop_arguments(model_name, batch_sizes, device, torch.float32)
    loops, peak_megabytes = {name: build_loop(*arguments) for name, build_loop in builders.items()}, {}
    with configure_cuda_math(tf32=True):
        for name, loop in loops.items():
            for _ in range(WARMUP_STEPS + 1 if device.type == "cuda" else 1):
                loop.run_step()
            loop.optimizer.zero_grad()
            if name != "meta-step-graphs":  # a CUDA graph hides its allocations
                peak_megabytes[name] = measure_peak_megabytes(loop.run_step, device)
        with exclusive_use():
            milliseconds = time_interleaved({name: loop.run_step for name, loop in loops.items()}, seconds, device)
    return [
        {
            "model": model_name,
            "loop": name,
            "ms_per_step": milliseconds[name],
            "peak_mb": peak_megabytes.get(name),
            "meta_grad_error": errors.get(name),
        }
        for name in loops
    ]


def _make_loop_arguments(
    model_name: str, batch_sizes: tuple[int, int], device: torch.device, dtype: torch.dtype
) -> list[Any]:
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        weight_net = nn.Sequential(nn.Linear(1, 100), nn.ReLU(), nn.Linear(100, 1), nn.Sigmoid())
        modules = [module.to(device, dtype) for module in (MODEL_BUILDERS[model_name](), weight_net)]
        batches = [(torch.randn(size, 3, 32, 32), torch.randint(NUM_CLASSES, (size,))) for size in batch_sizes]
    return [*modules, *((images.to(device, dtype), labels.to(device)) for images, labels in batches)]


def _measure_gradient_errors(builders: dict[str, LoopBuilder], arguments: list[Any]) -> dict[str, float]:
    """Return the relative error of each loop's first gradient for the weight net, against the double backward."""
    gradients = {}
    for name, build_loop in builders.items():
        (loop := build_loop(*arguments)).run_step()
        gradients[name] = torch.cat([p.grad.flatten() for p in loop.weight_net.parameters() if p.grad is not None])
    errors = {name: compute_relative_error(grad, gradients["double-backward"]) for name, grad in gradients.items()}
    for name, error in errors.items():
        if not error <= TOLERANCES["float64"]:
            raise Ds3lError(f"The meta-gradient of {name} differs from the double backward's by {error:.1e}.")
    return errors


def build_table(rows: list[dict[str, Any]]) -> Table:
    baselines = {row["model"]: row["ms_per_step"] for row in rows if row["loop"] == "double-backward"}
    display_rows = [
        {
            "model": row["model"],
            "loop": row["loop"],
            "ms/step": f"{row['ms_per_step']:.1f}",
            "speed-up": f"{baselines[row['model']] / row['ms_per_step']:.2f}x",
            "peak MB": row["peak_mb"] and f"{row['peak_mb']:.0f}",
            "float64 error": None if row["meta_grad_error"] is None else f"{row['meta_grad_error']:.1e}",
        }
        for row in rows
    ]
    return Table("Example reweighting in float32. Speed-up and error are against the double backward.", display_rows)
