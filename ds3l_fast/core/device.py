"""Selects the device and dtype, and inspects and configures the hardware environment."""

import ctypes
import os
import platform
import shutil
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from ds3l_fast import __version__
from ds3l_fast.core.logging import logger
from ds3l_fast.core.torch_compat import cpu_has_bfloat16
from ds3l_fast.standalone.errors import InputError, summarize_error
from ds3l_fast.standalone.resource_limits import get_cpu_limit


def resolve_device(name: str) -> torch.device:
    """Return the device for the setting `name`, and make it the current CUDA device if it is one.

    For "mps" this is the CPU: see `resolve_backbone_device`.
    """
    device_type, _, index_text = name.partition(":")
    if name not in ("auto", "cpu", "cuda", "mps") and not (device_type in ("cpu", "cuda") and index_text.isdecimal()):
        raise InputError(f"device must be auto, cpu, cuda, cuda:N or mps, got {name!r}.")
    if name == "mps" and not torch.backends.mps.is_available():
        raise InputError("device='mps' was requested, but torch finds no Apple GPU. Use --device cpu.")
    if device_type in ("cpu", "mps") or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    requested_index, count = index_text or os.environ.get("LOCAL_RANK"), torch.cuda.device_count()
    if int(requested_index or 0) >= count:
        message = f"device={name!r} requires GPU {requested_index or 0}, but the CUDA device count is {count}."
        raise InputError(f"{message} Use --device cpu.")
    for index in [int(requested_index)] if requested_index else range(count):
        if not (error_message := _probe_gpu(index)):
            torch.cuda.set_device(index)
            return torch.device("cuda", index)
    message = f"torch {torch.__version__} cannot run on GPU {index} ({error_message})."
    if requested_index or name != "auto":  # one rank must not fall back to the CPU independently
        raise InputError(f"{message} Install a build of torch for that GPU, or use --device cpu.")
    logger.info(f"{message} Using the CPU.")
    return torch.device("cpu")


def _probe_gpu(index: int) -> str:
    """Launch a kernel on GPU `index`, and return the error message or "". torch also lists GPUs that it cannot use."""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device=torch.device("cuda", index)).add_(1).item()
    except RuntimeError as error:
        return summarize_error(error)
    return ""


def resolve_backbone_device(name: str, device: torch.device) -> torch.device:
    """Return the device for a frozen backbone, the only model that runs on MPS, which lacks training's operators."""
    return torch.device("mps") if name in ("auto", "mps") and torch.backends.mps.is_available() else device


def resolve_precision(name: str, device: torch.device) -> torch.dtype:
    """Return the dtype for the setting `name`. "mixed" is bfloat16 if `device` supports it natively, else float32."""
    if name != "mixed":
        return getattr(torch, name)
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = device.type == "cpu" and cpu_has_bfloat16()
    return torch.bfloat16 if is_native else torch.float32


def find_missing_build_tool(device: torch.device) -> str | None:
    """Return the name of a tool that compiling for `device` requires and that is not installed, or None."""
    if device.type == "cuda":
        if find_spec("triton") is None:
            return "Triton"
        # Triton builds a C extension at its first launch.
        compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
        if sys.platform != "win32" and not any(map(shutil.which, compilers)):  # triton-windows bundles a compiler
            return "C compiler"
    elif not shutil.which(os.environ.get("CXX", {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++"))):
        return "C++ compiler"
    include_directories = sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY") or ""
    has_header = any(Path(directory, "Python.h").exists() for directory in include_directories)
    return None if has_header else "Python.h (python3-dev)"


@contextmanager
def configure_cuda_math(tf32: bool = False) -> Iterator[None]:
    """Disable TF32, and enable cuDNN autotuning unless determinism is requested. All flags are restored on exit.

    TF32 changes gradients by several percent, which would fail the preflight parity check. `tf32=True` keeps it for
    convolutions, which is PyTorch's default. `cudnn.flags` is not used, because it resets unspecified flags.
    """
    cudnn: Any = torch.backends.cudnn
    operators = cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul
    benchmark, precisions = cudnn.benchmark, [operator.fp32_precision for operator in operators]
    # torch has a legacy and a current flag for each, and raises if they disagree. The legacy setters write both.
    legacy_flags = (
        _get_legacy_tf32_flag(cudnn, default=True),
        _get_legacy_tf32_flag(torch.backends.cuda.matmul, default=False),
    )

    def set_flags(legacy_flags: tuple[bool, bool], fp32_precisions: list[str]) -> None:
        cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = legacy_flags
        for operator, value in zip(operators, fp32_precisions, strict=True):
            operator.fp32_precision = value

    set_flags((tf32, False), ["tf32", "tf32", "ieee"] if tf32 else ["ieee"] * 3)
    cudnn.benchmark = benchmark or not (cudnn.deterministic or torch.are_deterministic_algorithms_enabled())
    try:
        yield
    finally:
        cudnn.benchmark = benchmark
        set_flags(legacy_flags, precisions)


def _get_legacy_tf32_flag(backend: Any, default: bool) -> bool:
    try:
        return backend.allow_tf32
    except RuntimeError:  # the caller has set only `fp32_precision`
        return default


@contextmanager
def use_thread_count(thread_count: int) -> Iterator[None]:
    """Set torch's CPU thread count during the block."""
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_thread_count)


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the default generators of the CPU and of `device`. `torch.manual_seed` would also reseed every other GPU."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


def disable_malloc_trim() -> None:
    """Stop glibc from returning each step's freed activations to the OS, which causes page faults in the next step.

    This cannot be undone, so only the command line and worker processes call it.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for option in trim_threshold, mmap_threshold:
            ctypes.CDLL(None).mallopt(option, 1 << 30)


def describe_environment(device: torch.device) -> dict[str, Any]:
    """Return the library versions and hardware that are saved with results."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu_names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    # A module may come from a distribution of another name, or from none.
    distribution_names = "torch", "torchvision", "triton", "triton-windows", "pytorch-triton", "timm", "numpy"
    libraries = {name: package.version for name in distribution_names for package in distributions(name=name)}
    return {
        "versions": {"ds3l": __version__, "python": platform.python_version()} | libraries,
        "hardware": {
            "cpu": cpu_names[0] if cpu_names else platform.machine(),
            "cores": get_cpu_limit() or os.cpu_count(),
            "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
            "mixed_precision": str(resolve_precision("mixed", device)).removeprefix("torch."),
        },
    }
