"""`eval_ood`: out-of-distribution (OOD) detection metrics of finished runs, as in the paper's Table 1."""

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from ds3l_fast.api import experiments
from ds3l_fast.api.experiments import Configuration
from ds3l_fast.core.logging import logger
from ds3l_fast.core.settings import BENCHMARK_SETTINGS, BUILTIN_DATASETS, Settings
from ds3l_fast.labels.ground_truth import find_unknown_classes, read_ground_truth
from ds3l_fast.ood.metrics import compute_ood_metrics
from ds3l_fast.reports.table import MeanStd, Table
from ds3l_fast.runs.directory import DEFAULT_RUNS_DIRECTORY
from ds3l_fast.runs.pool import read_detectors
from ds3l_fast.runs.run import Run
from ds3l_fast.standalone.errors import InputError

# Quoted from Guo et al. (2020), Table 1: (1 - AUC)% by dataset and ratio, as
# (softmax mean, softmax standard deviation, DS3L mean, DS3L standard deviation).
PAPER_RESULTS = {
    ("mnist", 0.1): (4.33, 0.29, 1.67, 0.04),
    ("mnist", 0.2): (4.78, 0.41, 0.53, 0.23),
    ("mnist", 0.3): (4.57, 0.33, 1.19, 0.19),
    ("mnist", 0.4): (4.73, 0.35, 1.50, 0.20),
    ("mnist", 0.5): (5.67, 0.43, 2.31, 0.13),
    ("mnist", 0.6): (7.32, 0.51, 3.57, 0.32),
    ("cifar10", 0.1): (7.69, 0.67, 4.37, 0.48),
    ("cifar10", 0.2): (7.99, 0.63, 5.34, 0.41),
    ("cifar10", 0.3): (7.67, 0.72, 5.33, 0.43),
    ("cifar10", 0.4): (8.37, 0.75, 5.19, 0.47),
    ("cifar10", 0.5): (9.77, 0.88, 6.51, 0.39),
    ("cifar10", 0.6): (15.03, 1.03, 10.47, 0.78),
}
MEASURE_TITLES = {"auc": "(1 - AUC)%", "aupr": "AUPR%", "fpr95": "FPR% at 95% TPR"}
MAX_LISTED_CLASSES = 20
OodMetrics = dict[str, Any]  # by measure, then by detector


class RepeatMetrics(NamedTuple):
    """The metrics of one repeat of a configuration, and of the supervised model on the same split."""

    semi_supervised: OodMetrics | None
    supervised: OodMetrics | None


def eval_ood(
    runs: Iterable[Run | str | Path] | Run | str | Path = (),
    truth: str | Path | None = None,
    measures: Iterable[str] = tuple(MEASURE_TITLES),
) -> Table:
    """Tabulate how well finished runs detect the pool images of unseen classes.

    Args:
        runs: Runs, or directories that are searched recursively for runs. By default, `runs/`. A config.json that is
            not a run's is skipped.
        truth: A label table with the true class of pool images. An image counts as seen if that class is one of the
            run's. Built-in datasets and runs with `seen_classes` need none.
        measures: Any of "auc" (shown as 1 - AUC), "aupr" and "fpr95" (the false positive rate at a true positive
            rate of 95%).

    Returns:
        One row per measure, dataset, ratio and configuration, in percent. Runs that differ only in the seed, the
        device or other incidental settings are averaged. Runs with different modules or data are not.

    Raises:
        InputError: There is no finished run, or no pool is known to contain both seen and unseen classes.
    """
    measures = list(measures)
    if unknown := set(measures) - MEASURE_TITLES.keys():
        raise InputError(f"measure must be one of {', '.join(MEASURE_TITLES)}, got {unknown.pop()!r}.")
    locations = [runs] if isinstance(runs, (Run, str, Path)) else list(runs) or [DEFAULT_RUNS_DIRECTORY]
    evaluated = [
        (run, _evaluate_against_truth(run, Path(truth)) if truth else run.result)
        for run in experiments.find_finished_runs(locations)
    ]
    if not (evaluated := [(run, metrics) for run, metrics in evaluated if metrics["auc"]]):
        raise InputError(
            f"According to {truth}, the pool images are all seen or all unseen. An AUC needs both."
            if truth
            else "An AUC needs a pool known to contain seen and unseen classes. Pass --truth, or train at --ratio 0.6."
        )
    groups = _group_by_configuration(dict(evaluated))
    groups.sort(key=lambda group: (group[0]["source"], _format_method(group[0]), group[0]["ratio"]))
    configurations = [configuration for configuration, _ in groups]
    rows = [
        _build_row(configuration, configurations, repeats, measure)
        for measure in measures
        for configuration, repeats in groups
    ]
    return Table(
        "Unseen-class detection, mean ± standard deviation over runs. The softmax is the supervised model's.", rows
    )


def _evaluate_against_truth(run: Run, truth: Path) -> OodMetrics:
    """Compute the metrics of `run` on the pool images that the table `truth` labels."""
    scores = run.scores()
    labels = read_ground_truth(truth, [row["id"] for row in scores], run.settings.source, run.config["classes"]).labels
    indices = [index for index, row in enumerate(scores) if row["id"] in labels]
    if not indices:
        raise InputError(f"{truth} names no image of the pool of {run.path}, whose ids look like {scores[0]['id']}.")
    if len(indices) < len(scores):
        logger.info(f"{truth} covers {len(indices):,} of the {len(scores):,} pool images; scoring those.")
    classes = set(run.config["classes"])
    unseen_classes = find_unknown_classes(truth, labels.values(), classes)
    logger.info(f"Counted as unseen classes: {', '.join(unseen_classes[:MAX_LISTED_CLASSES]) or 'none'}")
    is_seen = [labels[scores[index]["id"]] in classes for index in indices]

    def compute_metrics(detectors: dict[str, Any]) -> OodMetrics:
        values: dict[str, Any] = {name: [column[index] for index in indices] for name, column in detectors.items()}
        return compute_ood_metrics(is_seen, values)

    metrics = compute_metrics(read_detectors(run, scores))
    if run.result["guard"]:
        baseline = {row["id"]: row["confidence"] for row in run.scores("baseline.csv")}
        if not all(row["id"] in baseline for row in scores):
            raise InputError(f"{run.path / 'baseline.csv'} lacks images that scores.csv has. Undo that edit.")
        metrics["baseline"] = compute_metrics({"softmax": [baseline[row["id"]] for row in scores]})
    return metrics


def _group_by_configuration(metrics: dict[Run, OodMetrics]) -> list[tuple[Configuration, list[RepeatMetrics]]]:
    """Return the repeats of each experiment. A supervised run that is another run's baseline gets no row."""
    keys = {run: (experiments.get_data_digest(run), experiments.get_model_key(run)) for run in metrics}
    supervised_runs = [run for run in metrics if not run.settings.uses_pool]
    repeats: dict[Run, RepeatMetrics] = {}
    baselines: set[Run | None] = set()
    for run in metrics:
        if run.settings.uses_pool:
            baseline = _select_baseline(run, [other for other in supervised_runs if keys[other] == keys[run]])
            baselines.add(baseline)
            repeats[run] = RepeatMetrics(
                metrics[run], metrics[run].get("baseline") or (metrics[baseline] if baseline else None)
            )
    repeats |= {run: RepeatMetrics(None, metrics[run]) for run in supervised_runs if run not in baselines}
    return [
        (configuration, [repeats[run] for run in runs])
        for configuration, runs in experiments.group_repeats(list(repeats))
    ]


def _select_baseline(run: Run, candidates: list[Run]) -> Run | None:
    """Return the one of `candidates` that has the initial weights of `run` or, failing that, most of its settings."""
    settings, weights = asdict(run.settings).items(), experiments.get_weights_digest(run)
    return max(
        candidates,
        key=lambda other: (
            experiments.get_weights_digest(other) == weights,
            len(settings & asdict(other.settings).items()),
        ),
        default=None,
    )


def _format_method(configuration: Configuration) -> str:
    names = ("preset", "base") if configuration["base"] == "supervised" else ("preset", "base", "weights")
    return " ".join(configuration[name] for name in names)


def _build_row(
    configuration: Configuration, configurations: list[Configuration], repeats: list[RepeatMetrics], measure: str
) -> dict[str, Any]:
    """Build a table row. Its method lists the settings that distinguish it from otherwise identically named rows."""

    def aggregate_detector(results: Iterable[OodMetrics | None], detector: str) -> MeanStd | None:
        values = [metrics[measure][detector] for metrics in results if metrics]
        return MeanStd.from_values([100 * (1 - value if measure == "auc" else value) for value in values])

    source, ratio, method = configuration["source"], configuration["ratio"], _format_method(configuration)
    variants = [c for c in configurations if (c["source"], c["ratio"], _format_method(c)) == (source, ratio, method)]
    differences = [
        f"{name}={value}"
        for name, value in configuration.items()
        if any(c.get(name) != value for c in variants)
        and not (name == "classes" and any(c["seen_classes"] for c in variants))
        and not (name in ("data", "initial_weights") and not value)
    ]
    has_paper_split = all(configuration[name] == getattr(Settings, name) for name in BENCHMARK_SETTINGS)
    paper_result = PAPER_RESULTS.get((source, ratio)) if measure == "auc" and has_paper_split else None
    semi_supervised, supervised = zip(*repeats, strict=True)
    return {
        "measure": MEASURE_TITLES[measure],
        "data": Path(source).name,
        "ratio": ratio if source in BUILTIN_DATASETS or configuration["seen_classes"] else None,
        "method": " ".join([method, *differences]),
        "runs": len(repeats),
        "softmax": aggregate_detector(supervised, "softmax"),
        "weight": aggregate_detector(semi_supervised, "weight") if configuration["weights"] == "learned" else None,
        "seen_score": aggregate_detector(semi_supervised, "seen_score"),
        "paper softmax (quoted)": paper_result and MeanStd(*paper_result[:2]),
        "paper DS3L (quoted)": paper_result and MeanStd(*paper_result[2:]),
    }
