"""A sweep's accuracy table: methods by ratios, and each method's paired difference from the supervised model."""

import math
import statistics
from collections.abc import Mapping
from typing import Any

from ds3l_fast.reports.table import MeanStd, Table

BASELINE_METHOD = "supervised"
Accuracies = Mapping[str, Mapping[float, Mapping[int, float]]]  # in percent, by method, ratio and seed


class AccuracyTable(Table):
    """`rows`, CSV and JSON have one record per method and ratio. The other formats have one column per ratio."""

    def _get_cells(self) -> list[list[str]]:
        ratios = sorted({row["ratio"] for row in self.rows})
        rows_by_method: dict[str, list[dict[str, Any]]] = {}
        for row in self.rows:
            rows_by_method.setdefault(row["method"], []).append(row)
        accuracies = [
            [method, *(str(row["accuracy"]) for row in rows), str(rows[0]["runs"])]
            for method, rows in rows_by_method.items()
        ]
        differences = [
            [f"{method} - {BASELINE_METHOD}", *map(_format_difference, rows), str(rows[0]["runs"])]
            for method, rows in rows_by_method.items()
            if rows[0]["difference"] is not None
        ]
        return [["method", *(f"ratio {ratio:g}" for ratio in ratios), "runs"], *accuracies, *differences]


def build_accuracy_table(dataset_name: str, accuracies: Accuracies) -> AccuracyTable:
    """Summarize `accuracies`, in which every method has the same ratios and seeds."""
    rows, baseline = [], accuracies.get(BASELINE_METHOD, {})
    for method, by_ratio in accuracies.items():
        for ratio, by_seed in sorted(by_ratio.items()):
            has_baseline = bool(baseline) and method != BASELINE_METHOD
            differences = [value - baseline[ratio][seed] for seed, value in by_seed.items()] if has_baseline else []
            difference = statistics.mean(differences) if differences else None
            low, high = compute_t_interval(differences) or (None, None)
            accuracy = MeanStd.from_values(list(by_seed.values()))
            rows.append(
                {"method": method, "ratio": ratio, "runs": len(by_seed), "accuracy": accuracy}
                | {"difference": difference, "difference_low": low, "difference_high": high}
            )
    title = f"Test accuracy (%) on {dataset_name}, mean ± standard deviation over seeds"
    if baseline and len(accuracies) > 1:
        title += f", and the paired difference from {BASELINE_METHOD} (95% confidence interval)"
    return AccuracyTable(title, rows)


def compute_t_interval(values: list[float]) -> tuple[float, float] | None:
    """Return Student's 95% confidence interval for the mean of `values`, or None for fewer than two."""
    if len(values) < 2:
        return None
    from scipy.special import stdtrit  # slow to import

    radius = float(stdtrit(len(values) - 1, 0.975)) * statistics.stdev(values) / math.sqrt(len(values))
    return statistics.mean(values) - radius, statistics.mean(values) + radius


def _format_difference(row: dict[str, Any]) -> str:
    low, high = row["difference_low"], row["difference_high"]
    return f"{row['difference']:+z.2f}" + ("" if low is None else f" ({low:+z.2f}, {high:+z.2f})")
