"""The Triton kernels in the interpreter and through the compiler, and their PyTorch references."""

import re
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ds3l_fast.kernels import reference
from tests.support.processes import run_python

requires_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton is available only on Linux")

INTERPRETER_SCRIPT = """
from ds3l_fast.bench.gpu.checks import check_kernel_parity
from ds3l_fast.kernels import weight_backward, weighted_loss
from tests.support.trainers import CPU, assert_trainers_match, make_small_network, make_trainer_pair

check_kernel_parity(CPU)
launches = []
for kernel in weighted_loss, weight_backward:
    kernel.launch_kernel = lambda *arguments, launch=kernel.launch_kernel: launches.append(launch(*arguments))
for base in "pi", "vat", "fixmatch":
    trainers = make_trainer_pair(make_small_network(batch_norm=True, dropout=True), base=base)
    launches.clear()
    assert_trainers_match(*trainers, steps=3)
    assert len(launches) == 6
"""


@given(st.integers(1, 9), st.integers(2, 40), st.sampled_from(reference.LOSS_KINDS), st.sampled_from([1.0, 1e4]))
def test_reference_gradients_match_autograd(batch_size, num_classes, kind, scale):
    torch.manual_seed(batch_size)
    logits, target_logits = scale * torch.randn(2, batch_size, num_classes, dtype=torch.float64)
    weights = torch.rand(batch_size, dtype=torch.float64)
    losses, gradient, weighted_gradient = reference.weighted_loss(
        logits.requires_grad_(), target_logits.softmax(1), weights, kind, torch.tensor(0.3), 0.1
    )
    torch.testing.assert_close(weighted_gradient, torch.autograd.grad(losses.sum(), logits)[0])
    torch.testing.assert_close(weighted_gradient, weights[:, None] * gradient)


@requires_triton
def test_interpreted_kernels_match_reference():
    process = run_python("-c", INTERPRETER_SCRIPT, env={"TRITON_INTERPRET": "1"})
    assert process.returncode == 0, process.stderr


@requires_triton
@pytest.mark.parametrize("num_classes", [2, 6, 1000, 10_000])
@pytest.mark.parametrize("architecture", [80, 90])
def test_kernels_compile_without_register_spills(architecture, num_classes, tmp_path):
    import triton
    from triton.backends.compiler import GPUTarget

    from ds3l_fast.kernels.tiles import LAUNCH_OPTIONS, get_tile_shape
    from ds3l_fast.kernels.weight_backward import weight_backward_kernel
    from ds3l_fast.kernels.weighted_loss import weighted_loss_kernel

    loss_variants = [(weighted_loss_kernel, {"KIND": kind, "SMOOTHING": 0.1}) for kind in range(3)]
    for kernel, constants in [*loss_variants, (weight_backward_kernel, {})]:
        constants = constants | get_tile_shape(num_classes)
        signature = {
            name: "constexpr" if name in constants else "*fp32" if name.endswith("_ptr") else "i32"
            for name in kernel.arg_names
        }
        source = triton.compiler.ASTSource(kernel, signature, constants)
        compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), LAUNCH_OPTIONS)
        (tmp_path / "kernel.cubin").write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", tmp_path / "kernel.cubin"]
        assert re.findall(r"STACK:(\d+)", subprocess.check_output(command, text=True)) == ["0"]
