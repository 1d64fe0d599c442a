"""The CUDA code path: its dtypes, its generated code and its memory use. Only the last test needs a GPU."""

import json
import sys

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from ds3l_fast.bench import workload
from ds3l_fast.bench.gpu import checks
from ds3l_fast.core.settings import BASE_METHODS
from ds3l_fast.meta.functional_module import FunctionalModule
from ds3l_fast.meta.passes import TracedPasses
from ds3l_fast.meta.torch_internals.tracing import Compiler
from ds3l_fast.solvers import presets
from tests.support.fake_cuda import CudaDtypes, PeakMemory, make_meta_device_step
from tests.support.processes import run_python
from tests.support.trainers import CPU

pytestmark = pytest.mark.slow

GIB = 2**30


@pytest.mark.parametrize(
    ("model", "base"),
    [
        *(("strided-4", base) for base in BASE_METHODS),
        *((model, "vat") for model in ("cnn", "small-4", "deep-4", "wrn-10-1", "test_vit")),
    ],
)
def test_step_runs_with_cuda_dtypes(model, base):
    options = {"source": "cifar10", "model": model, "base": base, "precision": "bfloat16", "compile": "off"}
    options |= {"init": "random", "image_size": 32, "labeled_batch": 4, "unlabeled_batch": 4, "start": 0.0}
    settings = presets.resolve_settings(options | {"optimizer": "adam", "rotation": 0.0})
    with CudaDtypes():
        trainer = workload.make_trainer(settings, workload.make_synthetic_split((3, 16, 16), 6, 8), CPU)
        trainer.train_step()
    assert trainer.state.model.step_count == 1 and trainer.objective.network.precision == torch.bfloat16


def test_tangents_stay_bfloat16_after_layer_norm():
    """The meta device has CUDA's float32 statistics, but it does not reject products of mixed dtypes."""
    x, operand_dtypes = torch.empty(2, 4, device="meta"), []
    module = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 2)).to("meta")
    network = FunctionalModule(module, x, torch.bfloat16, channels_last=False)
    passes = TracedPasses(network, x, x[:, :0], with_tangent=True, compiler=Compiler(False))
    saved = passes.forward(*network.read_flat_state(), x, x[:, :0])[2]

    class ProductDtypeRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.mm.default:
                operand_dtypes.append({operand.dtype for operand in args})
            return func(*args, **kwargs or {})

    with ProductDtypeRecorder():
        passes.jvp(saved, saved[0])
    assert operand_dtypes and all(dtypes == {torch.bfloat16} for dtypes in operand_dtypes)


def test_transformer_fine_tunes_in_bfloat16():
    checks.check_bfloat16_transformer(CPU)


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is available only on Linux")
def test_inductor_generates_cuda_code_for_every_graph():
    process = run_python("-m", "tests.support.inductor_for_cuda")
    assert process.returncode == 0, process.stderr[-3000:]
    graphs = json.loads(process.stdout)
    assert len(graphs) >= 12 and sum(graph["triton_kernel_count"] for graph in graphs) > len(graphs)
    assert not any(graph["uses_host"] for graph in graphs)
    assert sum(graph["custom_kernel_count"] for graph in graphs) == 2


@pytest.mark.parametrize(
    ("options", "shape", "limit_gib"),
    [
        ({"source": "mnist"}, (1, 28, 28), 0.1),
        ({"source": "cifar10", "base": "vat"}, (3, 32, 32), 0.5),
        ({"source": "/photos", "init": "random", "preset": "full"}, (3, 224, 224), 6),
    ],
)
def test_recipe_step_fits_memory_limit(options, shape, limit_gib):
    """float32 is the worst case. An 8 GiB GPU loses 1 to 2 GiB to the driver and to fragmentation."""
    trainer, state, inputs, flags = make_meta_device_step(options | {"precision": "float32"}, shape)
    trainer.engine.train_step(state, inputs, flags)
    with PeakMemory() as memory:
        trainer.engine.train_step(state, inputs, flags)
    state_bytes = sum(tensor.nbytes for tensor in state.state_dict().values())
    assert limit_gib / 10 < (memory.peak_bytes + state_bytes) / GIB < limit_gib


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("check", checks.CHECKS + checks.MEMORY_CHECKS)
def test_gpu_check_passes(check):
    check(torch.device("cuda", 0))
