"""Selects the fastest engine that a module and a machine support, and logs each fallback."""

import copy
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from ds3l_fast.core.device import find_missing_build_tool, resolve_precision
from ds3l_fast.core.distributed import DistributedContext
from ds3l_fast.core.fallbacks import FallbackLog, disable_optimizations
from ds3l_fast.core.settings import Settings
from ds3l_fast.meta import cuda_graph
from ds3l_fast.meta.functional_module import FunctionalModule
from ds3l_fast.meta.fused import FusedEngine
from ds3l_fast.meta.passes import TracedPasses
from ds3l_fast.meta.reference import ReferenceEngine
from ds3l_fast.meta.torch_internals.tracing import Compiler
from ds3l_fast.models.architectures import is_builtin_architecture
from ds3l_fast.models.classifier import NeuralClassifier
from ds3l_fast.solvers.iterative.objective import ROTATION_CLASS_COUNT, SemiSupervisedObjective
from ds3l_fast.solvers.iterative.weight_net import WeightNet
from ds3l_fast.standalone.errors import InputError, summarize_error

Engine = FusedEngine[SemiSupervisedObjective] | ReferenceEngine[SemiSupervisedObjective]

# A rough cost model for two CPU cores. It uses constants, not timings, so that compile="auto" is deterministic.
COMPILE_SECONDS = 40.0
COMPILE_SECONDS_PER_TENSOR = 1.0
SAVED_SECONDS_PER_STEP = 2e-3
SAVED_SECONDS_PER_FLOP = 1e-12
MIN_GPU_STEPS_TO_COMPILE = 10_000


class CompatibilityErrors(NamedTuple):
    """The message of the error that a module raised under each feature, or "" if it supports the feature."""

    bfloat16: str = ""
    forward_mode: str = ""


def build_engine(
    settings: Settings,
    classifier: NeuralClassifier,
    example_input: Tensor,
    total_steps: int,
    distributed: DistributedContext,
    fallbacks: FallbackLog,
    weight_module: nn.Module | None = None,
) -> Engine:
    """Return an engine for `classifier.net`. Its `objective.settings` are the settings in effect.

    Args:
        settings: The requested settings.
        classifier: The initial model.
        example_input: [2, ...], inputs of the network.
        total_steps: The steps of all semi-supervised fits that will use the engine.
        distributed: The ranks that share each batch.
        fallbacks: Records the optimizations that had to be disabled.
        weight_module: The caller's own weighting network, which is copied.

    Raises:
        InputError: The module cannot be trained, or returns the wrong number of logits.
    """
    num_classes = len(classifier.classes)
    network, errors = _build_functional_module(settings, classifier, example_input)
    logit_count = num_classes + (ROTATION_CLASS_COUNT if settings.rotation else 0)
    if (actual_shape := list(network.example_logits.shape[1:])) != [logit_count]:
        raise InputError(f"model must return {logit_count} logits per input, got the shape {actual_shape} per input.")
    weight_net = _build_weight_net(settings, classifier, example_input, weight_module)
    if errors.forward_mode and settings.engine == "fused":
        reason = f"the module does not support forward-mode differentiation ({errors.forward_mode})"
        settings = fallbacks.disable_optimization(settings, "engine", reason)
    if settings.engine == "reference":
        settings = disable_optimizations(settings, "compile")
        objective = SemiSupervisedObjective(
            settings,
            network,
            classifier.preprocess,
            num_classes,
            weight_net,
            supports_forward_mode=not errors.forward_mode,
        )
        return ReferenceEngine(objective, distributed)
    if errors.bfloat16:
        settings = fallbacks.disable_optimization(settings, "precision", errors.bfloat16)
    settings = _resolve_compilation(settings, network, total_steps, fallbacks)
    return FusedEngine(
        SemiSupervisedObjective(settings, network, classifier.preprocess, num_classes, weight_net), distributed
    )


def build_graph_runner(engine: Engine) -> cuda_graph.GraphRunner | None:
    """Return a runner that replays the steps of `engine`, or None if they run without a CUDA graph."""
    objective = engine.objective
    is_enabled = objective.settings.cuda_graph and cuda_graph.supports_graphs(objective.network.example_input.device)
    # A capture that failed on one rank would leave the other ranks blocked in theirs.
    if is_enabled and isinstance(engine, FusedEngine) and engine.distributed.world_size == 1:
        return cuda_graph.GraphRunner(engine.compiler, objective.settings.cuda_streams)
    return None


def is_compilation_amortized(network: FunctionalModule, settings: Settings, total_steps: int) -> bool:
    """Return whether compiling `network` is expected to save more time over `total_steps` than it takes."""
    x, layout = network.example_input, network.parameter_layout
    if x.is_cuda:
        return total_steps >= MIN_GPU_STEPS_TO_COMPILE
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        network(layout.unflatten(network.read_flat_state()[0]), x, x.new_ones(2, network.dropout_draws))
    image_count = settings.labeled_batch + settings.uses_pool * settings.unlabeled_batch
    # A forward and a backward pass cost 3 forward passes, and the counter measured one on 2 inputs.
    saved_seconds = SAVED_SECONDS_PER_STEP + SAVED_SECONDS_PER_FLOP * 3 * image_count * counter.get_total_flops() / 2
    return total_steps * saved_seconds > COMPILE_SECONDS + COMPILE_SECONDS_PER_TENSOR * len(layout.shapes)


def _build_weight_net(
    settings: Settings, classifier: NeuralClassifier, x: Tensor, module: nn.Module | None
) -> WeightNet:
    embedding_size = 0
    if settings.gate_input == "embedding":
        with torch.no_grad():
            embedding_size = classifier.copy().eval().embed_inputs(x)[1].shape[1]
    module = None if module is None else copy.deepcopy(module).to(x.device, classifier.dtype)
    return WeightNet(settings, len(classifier.classes), module, embedding_size)


def _resolve_compilation(
    settings: Settings, network: FunctionalModule, total_steps: int, fallbacks: FallbackLog
) -> Settings:
    """Return `settings` with `compile` set to "on" or "off", and without what needs a missing build tool."""
    device = network.example_input.device
    if settings.compile == "auto" and not is_compilation_amortized(network, settings, total_steps):
        fallbacks.log_info("This run is too short to amortize compilation, so the fused step runs uncompiled.")
        settings = disable_optimizations(settings, "compile")
    if missing_tool := find_missing_build_tool(device):
        if settings.kernels and device.type == "cuda":
            settings = fallbacks.disable_optimization(settings, "kernels", f"no {missing_tool} was found")
        if settings.compile != "off":
            settings = fallbacks.disable_optimization(settings, "compile", f"no {missing_tool} was found")
    return replace(settings, compile="off" if settings.compile == "off" else "on")


def _build_functional_module(
    settings: Settings, classifier: NeuralClassifier, x: Tensor
) -> tuple[FunctionalModule, CompatibilityErrors]:
    """Return the module in the fastest dtype and memory format that it supports, and the errors of faster ones."""
    module, is_fused = classifier.net, settings.engine == "fused"
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise InputError("model has no parameter with requires_grad=True.")
    if classifier.frozen is not None:
        return FunctionalModule(module, x, classifier.dtype, False), CompatibilityErrors()
    fastest_dtype = resolve_precision(settings.precision, x.device) if is_fused else classifier.dtype
    if is_builtin_architecture(settings.model):
        return FunctionalModule(module, x, fastest_dtype, is_fused), CompatibilityErrors()
    message = ""
    for channels_last, dtype in dict.fromkeys(product((is_fused, False), (fastest_dtype, classifier.dtype))):
        try:
            network = FunctionalModule(module, x, dtype, channels_last)
            TracedPasses(network, x, x.new_ones(2, network.dropout_draws), True, Compiler(False))
            return network, CompatibilityErrors(bfloat16="" if dtype == fastest_dtype else message)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a third-party module can raise any type
            message = summarize_error(error)
    try:
        return FunctionalModule(module, x, classifier.dtype, False), CompatibilityErrors(forward_mode=message)
    except (RuntimeError, TypeError, ValueError, AttributeError) as error:
        shape = ["N", *x.shape[1:]]
        raise InputError(
            f"model must map inputs of shape {shape} to a tensor of logits: {summarize_error(error)}"
        ) from error
