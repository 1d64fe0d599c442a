"""report.html: a self-contained page that is rendered from the run directory alone."""

from collections import defaultdict
from dataclasses import asdict
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from ds3l_fast.core.labels import UNLABELED
from ds3l_fast.reports import summary
from ds3l_fast.reports.thumbnails import encode_data_url, read_thumbnails
from ds3l_fast.runs.pool import read_detectors
from ds3l_fast.runs.run import Run
from ds3l_fast.runs.score_rows import escape_id

MAX_GALLERY_IMAGES = 10
MAX_GALLERIES = 30  # of classes, and of clusters. Smaller ones are only counted
MAX_LABEL_ISSUES = 20
HISTOGRAM_BIN_COUNT = 40


class Gallery(NamedTuple):
    """A class, a cluster or a label issue, with sample images."""

    record: dict[str, Any]  # its entry in result.json or label_issues.csv
    rows: list[int]  # of the embedding table


class Histogram(NamedTuple):
    low: float
    high: float
    bars: list[list[float]]  # [bins, 2]: the seen and unseen counts, as percentages of the largest bin

    @classmethod
    def from_values(
        cls, values: np.ndarray, is_seen: np.ndarray, value_range: tuple[float, float] | None = None
    ) -> "Histogram":
        edges = np.histogram_bin_edges(values, HISTOGRAM_BIN_COUNT, value_range)
        counts = np.stack([np.histogram(values[mask], edges)[0] for mask in (is_seen, ~is_seen)], 1)
        return cls(edges[0], edges[-1], (100 * counts / counts.sum(1).max(initial=1)).round(1).tolist())


class HtmlReport:
    """The report of the finished `run`. `render` needs the thumbnails of `get_thumbnail_rows` to be written first."""

    def __init__(self, run: Run) -> None:
        table = run.embedding_table
        self._run, self._scores = run, run.scores()
        self._first_pool_row = len(table.ids) - len(self._scores)
        rows_by_id = {escape_id(image_id): row for row, image_id in enumerate(table.ids)}
        self._clusters = [
            Gallery(cluster, [rows_by_id[escape_id(image_id)] for image_id in cluster["typical"][:MAX_GALLERY_IMAGES]])
            for cluster in run.result["groups"][:MAX_GALLERIES]
        ]
        self._classes = self._build_class_galleries()
        labeled_rows_by_id = {escape_id(table.ids[row]): row for row in table.held_out_rows.tolist()}
        self._label_issues = [
            Gallery(issue, [labeled_rows_by_id[issue["id"]]])
            for issue in run.scores("label_issues.csv")[:MAX_LABEL_ISSUES]
        ]
        accepted_rows = [row for row, score in self._unlabeled_scores if not score["unseen"]]
        rejected_rows = [row for row, score in self._unlabeled_scores if score["unseen"]]
        self._borderline_rows = {
            "accepted": accepted_rows[::-1][:MAX_GALLERY_IMAGES],
            "rejected": rejected_rows[:MAX_GALLERY_IMAGES] if self._classes else [],
        }

    def get_thumbnail_rows(self) -> list[int]:
        """Return the rows of the embedding table whose images the page shows."""
        galleries = [gallery.rows for gallery in (*self._clusters, *self._classes, *self._label_issues)]
        return [row for rows in (*galleries, *self._borderline_rows.values()) for row in rows]

    def render(self) -> str:
        """Return the page."""
        run, result = self._run, self._run.result
        detectors = read_detectors(run, self._scores)
        ground_truth = run.embedding_table.truly_seen if result["auc"] else None
        is_seen = detectors["seen_score"] >= 0 if ground_truth is None else ground_truth
        template = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
        return jinja2.Template(template, autoescape=True, undefined=jinja2.StrictUndefined).render(
            title=Path(run.settings.source).name,
            is_iterative=run.settings.solver_traits.is_iterative,
            settings={
                name: value for name, value in asdict(run.settings).items() if not Path(str(value)).is_absolute()
            },
            result=result,
            outcome=summary.describe_outcome(run),
            problems=summary.list_problems(result),
            details=summary.describe_details(run),
            next_commands=summary.list_next_commands(run, "RUN"),
            clusters=self._clusters,
            classes=self._classes,
            label_issues=self._label_issues,
            borderline_rows=self._borderline_rows,
            ids=run.embedding_table.ids,
            thumbnails=read_thumbnails(run.path),
            scores=dict(enumerate(self._scores, self._first_pool_row)),
            histograms={
                "seen_score": Histogram.from_values(detectors["seen_score"], is_seen),
                "weight": Histogram.from_values(detectors["weight"], is_seen, (0, 1)),
            },
            has_ground_truth=ground_truth is not None,
            charts=self._render_charts(detectors, ground_truth),
            skipped_files=[row.values() for row in run.scores("skipped.csv")] if result["skipped_images"] else [],
        )

    def _render_charts(self, detectors: dict[str, np.ndarray], ground_truth: np.ndarray | None) -> dict[str, str]:
        """Return data URLs by title."""
        history = self._run.read_metrics()
        if ground_truth is None and not history:  # the default for a directory, which then skips importing matplotlib
            return {}
        from ds3l_fast.reports import charts

        figures = {} if ground_truth is None else {"ROC curves": charts.plot_roc_curves(detectors, ground_truth)}
        figures |= {"Loss curves": charts.plot_training_curves(history)} if history else {}
        return {
            title: encode_data_url("image/svg+xml", charts.encode_figure(figure, "svg"))
            for title, figure in figures.items()
        }

    @cached_property
    def _unlabeled_scores(self) -> list[tuple[int, dict[str, Any]]]:
        """(table row, scores.csv row) of each unlabeled pool image that is no duplicate, by descending seen_score."""
        table = self._run.embedding_table
        is_included = (table.labels == UNLABELED) & (table.duplicate_of < 0)
        pairs = ((row, score) for row, score in enumerate(self._scores, self._first_pool_row) if is_included[row])
        return sorted(pairs, key=lambda pair: -pair[1]["seen_score"])

    def _build_class_galleries(self) -> list[Gallery]:
        """Return the classes by descending size, with images sampled evenly from highest to lowest confidence."""
        rows_by_class = defaultdict(list)
        for row, score in sorted(self._unlabeled_scores, key=lambda pair: -pair[1]["confidence"]):
            if not score["unseen"]:
                rows_by_class[score["prediction"]].append(row)
        galleries = []
        for rank, record in enumerate(sorted(self._run.result["per_class"], key=lambda record: -record["pool"])):
            rows = rows_by_class[record["class"]] if rank < MAX_GALLERIES else []
            indices = np.linspace(0, len(rows) - 1, min(MAX_GALLERY_IMAGES, len(rows))).round().astype(int)
            galleries.append(Gallery(record, [rows[index] for index in indices]))
        return galleries
