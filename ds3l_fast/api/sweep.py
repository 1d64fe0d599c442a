"""`sweep`: one run for each ratio, method and seed, distributed over worker processes."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from ds3l_fast.api import sweep_inputs
from ds3l_fast.api.sweep_inputs import ModuleFactory
from ds3l_fast.api.sweep_report import write_sweep_report
from ds3l_fast.api.train import train
from ds3l_fast.api.train_options import resolve_and_validate
from ds3l_fast.core.device import configure_cuda_math, resolve_device
from ds3l_fast.core.distributed import SINGLE_PROCESS, DistributedContext
from ds3l_fast.core.fallbacks import FallbackLog
from ds3l_fast.core.logging import log_scope, logger, use_log_scope
from ds3l_fast.core.processes import map_in_processes
from ds3l_fast.core.progress import format_duration
from ds3l_fast.core.settings import BUILTIN_DATASETS, CUSTOM_MODULE, Settings
from ds3l_fast.models.feature_extractor import FeatureExtractor
from ds3l_fast.reports.table import Table
from ds3l_fast.runs import config as run_config
from ds3l_fast.runs.directory import DEFAULT_RUNS_DIRECTORY
from ds3l_fast.runs.run import Run
from ds3l_fast.solvers import presets
from ds3l_fast.solvers.applicability import check_options_apply, find_unmet_requirement
from ds3l_fast.solvers.iterative.engine_selection import is_compilation_amortized
from ds3l_fast.solvers.iterative.methods import get_registered_object, import_method, register_method
from ds3l_fast.solvers.iterative.methods.protocol import BaseMethod
from ds3l_fast.solvers.iterative.preflight import build_validated_trainer
from ds3l_fast.solvers.iterative.preparation import prepare_training
from ds3l_fast.solvers.iterative.training_cache import TrainingCache
from ds3l_fast.solvers.split_loading import load_split
from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.resource_limits import limit_thread_count

DEFAULT_RATIOS, DEFAULT_SEEDS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6), (0, 1, 2)
PAPER_BASES = ("pi", "temporal-ensembling", "mean-teacher", "vat")
PROBE_STEP_COUNT = 8
MIN_TASKS_PER_WORKER = 4  # for load balance


@dataclass(frozen=True)
class RunSpec:
    method: str
    options: dict[str, Any]
    settings: Settings
    directory: Path
    registered_method: BaseMethod | None

    def load_base_method(self) -> None:
        """Make the caller's own base method available in a worker process."""
        if self.registered_method is None:
            import_method(self.settings.base)
        else:
            register_method(self.settings.base, self.registered_method)


class MethodEstimate(NamedTuple):
    training_seconds: float  # of all the method's pending runs, on one worker
    scoring_count: int  # how often those runs score a pool
    seconds_per_scoring: float  # 0 if it was not timed
    compile_mode: str


@use_log_scope
def sweep(
    source: str | Path,
    ratios: Sequence[float] = DEFAULT_RATIOS,
    methods: Sequence[str] = (),
    seeds: Sequence[int] = DEFAULT_SEEDS,
    *,
    model: str | nn.Module | ModuleFactory | None = None,
    out: str | Path | None = None,
    jobs: int | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
    **options: Any,
) -> Table | None:
    """Train one run for each combination of `ratios`, `methods` and `seeds`, and write the paper's figures.

    Args:
        source: A built-in dataset, or a directory of class directories, which requires the option `seen_classes`.
        ratios: Fractions of the pool that come from unseen classes, each in [0, 1].
        methods: "<base>" for learned weights, "<base>:uniform" or "<base>:oracle". By default the paper's.
        seeds: Random seeds, one run each.
        model: A model's name, or a function without arguments that returns a new module. It is called for each run,
            with torch seeded by the run's seed. If it is a module, every run starts from a copy of it.
        out: The output directory, by default `runs/sweep-<source>-<preset>`. Finished runs in it are reused.
        jobs: The number of worker processes. By default one per core, or one on a GPU or with several ranks.
        dry_run: Log the estimated duration, and train nothing.
        overwrite: Replace tables and figures that were edited.
        quiet: Suppress progress output.
        **options: Fields of `Settings`, applied to every run, such as `seen_classes`, `labels_per_class`, `pool_size`
            and `protocol`. The sweep sets `ratio`, `seed`, `base` and `weights`.

    Returns:
        Test accuracy by method and ratio, or None if `dry_run` is true. If `methods` includes "supervised", a row's
        `difference`, `difference_low` and `difference_high` are its paired difference from it, with a 95% interval.

    Raises:
        InputError: `source` has too few images, or `out` holds runs with other settings, images or modules.
    """
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs must be at least 1, got {jobs}.")
    factory = sweep_inputs.make_module_factory(model)
    options = run_config.normalize_options(options | {"source": source, "model": CUSTOM_MODULE if factory else model})
    if options["source"] not in BUILTIN_DATASETS and not options.get("seen_classes"):
        raise InputError(
            f"sweep varies the ratio, so source must be one of {', '.join(BUILTIN_DATASETS)}, or a directory of class "
            f"directories with --seen-classes; got {str(source)!r} and no seen_classes."
        )
    if options.setdefault("solver", "steps") != "steps":
        raise InputError(f"sweep compares base methods, so solver must be steps, got {options['solver']!r}.")
    if not (ratios and seeds):
        raise InputError(f"ratios and seeds must not be empty, got ratios={list(ratios)}, seeds={list(seeds)}.")
    if swept_names := sorted(options.keys() & {"ratio", "seed", "base", "weights"}):
        raise InputError(f"A sweep sets {', '.join(swept_names)} itself. Use --ratios, --seeds and --methods.")
    base_settings = presets.resolve_settings(options)
    resolve_and_validate(options, None, world_size=1)
    sweep_inputs.build_module(factory, seeds[0])
    device = resolve_device(base_settings.device)
    if device.type == "cuda":  # a worker that cannot use the GPU must fail, not fall back to the CPU
        options["device"] = str(device)
    directory = Path(out or DEFAULT_RUNS_DIRECTORY / f"sweep-{Path(base_settings.source).name}-{base_settings.preset}")
    uniform_methods = [f"{base}:uniform" for base in (base_settings.base, *PAPER_BASES, "pseudo-label")]
    specs = _build_specs(
        methods or ("supervised", base_settings.base, *PAPER_BASES, *uniform_methods), ratios, seeds, options, directory
    )
    for name in options:
        if all(find_unmet_requirement(name, spec.settings) for spec in specs):
            check_options_apply(specs[0].options, [name])
    sweep_inputs.check_data_available(base_settings, ratios, directory)

    with DistributedContext.join_process_group(device) as distributed:
        pending = distributed.run_on_main_process(lambda: _find_pending_specs(specs, factory))
        jobs = jobs or (1 if distributed.world_size > 1 else _count_default_workers(device, base_settings.threads))
        tasks = _split_into_tasks(pending, jobs * distributed.world_size)
        jobs = max(min(jobs, len(tasks)), 1)
        threads = base_settings.threads or max(limit_thread_count(torch.get_num_threads()) // jobs, 1)
        run_tasks = partial(map_in_processes, process_count=jobs, thread_count=threads)
        by_method = _group_specs(pending, lambda spec: spec.method)
        estimate_method = partial(
            _estimate_method,
            world_size=distributed.world_size,
            scoring_method=next(iter(by_method), ""),
            factory=factory,
        )
        estimates = distributed.run_on_main_process(lambda: run_tasks(estimate_method, list(by_method.values())))
        seconds_per_scoring = max((estimate.seconds_per_scoring for estimate in estimates), default=0)
        seconds = sum(e.training_seconds + e.scoring_count * seconds_per_scoring for e in estimates)
        duration = format_duration(seconds / (jobs * distributed.world_size))
        if distributed.is_main_process:
            logger.info(
                f"{len(pending)} of {len(specs)} runs are left, which will take about {duration} and any compiling."
            )
        if dry_run:
            return None
        compile_modes = {method: estimate.compile_mode for method, estimate in zip(by_method, estimates, strict=True)}
        directories = [spec.directory for spec in pending]
        train_task = partial(
            _train_runs, compile_modes=compile_modes, directories=directories, factory=factory, quiet=quiet
        )
        run_tasks(train_task, tasks[distributed.rank :: distributed.world_size])
        distributed.all_reduce_mean(torch.zeros(1, device=device))  # a barrier
        by_method = _group_specs(specs, lambda spec: spec.method)
        runs = distributed.run_on_main_process(
            lambda: {m: [Run(spec.directory) for spec in group] for m, group in by_method.items()}
        )
        table = distributed.run_on_main_process(lambda: write_sweep_report(runs, directory, base_settings, overwrite))
        if distributed.is_main_process:
            logger.info(f"Figures and tables are in {directory}.")
        return table


def _build_specs(
    methods: Sequence[str], ratios: Sequence[float], seeds: Sequence[int], options: dict[str, Any], directory: Path
) -> list[RunSpec]:
    specs = []
    for method, ratio, seed in dict.fromkeys(product((m.removesuffix(":learned") for m in methods), ratios, seeds)):
        base, _, weights = method.partition(":")
        run_options = options | {"base": base, "weights": weights or "learned", "ratio": ratio, "seed": seed}
        name = f"{method.replace(':', '-')}-ratio{ratio:g}-seed{seed}"
        import_method(base)
        run_directory = (directory / name).absolute()  # a reused worker keeps the working directory that it started in
        settings = presets.resolve_settings(run_options)
        specs.append(RunSpec(method, run_options, settings, run_directory, get_registered_object(base)))
    return specs


def _group_specs[K](specs: list[RunSpec], get_key: Callable[[RunSpec], K]) -> dict[K, list[RunSpec]]:
    groups: dict[K, list[RunSpec]] = {}
    for spec in specs:
        groups.setdefault(get_key(spec), []).append(spec)
    return groups


def _find_pending_specs(specs: list[RunSpec], factory: ModuleFactory | None) -> list[RunSpec]:
    """Return the `specs` whose runs are unfinished. Raise InputError if one was started with different inputs."""
    started = [(spec, Run(spec.directory)) for spec in specs if (spec.directory / "config.json").exists()]
    for spec, run in started:
        run_config.merge_resume_options(run, vars(spec.settings))
    sweep_inputs.check_same_inputs([run for _, run in started], specs[0].settings, factory)
    finished_directories = {run.path for _, run in started if run.is_finished}
    return [spec for spec in specs if spec.directory not in finished_directories]


def _count_default_workers(device: torch.device, threads_per_run: int) -> int:
    """Use one worker on a GPU, which several would time-slice with unmeasured benefit."""
    return 1 if device.type == "cuda" else max(limit_thread_count(torch.get_num_threads()) // (threads_per_run or 1), 1)


def _split_into_tasks(specs: list[RunSpec], worker_count: int) -> list[Sequence[RunSpec]]:
    """Group runs that can share a `TrainingCache`. The supervised tasks are the shortest, and come last."""
    max_size = max(len(specs) // (MIN_TASKS_PER_WORKER * worker_count), 1) if worker_count > 1 else len(specs)
    groups = _group_specs(specs, lambda spec: (spec.method, spec.settings.seed)).values()
    tasks = [task for group in groups if group[0].settings.uses_pool for task in batched(group, max_size)]
    return [*tasks, *(group for group in groups if not group[0].settings.uses_pool)]


@use_log_scope
def _train_runs(
    specs: Sequence[RunSpec],
    compile_modes: dict[str, str],
    directories: list[Path],
    *,
    factory: ModuleFactory | None,
    quiet: bool,
) -> None:
    """Train `specs` in order. `directories` are those of all pending runs, and give the progress count."""
    cache = TrainingCache()
    for spec in specs:
        spec.load_base_method()
        is_started = (spec.directory / "config.json").exists()
        options: dict[str, Any] = ({} if is_started else {"compile": compile_modes[spec.method]}) | spec.options
        if factory:
            options["model"] = sweep_inputs.build_module(factory, spec.settings.seed)
        run = train(
            out=spec.directory, resume=True, quiet=True, distributed=SINGLE_PROCESS, training_cache=cache, **options
        )
        finished_count = sum((directory / "result.json").exists() for directory in directories)
        outcome = f"{run.result['test_accuracy']:.2%} in {run.result['seconds']:.0f} s"
        logger.info(f"[{finished_count}/{len(directories)}] {spec.directory.name}: {outcome}")
        for name, reason in run.dropped.items():
            logger.warning(f"The optimization {name!r} was disabled: {reason}.")


@log_scope(quiet=True)
def _estimate_method(
    specs: list[RunSpec], world_size: int, scoring_method: str, factory: ModuleFactory | None
) -> MethodEstimate:
    """Time a few steps of each phase. `specs` are the pending runs of one method.

    Scoring the pool costs the same for every method, so it is timed for `scoring_method` alone.
    """
    specs[0].load_base_method()
    settings, fallbacks = specs[0].settings, FallbackLog(strict=False)
    device = resolve_device(settings.device)
    start_time = time.perf_counter()
    with configure_cuda_math():
        extractor = FeatureExtractor(settings, device, fallbacks)
        module = sweep_inputs.build_module(factory, settings.seed)
        classifier, split = prepare_training(settings, load_split(settings, extractor), device, extractor, module)
        trainer = build_validated_trainer(replace(settings, compile="off"), classifier, split, fallbacks)
        # One more for the final scoring, and one for start-up and the report, which take about as long.
        scoring_count = (len(trainer.graph_refresh_steps) + 2) * len(specs)
        scoring_seconds = (
            _measure_seconds(trainer.compute_graph_tables, device) if specs[0].method == scoring_method else 0.0
        )
        trainer.graph_refresh_steps.clear()
        first_pool_step, training_seconds = settings.first_pool_step, 0.0
        for trainer.step, step_count in (0, first_pool_step), (first_pool_step, settings.steps - first_pool_step):
            probe_count = PROBE_STEP_COUNT * (4 if device.type == "cuda" else 1)
            durations = [_measure_seconds(trainer.train_step, device) for _ in range(probe_count)]
            training_seconds += step_count * statistics.median(durations[probe_count // 2 :])
    seed_count = len({spec.settings.seed for spec in specs})
    setup_seconds = (time.perf_counter() - start_time - scoring_seconds) * seed_count  # each seed is traced once
    training_count = len(specs) if settings.uses_pool else seed_count
    total_steps = settings.steps * training_count // world_size
    compile_mode = "on" if is_compilation_amortized(trainer.objective.network, settings, total_steps) else "off"
    return MethodEstimate(
        setup_seconds + training_seconds * training_count, scoring_count, scoring_seconds, compile_mode
    )


def _measure_seconds(function: Callable[[], object], device: torch.device) -> float:
    start_time = time.perf_counter()
    function()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start_time
