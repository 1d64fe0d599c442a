"""`train`: resolves the settings, loads the data, runs the solver and writes the run directory."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import torch
from torch import Tensor, nn

from ds3l_fast.api import python_inputs, train_options
from ds3l_fast.core.device import configure_cuda_math, describe_environment, resolve_device, use_thread_count
from ds3l_fast.core.distributed import DistributedContext
from ds3l_fast.core.fallbacks import FallbackLog
from ds3l_fast.core.formatting import format_count
from ds3l_fast.core.logging import get_logged_warnings, log_scope, logger, use_log_scope
from ds3l_fast.core.options import TrainOptions
from ds3l_fast.core.settings import CUSTOM_MODULE, TENSOR_SOURCE, Settings
from ds3l_fast.core.timing import measure_phase, record_phases
from ds3l_fast.data.label_recovery import LostLabelAction, check_lost_labels
from ds3l_fast.data.row_index import build_row_index
from ds3l_fast.data.split import Split
from ds3l_fast.models.feature_extractor import FeatureExtractor
from ds3l_fast.models.timm_backbone import get_license_warning
from ds3l_fast.reports.html_report import HtmlReport
from ds3l_fast.reports.thumbnails import write_thumbnails
from ds3l_fast.runs import config as run_config
from ds3l_fast.runs.directory import (
    add_resume_hint,
    create_run_directory,
    lock_run_directory,
    record_pending_options,
    remove_entries,
)
from ds3l_fast.runs.migrations import migrate_checkpoint_tensors
from ds3l_fast.runs.object_signatures import describe_objects
from ds3l_fast.runs.pool_files import write_pool_digests
from ds3l_fast.runs.results import write_results
from ds3l_fast.runs.run import Run
from ds3l_fast.solvers.base import CustomComponents, FitContext, FitResult
from ds3l_fast.solvers.registry import get_solver
from ds3l_fast.solvers.split_loading import load_split
from ds3l_fast.standalone.errors import Ds3lError, InputError
from ds3l_fast.standalone.files import write_json, write_text

if TYPE_CHECKING:
    from ds3l_fast.solvers.iterative.training_cache import TrainingCache


@use_log_scope
def train(
    source: str | Path | Split | None = None,
    *,
    model: str | nn.Module | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    config: str | Path | None = None,
    lost_labels: LostLabelAction | None = None,
    quiet: bool = False,
    transform: Callable[[Tensor], Tensor] | None = None,
    strong_transform: Callable[[Tensor], Tensor] | None = None,
    weight_net: nn.Module | None = None,
    callback: Callable[[dict[str, Any]], object] | None = None,
    distributed: DistributedContext | None = None,
    training_cache: "TrainingCache | None" = None,
    **options: Unpack[TrainOptions],
) -> Run:
    """Train an open-set classifier on labeled and unlabeled images, and write a run directory.

    Args:
        source: A built-in dataset ("digits", "mnist", "fashion-mnist", "svhn", "cifar10" or "cifar100"), a directory
            of images, or a `Split` of tensors. It may be omitted with `resume` or `config`, or if the options
            `labeled` and `unlabeled` are each a `Dataset` or a `DataLoader`.
        model: The name of a built-in architecture or of a timm model, or a module, which is copied and not modified.
            The default depends on `source`.
        out: The run directory. The default is a new directory under `runs/`.
        resume: Continue the run in `out` from its last checkpoint. A finished run is returned as it is.
        overwrite: Replace the run in `out`.
        config: The config.json of a previous run, whose settings become the defaults.
        lost_labels: What to do with labels that a label table has dropped or reverted, according to its history:
            "restore" writes them back, "discard" accepts the table, and "warn" trains without them this time.
            By default, a loss that looks like an accident is an error, and any other is a warning.
        quiet: Suppress progress output and warnings. The run's result still lists the warnings.
        transform: Replaces the built-in augmentation. It maps one input tensor to one of the same shape and value
            range, and runs only in training. `augment="none"` disables augmentation.
        strong_transform: Produces the strong view of an unlabeled input, as for FixMatch. By default `transform`.
        weight_net: Maps [N, size] inputs to non-negative weights [N] or [N, 1]. The setting `gate_input` selects the
            inputs, such as "loss" or "embedding". It is copied and not modified.
        callback: Is called with each record of metrics.jsonl when it is logged, on the main process. It
            requires the iterative solver.
        distributed: For internal use: the process group. By default it is joined from `torchrun`'s environment.
        training_cache: For internal use: the trainer that the runs of a `sweep` share.
        **options: Fields of `Settings`.

    Returns:
        The finished run.

    Raises:
        InputError: An option or an input file is invalid, or `out` holds a run and neither `resume` nor `overwrite`
            is set.
        Ds3lError: Training failed.
    """
    start_time = time.monotonic()
    components = CustomComponents(transform, strong_transform, weight_net)
    component_options = python_inputs.get_component_options(components, callback, dict(options))
    split, user_options = python_inputs.extract_split(source, dict(options) | component_options)
    module = model if isinstance(model, nn.Module) else None
    inputs = {"source": TENSOR_SOURCE if split else source, "model": CUSTOM_MODULE if module is not None else model}
    requested, previous_run = train_options.collect_options(user_options | inputs, config, out, resume, overwrite)
    device = resolve_device(requested.get("device", "auto"))
    with ExitStack() as stack:
        phase_seconds = stack.enter_context(record_phases())
        distributed = distributed or stack.enter_context(DistributedContext.join_process_group(device))
        stack.enter_context(log_scope(quiet=not distributed.is_main_process))
        if previous_run := distributed.run_on_main_process(lambda: previous_run):
            requested = run_config.merge_resume_options(previous_run, requested)
        # A resumed run is checked against its saved settings, and a sweep checks its options across all methods.
        explicit_names = (
            () if previous_run or training_cache else train_options.list_explicit_names(user_options, config)
        )
        settings = train_options.resolve_and_validate(requested, split, distributed.world_size, explicit_names)
        python_inputs.check_components(settings, components)
        if callback is not None and not settings.solver_traits.is_iterative:
            raise InputError(f"callback would have no effect: it requires solver=steps, got solver={settings.solver}.")
        distributed.run_on_main_process(lambda: check_lost_labels(settings, lost_labels))
        run_directory = Path(out or distributed.run_on_main_process(lambda: create_run_directory(settings)))
        run_config.check_inputs_not_overwritten(settings, run_directory)
        if distributed.is_main_process:
            stack.enter_context(lock_run_directory(run_directory, resume or overwrite))
            stack.enter_context(record_pending_options(run_directory, requested))
            stack.enter_context(add_resume_hint(run_directory, is_resumed=previous_run is not None))
        if warning := get_license_warning(settings):
            logger.warning(warning)
        stack.enter_context(_isolate_torch_state(settings.threads, device))
        fallbacks = FallbackLog(strict=False)
        extractor = FeatureExtractor(settings, device, fallbacks, distributed)
        split = split or load_split(settings, extractor)
        fingerprint = run_config.fingerprint_split(split)
        if previous_run:
            run_config.check_same_data(previous_run, split, fingerprint)
            if distributed.run_on_main_process(lambda: previous_run.is_finished):
                logger.info(f"{run_directory} is already finished.")
                return previous_run

        def record_config(resolved: Settings, parameters: dict[str, Tensor]) -> None:
            if previous_run:
                _check_resumable(previous_run, resolved, parameters)
            if distributed.is_main_process:
                metadata = {"classes": split.classes, "data": fingerprint, "dropped": fallbacks.dropped}
                metadata |= {"objects": describe_objects({"model": module} | vars(components))}
                metadata |= describe_environment(device)
                run_config.write_config(run_directory, resolved, parameters, metadata, previous_run)
                write_pool_digests(run_directory, resolved, split.pool.ids)

        solver = get_solver(settings)
        logger.info(f"Preset {settings.preset}: {solver.describe_run(settings, device)}. {_describe_split(split)}.")
        context = FitContext(
            settings=settings,
            split=split,
            device=device,
            extractor=extractor,
            fallbacks=fallbacks,
            distributed=distributed,
            run_directory=run_directory,
            on_start=record_config,
            migrate_checkpoint=migrate_checkpoint_tensors,
            module=module,
            training_cache=training_cache,
            components=components,
            callback=callback,
        )
        fit_result = solver.fit(context)
        if distributed.is_main_process:
            assert fit_result is not None
            _write_outputs(run_directory, split, fit_result, start_time, phase_seconds)
        return distributed.run_on_main_process(lambda: Run(run_directory))


def _check_resumable(run: Run, settings: Settings, parameters: dict[str, Tensor]) -> None:
    """Raise unless `run` was started from the initial `parameters`, and on the engine of `settings`."""
    run_config.check_same_weights(run, settings, parameters)
    if settings.engine != run.settings.engine:  # the engines' checkpoints order the parameters differently
        raise Ds3lError(
            f"{run.path} was started with engine={run.settings.engine!r}, which fails on this device. Use --device cpu."
        )


def _write_outputs(
    run_directory: Path, split: Split, fit_result: FitResult, start_time: float, phase_seconds: dict[str, float]
) -> None:
    """Write the files of a finished run. result.json comes last, because it marks the run as finished."""
    (run_directory / "metrics.jsonl").touch()  # the closed-form solver logs no steps
    with measure_phase("report"):
        result = write_results(run_directory, split, fit_result)
        result |= {"warnings": get_logged_warnings(), "seconds": time.monotonic() - start_time}
        report = HtmlReport(Run(run_directory, result))
        datasets = split.labeled[build_row_index(split).labeled_only_indices], split.pool
        write_thumbnails(run_directory, datasets, report.get_thumbnail_rows())
        write_text(run_directory / "report.html", report.render())
    result |= {"seconds": time.monotonic() - start_time, "phase_seconds": phase_seconds}
    write_json(run_directory / "result.json", result)
    remove_entries(run_directory, "checkpoints")


@contextmanager
def _isolate_torch_state(thread_count: int, device: torch.device) -> Iterator[None]:
    """Configure torch for training, and restore the caller's random state, thread count and cuDNN flags on exit."""
    with (
        use_thread_count(thread_count),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        configure_cuda_math(),
        torch.enable_grad(),
    ):
        yield


def _describe_split(split: Split) -> str:
    classes = format_count(len(split.classes), "class")
    return f"{classes}, {len(split.labeled):,} labeled and {len(split.pool):,} unlabeled images"
