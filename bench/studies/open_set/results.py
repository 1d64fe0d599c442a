"""Collects metrics by task, and formats them as Markdown tables."""

from collections import defaultdict

import numpy as np

from ds3l_fast.bench.studies.open_set.tasks import OpenSetTask


class ResultTable:
    def __init__(self, title: str) -> None:
        self.title = title
        self.metrics: dict[str, dict[str, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))

    def add_metrics(self, row: str, task: OpenSetTask, *metrics: float) -> None:
        self.metrics[row][task.collection.name].append(np.array(metrics, float))

    def __str__(self) -> str:
        """Format means over the seeds. The mean over collections also has its standard error between seeds."""
        names = list(dict.fromkeys(name for row in self.metrics.values() for name in row))
        has_mean = len(names) > 1
        lines = [["", *(["Mean"] * has_mean), *names], ["---"] * (1 + has_mean + len(names))]
        for label, row in self.metrics.items():
            cells = [" / ".join(_format_mean(column) for column in np.transpose(row[name])) for name in names]
            if has_mean:
                by_seed = np.mean([row[name] for name in names], 0)
                cells.insert(0, " / ".join(_format_mean(column, with_error=True) for column in by_seed.T))
            lines.append([label, *cells])
        return "\n".join([self.title, "", *("| " + " | ".join(line) + " |" for line in lines), ""])


def _format_mean(values: np.ndarray, with_error: bool = False) -> str:
    values = values[~np.isnan(values)]
    if not len(values):
        return "-"
    error = f" ± {values.std(ddof=1) / len(values) ** 0.5:.1f}" if with_error and len(values) > 1 else ""
    return f"{values.mean():.1f}{error}"
