"""Generates, without building it, Inductor's code of each graph for a mock H100. The mocks need their own process."""

import copy
import json
from types import SimpleNamespace

import torch
import torch._inductor.scheduler
import torch.utils._triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.graph import GraphLowering
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import make_backend

from ds3l_fast.kernels import ops
from ds3l_fast.meta.torch_internals.tracing import Compiler
from tests.support.fake_cuda import make_meta_device_step

CUDA = torch.device("cuda", 0)
H100 = SimpleNamespace(
    name="H100",
    gcnArchName="H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65_536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=227 << 10,
    shared_memory_per_multiprocessor=228 << 10,
)


class CodeGenerated(BaseException):
    """Carries the source code. It is not an Exception, so that Inductor's handlers do not catch it."""


def mock_gpu():
    return_values = {"get_device_properties": H100, "current_device": 0, "is_bf16_supported": True}
    for name, value in (return_values | {"get_device_capability": (9, 0), "get_device_name": "H100"}).items():
        for owner in torch.cuda, CudaInterface, CudaInterface.Worker:
            setattr(owner, name, staticmethod(lambda *_, value=value, **__: value))
    torch._inductor.scheduler.has_triton = lambda: True
    torch.utils._triton.triton_hash_with_backend = lambda: "mock"
    torch.utils._triton.triton_backend = lambda: make_backend(GPUTarget("cuda", 90, 32))
    config.shape_padding = config.joint_graph_constant_folding = False  # both would run kernels
    config.force_layout_optimization = config.force_disable_caches = True
    config.compile_threads = 1

    def raise_generated_code(self, *_, **__):
        raise CodeGenerated(self.codegen()[0].value)

    GraphLowering.compile_to_module = raise_generated_code


def generate_cuda_code(module, arguments):
    graph = copy.deepcopy(module.graph)
    for node in graph.nodes:
        if node.kwargs.get("device") == torch.device("meta"):
            node.kwargs = {**node.kwargs, "device": CUDA}
    with FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True):
        fake_inputs = [
            torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device=CUDA if tensor.is_meta else tensor.device
            )
            for tensor in arguments
        ]
    try:
        compile_fx(torch.fx.GraphModule(torch.nn.Module(), graph), fake_inputs)
    except CodeGenerated as generated:
        return generated.args[0]
    raise AssertionError("Inductor generated no code")


def main():
    sources = []
    options = {"source": "cifar10", "base": "vat", "model": "strided-4", "precision": "bfloat16", "compile": "on"}
    trainer, state, inputs, flags = make_meta_device_step(options, (3, 16, 16))
    mock_gpu()
    ops.uses_triton = lambda device: True
    Compiler.compile_and_run = lambda _, module, x: (
        sources.append(generate_cuda_code(module, x)) or module,
        module(*x),
    )
    trainer.engine.train_step(state, inputs, flags)
    graphs = [
        {
            "triton_kernel_count": source.count("@triton.jit"),
            "custom_kernel_count": source.count("= torch.ops.ds3l.weight"),
            "uses_host": any(marker in source for marker in ("cpp_fused", "empty_strided_cpu((", ".item()")),
        }
        for source in sources
    ]
    print(json.dumps(graphs))


if __name__ == "__main__":
    main()
