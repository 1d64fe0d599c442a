"""Matplotlib charts for the HTML report, sweeps and benchmarks."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ds3l_fast.core.outputs import OutputFile

CREATOR = "ds3l-fast chart"  # written to each figure's metadata
AccuracyBand = tuple[Sequence[float], Sequence[float], Sequence[float]]  # ratios, means, standard deviations
CURVE_TITLES = {
    "labeled_loss": "Supervised loss",
    "unlabeled_loss": "Unsupervised loss",
    "weight_mean": "Weight of sampled images",
}


def plot_training_curves(history: list[dict[str, Any]]) -> Figure:
    """Plot the losses and the mean weight in `history`, the records of metrics.jsonl."""
    names = [name for name in CURVE_TITLES if any(name in record for record in history)]
    figure, panels = _create_panels([CURVE_TITLES[name] for name in names])
    for panel, name in zip(panels, names, strict=True):
        records = [record for record in history if name in record]
        steps, values = ([record[key] for record in records] for key in ("step", name))
        panel.plot(steps, values)
        panel.set_xlabel("step")
        if name == "weight_mean":
            std = np.array([record["weight_spread"] for record in records])
            panel.fill_between(steps, values - std, values + std, alpha=0.2)
            panel.set_ylim(0, 1.05)
    return figure


def plot_roc_curves(scores: dict[str, np.ndarray], is_seen: np.ndarray) -> Figure:
    """Plot one ROC curve for each of the OOD `scores` [N]. The mask `is_seen` [N] marks the positives."""
    from sklearn.metrics import roc_curve  # slow to import

    figure, panels = _create_panels([f"ROC of {name}" for name in scores])
    for panel, score in zip(panels, scores.values(), strict=True):
        panel.plot(*roc_curve(is_seen, score)[:2])
        panel.set(xlabel="FPR (unseen-class images accepted)", ylabel="TPR (seen-class images accepted)")
    return figure


def plot_accuracy_bands(title: str, bands: dict[str, AccuracyBand]) -> Figure:
    """Plot test accuracy against the unseen ratio for each method in `bands`, as in the paper's Figures 5 to 8."""
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    panel = figure.subplots()
    for (label, (ratios, means, stds)), marker in zip(bands.items(), "osD^v<>PX*hd8", strict=False):
        style: dict[str, Any] = {"color": "black", "linestyle": "--"} if label == "supervised" else {}
        (line,) = panel.plot(ratios, means, marker=marker, label=label, **style)
        panel.fill_between(ratios, np.subtract(means, stds), np.add(means, stds), color=line.get_color(), alpha=0.12)
    panel.set(title=title, xlabel="Fraction of the unlabeled set from unseen classes", ylabel="Test accuracy (%)")
    panel.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    return figure


def plot_step_times(step_times: dict[str, dict[str, float]]) -> Figure:
    """Plot one bar chart for each title in `step_times`, whose values are milliseconds per step by engine."""
    figure = Figure(figsize=(4.5 * len(step_times), 2.6), layout="constrained")
    panels = figure.subplots(1, len(step_times), squeeze=False)[0]
    for panel, (title, milliseconds) in zip(panels, step_times.items(), strict=True):
        engines = sorted(milliseconds, key=milliseconds.__getitem__)
        colors = ["C0" if engine == "fused" else "silver" for engine in engines]
        bars = panel.barh(engines, [milliseconds[engine] for engine in engines], color=colors)
        panel.bar_label(bars, fmt="%.4g", padding=3)
        panel.set(title=title, xlabel="ms per step")
        panel.margins(x=0.15)
        panel.spines[["top", "right"]].set_visible(False)
    return figure


def encode_figure(figure: Figure, file_format: str) -> bytes:
    """Return `figure` in `file_format`: "png", "pdf" or "svg"."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=file_format, dpi=130, metadata={"Creator": CREATOR})
    return buffer.getvalue()


def make_figure_output(path: str | Path, overwrite: bool = False, marker: str = CREATOR) -> OutputFile:
    """Return the output file `path`. Without `overwrite`, it replaces only a file that contains `marker`."""
    return OutputFile(path, "a figure", lambda file: marker.encode() in file.read_bytes(), overwrite)


def _create_panels(titles: Sequence[str]) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(11, 3))
    figure.subplots_adjust(0.075, 0.16, 0.99, 0.9, wspace=0.25)
    panels = list(figure.subplots(1, len(titles), squeeze=False)[0])
    for panel, title in zip(panels, titles, strict=True):
        panel.set_title(title, fontsize=11)
        panel.spines[["top", "right"]].set_visible(False)
        for axis in panel.xaxis, panel.yaxis:
            axis.set_major_locator(MaxNLocator(5))
    return figure, panels
