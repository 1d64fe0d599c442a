"""The preflight check: an accelerated or compiled step must match the reference, or its optimizations are disabled."""

import gc
from collections.abc import Callable
from dataclasses import replace

import torch

from ds3l_fast.core.device import resolve_precision
from ds3l_fast.core.distributed import SINGLE_PROCESS, DistributedContext
from ds3l_fast.core.fallbacks import OPTIMIZATIONS, FallbackLog, disable_optimizations
from ds3l_fast.core.settings import BASE_METHODS, Settings
from ds3l_fast.core.timing import measure_phase
from ds3l_fast.data.split import Split
from ds3l_fast.kernels import ops
from ds3l_fast.meta import cuda_graph
from ds3l_fast.meta.parity import get_trial_count
from ds3l_fast.models.classifier import NeuralClassifier
from ds3l_fast.solvers.base import NO_COMPONENTS, CustomComponents
from ds3l_fast.solvers.iterative import parity
from ds3l_fast.solvers.iterative.trainer import Trainer
from ds3l_fast.standalone.errors import Ds3lError, InputError, summarize_error

MAX_PARITY_BATCHES = 2  # a systematic error fails on every batch, and an unlucky rounding on one
OUT_OF_MEMORY = "the GPU ran out of memory"


@measure_phase("preflight")
def build_validated_trainer(
    settings: Settings,
    classifier: NeuralClassifier,
    split: Split,
    fallbacks: FallbackLog,
    distributed: DistributedContext = SINGLE_PROCESS,
    components: CustomComponents = NO_COMPONENTS,
) -> Trainer:
    """Return a `Trainer` of these arguments at step 0, without the optimizations that fail `check_step_parity`.

    Raises:
        InputError: A step does not fit in GPU memory.
        Ds3lError: The step fails on the device even with all optimizations disabled.
    """

    def build_trainer(settings: Settings, distributed: DistributedContext = SINGLE_PROCESS) -> Trainer:
        return Trainer(settings, classifier, split, fallbacks, distributed, components)

    trainer, world_size = build_trainer(settings, distributed), distributed.world_size
    settings = trainer.settings
    has_custom_code = components.weight_net is not None or settings.base not in BASE_METHODS
    traces_custom_code = has_custom_code and settings.engine == "fused"
    if classifier.device.type == "cpu" and settings.compile == "off" and not traces_custom_code:
        return trainer
    with torch.random.fork_rng([]):  # all ranks must continue from one random state, whatever each one tests
        if world_size > 1:  # each rank checks its shard without collectives, so that a failure blocks no other rank
            shard_settings = replace(
                disable_optimizations(settings, "cuda_graph"),
                labeled_batch=settings.labeled_batch // world_size,
                unlabeled_batch=settings.unlabeled_batch // world_size,
            )
            trainer = build_trainer(shard_settings)
        error, checked_settings = check_step_parity(trainer), trainer.settings
        if not error and world_size == 1:
            trainer.reset(split.labeled, settings.uses_pool)
            return trainer
        del trainer
        errors = _find_failing_optimizations(checked_settings, error, classifier.device, build_trainer) if error else {}
    for rank_errors in distributed.all_gather_object(errors):
        for name, reason in rank_errors.items():
            settings = fallbacks.disable_optimization(settings, name, reason)
    return build_trainer(settings, distributed)


def check_step_parity(trainer: Trainer) -> str:
    """Return a description of the first error in the step of `trainer`, or "" if there is none."""
    try:
        return _find_parity_error(trainer) or _find_graph_sampling_error(trainer)
    except torch.OutOfMemoryError:
        return OUT_OF_MEMORY
    except Exception as error:  # compilers, drivers and kernels each raise their own types
        return summarize_error(getattr(error, "inner_exception", error))


def _find_parity_error(trainer: Trainer) -> str:
    trial_count = get_trial_count(trainer.classifier.device)
    for batch_index in range(MAX_PARITY_BATCHES):
        failures = [result for result in parity.compare_engines(trainer, trial_count, batch_index) if not result.passed]
        if not failures:
            return ""
    return str(failures[0])


def _find_graph_sampling_error(trainer: Trainer) -> str:
    """Check the CUDA graphs that include batch sampling. `compare_engines` supplies its batches, so it cannot."""
    if all(trainer.check_graph_sampling(flags) for flags in parity.list_pool_step_flags(trainer)):
        return ""
    return "a replay samples a different batch than eager code"


def _find_failing_optimizations(
    settings: Settings, initial_error: str, device: torch.device, build_trainer: Callable[[Settings], Trainer]
) -> dict[str, str]:
    """Enable the optimizations of `settings` one at a time, and return the error of each one that fails by name."""
    cached_errors = {settings: initial_error}

    def check_without(*names: str) -> str:
        if (candidate := disable_optimizations(settings, *names)) not in cached_errors:
            gc.collect()  # frees the memory of the previous trainer
            cached_errors[candidate] = check_step_parity(build_trainer(candidate))
        return cached_errors[candidate]

    active = _list_active_optimizations(settings, device)
    if initial_error == OUT_OF_MEMORY:  # every optimization except the CUDA graph reduces memory use
        if "cuda_graph" in active and not check_without("cuda_graph"):
            return {"cuda_graph": initial_error}
        raise InputError(_format_out_of_memory_error(settings))
    errors: dict[str, str] = {}
    for index, name in enumerate(active):
        error = check_without(*errors, *active[index + 1 :])
        if error and (error != OUT_OF_MEMORY or name == active[-1]):
            errors[name] = error
        if "engine" in errors:  # the other optimizations are parts of the fused engine
            break
    if error := check_without(*errors):
        if error == OUT_OF_MEMORY:
            raise InputError(_format_out_of_memory_error(settings))
        raise Ds3lError(f"Even the reference step fails on device {device}: {error.rstrip('.')}. Use --device cpu.")
    return errors


def _list_active_optimizations(settings: Settings, device: torch.device) -> list[str]:
    is_applicable = {
        "precision": resolve_precision(settings.precision, device) == torch.bfloat16,
        "kernels": ops.uses_triton(device),
        "cuda_graph": cuda_graph.supports_graphs(device),
    }
    names = [
        name
        for name, optimization in OPTIMIZATIONS.items()
        if getattr(settings, name) != optimization.disabled_value and is_applicable.get(name, True)
    ]
    return names if "engine" in names else []


def _format_out_of_memory_error(settings: Settings) -> str:
    labeled, unlabeled = settings.labeled_batch, settings.unlabeled_batch
    halved_options = f"--set labeled_batch={max(labeled // 2, 2)} --set unlabeled_batch={max(unlabeled // 2, 2)}"
    return (
        f"A step of model={settings.model} with labeled_batch={labeled} and unlabeled_batch={unlabeled} does not fit "
        f"in the GPU's free memory. Try {halved_options}, a smaller --model or --image-size, or --frozen for a "
        "pretrained model."
    )
