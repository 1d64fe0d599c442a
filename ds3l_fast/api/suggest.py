"""`suggest`: selects pool images to label by active learning, or draws a random sample for `audit`."""

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from ds3l_fast.analysis.active_learning import REASONS, select_queries
from ds3l_fast.api.label_studio_output import LabelStudioOutput, is_label_studio_format
from ds3l_fast.core.formatting import format_count, quote_path
from ds3l_fast.core.labels import UNLABELED
from ds3l_fast.core.logging import logger, use_log_scope
from ds3l_fast.core.outputs import OutputFile, check_suffix
from ds3l_fast.data.label_recovery import check_lost_labels
from ds3l_fast.labels.audit_samples import record_sample
from ds3l_fast.labels.label_studio import Task, is_json_table
from ds3l_fast.labels.suggestion_sheet import RANDOM_SAMPLE_REASON, Suggestion, is_empty_sheet
from ds3l_fast.runs import pool
from ds3l_fast.runs.run import Run
from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.files import open_csv, write_rows

DEFAULT_QUERY_COUNT = 25
DEFAULT_SAMPLE_SIZE = 100


@use_log_scope
def suggest(
    run: Run | str | Path,
    count: int | None = None,
    out: str | Path | None = None,
    *,
    random: bool = False,
    seed: int | None = None,
    format: str | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> list[Suggestion]:
    """Select the pool images to label next, or draw a random sample for `audit`.

    The label history in the run's source records the current labels, in case a sheet is saved over their table, and
    any random sample, so that `audit` can refuse it once its rows are trained on.

    Args:
        run: A finished run, or its directory.
        count: The number of images. By default 25, or 100 with `random`.
        out: A CSV file to write the rows to, with an empty `label` column to fill in.
        random: Draw a uniform sample of the pool instead of selecting informative images.
        seed: The random seed. By default 0, or with `random` a value derived from the run's data.
        format: "label-studio" writes tasks with pre-annotations to `out`, a .json file, and their labeling interface
            next to it as .xml.
        overwrite: Replace `out` even if it is not an unfilled sheet.
        quiet: Suppress notices.

    Returns:
        Named tuples `(path, label, guess, reason)`, the most informative first, or with `random` in the order drawn.
        There are fewer than `count` if the pool has too few candidates.

    Raises:
        InputError: `count` or `seed` is out of range, `out` would be overwritten, or every pool image is labeled.
    """
    if count is None:
        count = DEFAULT_SAMPLE_SIZE if random else DEFAULT_QUERY_COUNT
    if count < 1:
        raise InputError(f"count must be at least 1, got {count}.")
    if seed is not None and seed < 0:
        raise InputError(f"seed must be non-negative, got {seed}.")
    task_output = LabelStudioOutput(out, overwrite) if is_label_studio_format(format) else None
    if out is not None and not task_output:
        check_suffix(out, [".csv"])
    output = None if out is None or task_output else OutputFile(out, "an unfilled sheet", is_empty_sheet, overwrite)
    run = run if isinstance(run, Run) else Run(run)
    if out is not None and Path(out).resolve() in (Path(sheet).resolve() for sheet in run.settings.sheets):
        raise InputError(f"{out} holds labels that {run.path} was trained on. Choose another --out.")
    scores = run.scores()
    rows = _draw_sample(run, scores, count, seed) if random else select_suggestions(run, scores, count, seed or 0)
    if not rows:
        raise InputError(f"Every image in the pool of {run.path} is labeled, or a duplicate of a labeled image.")
    if len(rows) < count:
        logger.info(f"Only {len(rows):,} of the {count:,} requested images can be suggested.")
    _update_label_history(run, rows if random else [])
    if task_output:
        _write_tasks(task_output, run, scores, rows)
    elif output:
        with output.write_atomically() as temporary_path, open_csv(temporary_path) as file:
            write_rows(file, Suggestion._fields, rows)
    return rows


def _write_tasks(output: LabelStudioOutput, run: Run, scores: list[dict[str, Any]], rows: list[Suggestion]) -> None:
    pool.check_has_files(run)
    source = Path(run.settings.source)
    file_ids = dict(zip((row["id"] for row in scores), pool.get_pool_ids(run, scores), strict=True))
    confidence = {row["id"]: row["confidence"] for row in scores}
    tasks = [Task(source / file_ids[row.path], row.guess, confidence[row.path], row.reason) for row in rows]
    output.write_tasks(tasks, run.config["classes"], [source, *(task.file for task in tasks)])


def select_suggestions(run: Run, scores: list[dict[str, Any]], count: int, seed: int = 0) -> list[Suggestion]:
    """Return up to `count` active-learning queries. `scores` holds the rows of the scores.csv of `run`."""
    table = run.embedding_table
    # Labeled images outside the pool come first. A row that was deleted from scores.csv is not considered.
    rows = np.concatenate([np.flatnonzero(~table.in_pool), pool.find_table_rows(run, scores)])
    pool_start, positions = len(rows) - len(scores), np.full(len(table.ids) + 1, -1)  # -1 maps to -1
    positions[rows] = np.arange(len(rows))
    queries = select_queries(
        table.embedding[rows],
        table.top_probabilities[rows],
        np.array([False] * pool_start + [bool(row["unseen"]) for row in scores]),
        table.labels[rows] != UNLABELED,
        count,
        duplicate_of=positions[table.duplicate_of[rows]],
        seed=seed,
    )
    suggestions = []
    for row, reason, coverage in zip(
        queries.rows.tolist(), queries.reasons, queries.coverage_counts.tolist(), strict=True
    ):
        score_row = scores[row - pool_start]
        group_suffix = f", group {score_row['group']}" if score_row["group"] else ""
        explanation = f"{REASONS[reason]} (stands for about {format_count(coverage, 'image')}{group_suffix})"
        suggestions.append(Suggestion(score_row["id"], "", pool.get_outcome(score_row), explanation))
    return suggestions


def format_instructions(run: Run, sheet: Path, random: bool) -> str:
    """Return the user's next steps for `sheet`, which `suggest` wrote for `run`."""
    first_step = "Fill in the label column: a class, a new class, or _unseen."
    if is_json_table(sheet):
        first_step, sheet = "Import it into Label Studio, annotate, and export as JSON.", Path("EXPORT.json")
    if random:
        return f"{first_step} Work from the top. Then: ds3l audit {quote_path(run.path)} {quote_path(sheet)}"
    if not pool.has_directory_source(run):
        return "Each path is an image's index in the dataset, since this run has no files."
    if run.settings.is_benchmark:
        return "This run draws its labels from class directories (seen_classes), so training reads no sheet."
    table = _find_label_table(run)
    command = f"ds3l train --config {quote_path(run.path / 'config.json')}"
    is_label_table = table and table.resolve() == sheet.resolve()
    return f"{first_step} Then: {command}" + ("" if is_label_table else f" --sheet {quote_path(sheet)}")


def _update_label_history(run: Run, sample: list[Suggestion]) -> None:
    if not (tables := pool.find_history_tables(run)):
        return
    try:
        check_lost_labels(run.settings, "warn")
    except InputError as error:  # the source has changed since training, which does not affect the suggestions
        logger.warning(f"The label history is not updated: {error}")
    if sample:
        labels = pool.get_training_labels(run)
        record_sample(tables[0], {row.path: labels.get(row.path, "") for row in sample})


def _find_label_table(run: Run) -> Path | None:
    location = pool.find_existing_locations(run.settings).get("labeled")
    return location.table if location else None


def _draw_sample(run: Run, scores: list[dict[str, Any]], count: int, seed: int | None) -> list[Suggestion]:
    """Return a uniform sample in the order drawn, so that every prefix is a uniform sample too.

    The default seed is a hash of the run's data, so a run that was trained on one sample's labels draws another.
    """
    seed = zlib.crc32(json.dumps(run.config["data"], sort_keys=True).encode()) if seed is None else seed
    rows = [scores[index] for index in np.random.default_rng(seed).permutation(len(scores))[:count]]
    return [Suggestion(row["id"], "", pool.get_outcome(row), RANDOM_SAMPLE_REASON) for row in rows]
