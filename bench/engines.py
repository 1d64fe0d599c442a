"""`ds3l bench`: times whole steps of each engine, including sampling, augmentation and the optimizer."""

import json
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

import torch

from ds3l_fast.bench import parity, workload
from ds3l_fast.bench.measurement import measure_peak_megabytes, time_interleaved
from ds3l_fast.bench.tuned_reference import tune_reference
from ds3l_fast.core.device import configure_cuda_math, resolve_device, use_thread_count
from ds3l_fast.core.logging import logger
from ds3l_fast.core.outputs import OutputFile, check_suffix, read_file_header
from ds3l_fast.core.settings import DIRECTORY_SETTINGS, PATH_SETTINGS, Settings
from ds3l_fast.data.limits import check_class_count
from ds3l_fast.meta import cuda_graph
from ds3l_fast.models.architectures import is_builtin_architecture
from ds3l_fast.reports.table import Table
from ds3l_fast.solvers.applicability import find_unmet_requirement
from ds3l_fast.solvers.iterative.trainer import Trainer
from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.files import is_stream

Row = dict[str, Any]
UNUSED_SETTINGS = {
    *PATH_SETTINGS,
    *DIRECTORY_SETTINGS,
    *("ratio", "color_correction", "engine", "solver", "guard", "checkpoint_every", "tensorboard", "graph_refreshes"),
} - {"source"}  # which selects the shape of the synthetic images


def benchmark_engines(
    models: Sequence[str],
    bases: Sequence[str],
    path: str | Path | None = None,
    *,
    overwrite: bool = False,
    classes: int = 6,
    seconds: float = 20,
    peer: bool = False,
    exclusive_use: Callable[[], AbstractContextManager] = nullcontext,
    on_timed: Callable[[list[Row]], None] = lambda _: None,
    **options: Any,
) -> list[Row]:
    """Time each engine for each combination of `models` and `bases`.

    Args:
        models: Model names.
        bases: Base method names.
        path: A JSON file, which is rewritten after each combination.
        overwrite: Replace a `path` that this function did not write.
        classes: The number of classes of the synthetic data.
        seconds: The timing duration of each combination.
        peer: Also time the TorchOpt engine.
        exclusive_use: Returns the context manager inside which steps are timed.
        on_timed: Receives a combination's rows before its parity check.
        **options: Settings for every engine.

    Returns:
        One row per model, base method and engine.
    """
    check_suffix(path or "", [".json"])
    output = OutputFile(path, "a benchmark", _is_benchmark_file, overwrite) if path else None
    device = resolve_device(options.get("device", "auto"))
    check_class_count(classes)
    if peer and find_spec("torchopt") is None:
        raise InputError("--peer requires TorchOpt: pip install torchopt")
    if unused_names := sorted(options.keys() & UNUSED_SETTINGS):
        raise InputError(f"bench times every engine on synthetic data, so {unused_names[0]} would have no effect.")
    explicit_names = list(options)
    options = {"compile": "on", "precision": "mixed" if device.type == "cuda" else "float32"} | options
    cases = [workload.make_paper_settings(*pair, **options) for pair in product(models, bases)]
    if classes < 2:
        raise InputError(f"classes must be at least 2, got {classes}.")
    for settings in cases:
        _check_has_meta_steps(settings)
    for name in explicit_names:
        if all(requirements := [find_unmet_requirement(name, settings) for settings in cases]):
            raise InputError(f"{name}={options[name]!r} would have no effect: it requires {requirements[0]}.")
    rows: list[Row] = []
    for settings in cases:
        logger.info(f"Compiling and timing {settings.model} with {settings.base}...")
        uses_tf32 = settings.precision in ("mixed", "bfloat16")  # the baselines may use it
        with configure_cuda_math(tf32=uses_tf32), use_thread_count(settings.threads or torch.get_num_threads()):
            rows += _compare_engines(settings, classes, seconds, peer, device, exclusive_use, on_timed)
        if output and (settings is cases[-1] or not is_stream(output.path)):
            output.write_text(json.dumps(rows, indent=2) + "\n")
    return rows


def _check_has_meta_steps(settings: Settings) -> None:
    if not settings.learns_weights or not settings.meta_every or settings.start:
        raise InputError(
            "bench times meta-steps, so it requires a semi-supervised base, weights='learned', meta_every >= 1 and "
            f"start=0; got base={settings.base!r}, weights={settings.weights!r}, meta_every={settings.meta_every} "
            f"and start={settings.start}."
        )


def _is_benchmark_file(path: Path) -> bool:
    return read_file_header(path).startswith(b'[\n  {\n    "model": ') and b'"ms_per_step"' in read_file_header(path)


def _compare_engines(
    settings: Settings,
    num_classes: int,
    seconds: float,
    includes_torchopt: bool,
    device: torch.device,
    exclusive_use: Callable,
    on_timed: Callable,
) -> list[Row]:
    image_size = 32 if is_builtin_architecture(settings.model) else settings.image_size
    split = workload.make_synthetic_split(
        (1, 28, 28) if settings.source == "mnist" else (3, image_size, image_size), num_classes
    )
    eager_settings = replace(
        settings, engine="reference", precision="float64" if settings.precision == "float64" else "float32"
    )
    variants = {
        "reference": eager_settings,
        **({"reference-tuned": eager_settings} if settings.cuda_graph and cuda_graph.supports_graphs(device) else {}),
        "fused": settings,
        "plain-eager": replace(eager_settings, weights="uniform"),
        "plain-fused": replace(settings, weights="uniform"),
    } | ({"torchopt": eager_settings} if includes_torchopt else {})
    trainers = {name: workload.make_trainer(variant, split, device) for name, variant in variants.items()}
    if "reference-tuned" in trainers:
        tune_reference(trainers["reference-tuned"], settings.precision)
    if includes_torchopt:
        from ds3l_fast.bench.torchopt_engine import TorchOptEngine

        trainers["torchopt"].engine = TorchOptEngine(trainers["torchopt"].objective)

    def run_cycle(trainer: Trainer) -> None:
        for _ in range(settings.meta_every):
            trainer.train_step()

    cycles = {name: partial(run_cycle, trainer) for name, trainer in trainers.items()}
    peak_megabytes = {}
    for name, cycle in cycles.items():
        cycle()
        peak_megabytes[name] = measure_peak_megabytes(cycle, device)  # before a CUDA graph hides its allocations
        for _ in range(cuda_graph.WARMUP_STEPS if trainers[name].graph_runner else 0):
            cycle()
    with exclusive_use():
        milliseconds = time_interleaved({**cycles}, seconds, device)
    image_count = settings.labeled_batch + settings.unlabeled_batch
    rows: list[Row] = [
        {
            "model": settings.model,
            "base": settings.base,
            "engine": name,
            "device": device.type,
            "threads": torch.get_num_threads(),
            "precision": str(trainer.objective.network.precision).removeprefix("torch."),
            "classes": num_classes,
            "labeled_batch": settings.labeled_batch,
            "unlabeled_batch": settings.unlabeled_batch,
            "meta_every": settings.meta_every,
            "ms_per_step": milliseconds[name] / settings.meta_every,
            "images_per_second": 1e3 * image_count * settings.meta_every / milliseconds[name],
            "compile_seconds": trainer.engine.compile_seconds,
            "peak_mb": peak_megabytes[name],
        }
        for name, trainer in trainers.items()
    ]
    on_timed(rows)
    reference = workload.make_trainer(eager_settings, split, device)  # new, so its step is independent of the timing
    for _ in range(2 * settings.meta_every):
        reference.train_step()
    trainers["fused"].reset(trainers["fused"].labeled, uses_pool=True)
    errors = parity.measure_parity_errors(trainers["fused"], reference, split)
    errors_by_engine: dict[str, Row] = {"fused": errors, "reference": {"meta_grad_error": 0.0}}
    return [row | dict.fromkeys(errors) | errors_by_engine.get(row["engine"], {}) for row in rows]


def build_table(rows: list[Row]) -> Table:
    """Format the `rows` of `benchmark_engines` for printing, with speed-up and overhead."""
    milliseconds = {(row["model"], row["base"], row["engine"]): row["ms_per_step"] for row in rows}
    plain_engines = {"fused": "plain-fused", "reference": "plain-eager", "torchopt": "plain-eager"}
    display_rows = []
    for row in rows:
        ms, error, key = row["ms_per_step"], row["meta_grad_error"], (row["model"], row["base"])
        display_rows.append(
            {name: row[name] for name in ("model", "base", "engine", "precision")}
            | {
                "ms/step": f"{ms:.2f}",
                "images/s": f"{row['images_per_second']:,.0f}",
                "speed-up": f"{milliseconds[*key, 'reference'] / ms:.2f}x",
                "overhead": f"{ms / milliseconds[*key, plain_engines[row['engine']]]:.2f}x"
                if row["engine"] in plain_engines
                else None,
                "compile s": f"{row['compile_seconds']:.0f}",
                "peak MB": f"{row['peak_mb']:.0f}",
                "meta-grad error": f"{error:.1e}" if row["engine"] == "fused" else None,
                "limit": f"{row['meta_grad_limit']:.1e}" if row["engine"] == "fused" else None,
            }
        )
    first = rows[0]  # all rows share these values
    batches = f"{first['labeled_batch']} + {first['unlabeled_batch']} images, meta-step every {first['meta_every']}"
    legend = "Speed-up is over the reference, overhead over the plain method."
    return Table(f"{first['device']}, {batches}. {legend}", display_rows)


def make_chart_output(path: str | Path, overwrite: bool = False) -> OutputFile:
    """Return the output file for `write_chart`, so that `path` is validated before the benchmark runs."""
    from ds3l_fast.reports import charts  # a GPU machine may lack matplotlib

    check_suffix(path, [".png"])
    return charts.make_figure_output(path, overwrite)


def write_chart(rows: list[Row], output: OutputFile) -> None:
    """Plot the step times of the benchmark `rows`, and write them to `output` as PNG."""
    from ds3l_fast.reports import charts

    groups: dict[str, dict[str, float]] = {}
    for row in rows:
        groups.setdefault(f"{row['model']}, {row['base']}", {})[row["engine"]] = row["ms_per_step"]
    output.write_bytes(charts.encode_figure(charts.plot_step_times(groups), "png"))
