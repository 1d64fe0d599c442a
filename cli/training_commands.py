"""The commands that train and evaluate. Each imports its implementation when it runs, so `--help` is fast."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import ds3l_fast
from ds3l_fast.cli.options import (
    Assignments,
    Compile,
    DataDirectory,
    Device,
    LabelsPerClass,
    MetaEvery,
    ModelName,
    Overwrite,
    PoolProtocol,
    PoolSize,
    Precision,
    Preset,
    SeenClasses,
    Steps,
    make_choice_option,
    make_output_option,
    print_status,
)
from ds3l_fast.core.settings import BUILTIN_DATASETS, parse_assignments
from ds3l_fast.standalone.errors import Ds3lError, InputError


def _collect_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the command's `arguments` that were given, merged with those from --set."""
    from ds3l_fast.core.device import disable_malloc_trim

    disable_malloc_trim()
    overrides = parse_assignments(arguments.pop("assignments") or [])
    options = {name: value for name, value in arguments.items() if value is not None}
    for name in options.keys() & overrides.keys():
        if str(options[name]) != str(overrides[name]):
            raise InputError(f"{name} is given twice: as {options[name]}, and by --set as {overrides[name]}. Omit one.")
    return options | overrides


def _parse_list(text: str, convert: Callable[[str], Any], option: str) -> list[Any]:
    try:
        return [convert(item) for item in text.replace(",", " ").split()]
    except ValueError as error:
        raise InputError(f"{option} expects comma-separated numbers, got {text!r}.") from error


def train(
    source: Annotated[str | None, Argument(help=f"{', '.join(BUILTIN_DATASETS)} or a directory of images.")] = None,
    ratio: Annotated[
        float | None,
        Option(help="The fraction of a benchmark's unlabeled images from unseen classes; 0.6 by default."),
    ] = None,
    seen_classes: SeenClasses = None,
    labels_per_class: LabelsPerClass = None,
    pool_size: PoolSize = None,
    protocol: PoolProtocol = None,
    base: Annotated[
        str | None,
        make_choice_option(
            "base", "The semi-supervised method whose loss is weighted: package.module, or a built-in one."
        ),
    ] = None,
    weights: Annotated[
        str | None,
        make_choice_option(
            "weights", "The weights of unlabeled images: learned is DS3L, and uniform is the base method alone."
        ),
    ] = None,
    preset: Preset = None,
    engine: Annotated[
        str | None, make_choice_option("engine", "The optimized training step, or its eager reference.")
    ] = None,
    model: ModelName = None,
    out: Annotated[Path | None, Option(help="The run directory; a new one under runs/ by default.")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue from the last checkpoint in --out.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in --out.")] = False,
    labeled: Annotated[
        list[Path] | None,
        Option(help="The labeled images: class directories, a CSV of path and label, or JSON. May be repeated."),
    ] = None,
    sheets: Annotated[
        list[Path] | None,
        Option("--sheet", help="A label table to add to the other labels. May be repeated.", metavar="FILE"),
    ] = None,
    keep_classes: Annotated[
        str | None, Option(help="Labels such as NA that are classes, and not placeholders.", metavar="A,B")
    ] = None,
    leaf_classes: Annotated[
        bool | None, Option("--leaf-classes", help="Take classes from the innermost directories.")
    ] = None,
    lost_labels: Annotated[
        str | None,
        Option(
            help="Restore or discard the labels that a label table has dropped or reverted, or only warn of them.",
            metavar="restore|discard|warn",
        ),
    ] = None,
    unlabeled: Annotated[Path | None, Option(help="The directory of unlabeled images.")] = None,
    val: Annotated[
        Path | None, Option(help="Validation images for model selection, in the same forms as --labeled.")
    ] = None,
    test: Annotated[
        Path | None, Option(help="Test images, used only for evaluation, in the same forms as --labeled.")
    ] = None,
    subject_pattern: Annotated[
        str | None,
        Option(
            help="A pattern whose first group names an image's subject (an event, patient or object).", metavar="REGEX"
        ),
    ] = None,
    init: Annotated[
        str | None, Option(help="A timm model's initial weights: pretrained, random or a weights file.")
    ] = None,
    finetune: Annotated[
        bool | None, Option("--finetune/--frozen", help="Train a pretrained backbone; frozen by default.")
    ] = None,
    image_size: Annotated[int | None, Option(help="The side, in pixels, that images are resized to.")] = None,
    channels: Annotated[
        str | None,
        Option(help="Up to three TIFF bands or pages to read, counted from 1, as in 4,3,2.", metavar="R,G,B"),
    ] = None,
    guard: Annotated[
        bool | None, Option(help="Compare DS3L with the supervised baseline to select the final model.")
    ] = None,
    steps: Steps = None,
    seed: Annotated[int | None, Option(help="The random seed; 0 by default.")] = None,
    device: Device = None,
    data_dir: DataDirectory = None,
    config: Annotated[Path | None, Option(help="A JSON file of settings, such as a run's config.json.")] = None,
    checkpoint_every: Annotated[
        int | None, Option(help="Steps between checkpoints; one a minute by default.", metavar="STEPS")
    ] = None,
    meta_every: MetaEvery = None,
    compile: Compile = None,
    precision: Precision = None,
    tensorboard: Annotated[bool | None, Option(help="Also write metrics to tensorboard/ in the run directory.")] = None,
    assignments: Assignments = None,
) -> None:
    """Train a classifier, and score every unlabeled image."""
    options = _collect_options(dict(locals()))
    from ds3l_fast.reports.summary import format_summary

    try:
        run = ds3l_fast.train(**options)
    except KeyboardInterrupt as interrupt:
        raise Ds3lError(str(interrupt) or "Interrupted before the run began. Repeat the command.") from None
    if os.environ.get("RANK", "0") == "0":
        print(format_summary(run))


def eval_ood(
    runs: Annotated[
        list[Path] | None, Argument(help="Run directories; all under runs/ by default.", metavar="[RUN]...")
    ] = None,
    truth: Annotated[Path | None, Option(help="A CSV of path and true label for your own unlabeled images.")] = None,
    measure: Annotated[
        list[str] | None, Option(help="auc, aupr or fpr95. May be repeated; all three by default.")
    ] = None,
    format: Annotated[str | None, Option(help="The output format: table, markdown, csv, json or latex.")] = None,
    out: Annotated[
        str | None, make_output_option("Write to this file, in the format that its extension implies.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Tabulate how well finished runs detect images of unseen classes."""
    table = ds3l_fast.eval_ood(runs or (), truth, measure or ("auc", "aupr", "fpr95"))
    if out:
        table.save(out, format, overwrite)
        print_status(out, table.render().removesuffix("\n"))
    else:
        print(table.render(format or "table"), end="")


def sweep(
    source: Annotated[str, Argument(help=f"{', '.join(BUILTIN_DATASETS)}, or a directory of class directories.")],
    ratios: Annotated[
        str, Option(help="Comma-separated fractions of unlabeled images from unseen classes.")
    ] = "0,0.1,0.2,0.3,0.4,0.5,0.6",
    methods: Annotated[
        str, Option(help="Comma-separated, such as supervised,vat,vat:uniform; the paper's by default.")
    ] = "",
    seeds: Annotated[str, Option(help="Comma-separated random seeds, one run each.")] = "0,1,2",
    seen_classes: SeenClasses = None,
    labels_per_class: LabelsPerClass = None,
    pool_size: PoolSize = None,
    protocol: PoolProtocol = None,
    test: Annotated[
        Path | None, Option(help="Class directories of test images; by default a fifth of each class of a directory.")
    ] = None,
    image_size: Annotated[int | None, Option(help="The side, in pixels, that images are resized to.")] = None,
    out: Annotated[Path | None, Option(help="The output directory. Finished runs in it are reused.")] = None,
    overwrite: Overwrite = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only print the estimated duration.")] = False,
    jobs: Annotated[
        int | None, Option(help="Worker processes; by default one per core, or one on a GPU.", metavar="N")
    ] = None,
    preset: Preset = None,
    model: ModelName = None,
    steps: Steps = None,
    device: Device = None,
    data_dir: DataDirectory = None,
    meta_every: MetaEvery = None,
    compile: Compile = None,
    assignments: Assignments = None,
) -> None:
    """Train a run for each ratio, method and seed, and draw the paper's figures."""
    options = _collect_options(dict(locals()))
    options["ratios"], options["seeds"] = _parse_list(ratios, float, "--ratios"), _parse_list(seeds, int, "--seeds")
    options["methods"] = _parse_list(methods, str, "--methods")
    try:
        table = ds3l_fast.sweep(**options)
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to resume the sweep.", file=sys.stderr)
        raise
    if table and os.environ.get("RANK", "0") == "0":
        print(table, end="")


def bench(
    model: Annotated[
        list[str] | None, Option(help="The architecture. May be repeated; cnn by default.", metavar="NAME")
    ] = None,
    base: Annotated[
        list[str] | None, Option(help="The base method. May be repeated; pi by default.", metavar="NAME")
    ] = None,
    json: Annotated[str | None, make_output_option("Also write the results to this JSON file.")] = None,
    chart: Annotated[str | None, make_output_option("Also plot the step times in this PNG file.")] = None,
    overwrite: Overwrite = False,
    labeled_batch: Annotated[int | None, Option(help="Labeled images per step; 50 by default.")] = None,
    unlabeled_batch: Annotated[int | None, Option(help="Unlabeled images per step; 50 by default.")] = None,
    meta_every: Annotated[
        int | None, Option(help="Update the weighting network every K steps; 1 by default.", metavar="K")
    ] = None,
    classes: Annotated[int, Option(help="The number of classes.")] = 6,
    seconds: Annotated[float, Option(help="The measurement time for each model and base method.", min=0)] = 20,
    peer: Annotated[bool, Option("--peer", help="Also time TorchOpt's step, and MetaStep beside its peers.")] = False,
    peer_model: Annotated[
        list[str] | None,
        Option(help="With --peer: resnet-18, resnet-32 or vit. May be repeated; all by default.", metavar="NAME"),
    ] = None,
    device: Device = None,
    precision: Precision = None,
    compile: Compile = None,
    assignments: Assignments = None,
) -> None:
    """Time the fused engine and the eager reference, and fail if they disagree."""
    options = _collect_options(dict(locals()))
    options.pop("chart", None)
    from ds3l_fast.bench import engines, parity, reweighting

    peer_models = reweighting.select_models(options.pop("peer_model", None), peer)
    chart_output = engines.make_chart_output(chart, overwrite) if chart else None
    first_model, first_base = options.pop("model", "cnn"), options.pop("base", "pi")  # --set gives a single name
    rows = engines.benchmark_engines(model or [first_model], base or [first_base], options.pop("json", None), **options)
    print_status(json or "", engines.build_table(rows).render().removesuffix("\n"))
    if chart_output:
        engines.write_chart(rows, chart_output)
    parity.check_parity(rows)
    if peer_models:
        table = reweighting.benchmark_loops(peer_models, rows[0], seconds, compile != "off")
        print_status(json or "", "\n" + table.render().removesuffix("\n"))


def cache(
    clear: Annotated[bool, Option("--clear", help="Delete the cache. Downloaded datasets are kept.")] = False,
) -> None:
    """Show the location and size of the cache of image features."""
    if clear:
        print(f"Freed {ds3l_fast.clear_cache() / 1e6:,.1f} MB.")
    info = ds3l_fast.cache_info()
    print(f"{info.directory}: {info.size / 1e6:,.1f} MB, of at most {info.limit / 1e9:g} GB (DS3L_CACHE_GB).")
