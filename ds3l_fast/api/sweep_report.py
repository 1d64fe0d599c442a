"""A sweep's accuracy and OOD tables, and the paper's figures."""

from itertools import product
from pathlib import Path
from typing import Any

from ds3l_fast.api.eval_ood import eval_ood
from ds3l_fast.core.settings import Settings
from ds3l_fast.reports import charts
from ds3l_fast.reports.accuracy_table import build_accuracy_table
from ds3l_fast.reports.table import Table
from ds3l_fast.runs.run import Run

TABLE_SUFFIXES = (".md", ".csv", ".json", ".tex")
FIGURE_FORMATS = ("png", "pdf")
TableRow = dict[str, Any]


def write_sweep_report(
    runs_by_method: dict[str, list[Run]], directory: Path, base_settings: Settings, overwrite: bool
) -> Table:
    """Write the tables and figures of finished runs to `directory`, and return the accuracy table."""
    runs = [run for method_runs in runs_by_method.values() for run in method_runs]
    accuracies = {_format_method(method): _get_accuracies(group) for method, group in runs_by_method.items()}
    tables: dict[str, Table] = {"accuracy": build_accuracy_table(_describe_dataset(base_settings), accuracies)}
    if any(run.result["auc"] for run in runs):
        tables["ood"] = eval_ood(runs)
    for (name, table), suffix in product(tables.items(), TABLE_SUFFIXES):
        table.save(directory / f"{name}{suffix}", overwrite=overwrite)
    _write_figures(list(runs_by_method), tables["accuracy"].rows, directory, base_settings, overwrite)
    return tables["accuracy"]


def _get_accuracies(runs: list[Run]) -> dict[float, dict[int, float]]:
    """Return the test accuracy in percent, by ratio and seed."""
    accuracies: dict[float, dict[int, float]] = {}
    for run in runs:
        accuracies.setdefault(run.settings.ratio, {})[run.settings.seed] = 100 * run.result["test_accuracy"]
    return accuracies


def _describe_dataset(settings: Settings) -> str:
    return Path(settings.source).name + (" with fixed seen images" if settings.protocol == "fixed-seen" else "")


def _write_figures(
    methods: list[str], rows: list[TableRow], directory: Path, base_settings: Settings, overwrite: bool
) -> None:
    ds3l_methods = [method for method in methods if ":" not in method and method != "supervised"]
    main_method = base_settings.base if base_settings.base in ds3l_methods else next(iter(ds3l_methods), None)
    figures = {
        "methods": (
            "DS3L against the plain methods",
            [m for m in methods if m == main_method or m not in ds3l_methods],
        ),
        "bases": ("DS3L on each base method", [m for m in methods if ":" not in m] if ds3l_methods else []),
    }
    for name, (title, plotted_methods) in figures.items():
        bands: dict[str, Any] = {}
        for label in map(_format_method, plotted_methods):
            points = [(r["ratio"], r["accuracy"].mean, r["accuracy"].std or 0) for r in rows if r["method"] == label]
            bands[label] = tuple(zip(*points, strict=True))
        for file_format in FIGURE_FORMATS if bands else ():
            figure = charts.plot_accuracy_bands(f"{title}, {_describe_dataset(base_settings)}", bands)
            # Figures from older releases lack the ds3l signature. In a sweep directory, the file name and
            # Matplotlib's signature identify a figure as replaceable.
            output = charts.make_figure_output(directory / f"{name}.{file_format}", overwrite, "Matplotlib")
            output.write_bytes(charts.encode_figure(figure, file_format))


def _format_method(method: str) -> str:
    base, _, weights = method.partition(":")
    return base if base == "supervised" or weights == "uniform" else f"{weights or 'DS3L'} + {base}"
