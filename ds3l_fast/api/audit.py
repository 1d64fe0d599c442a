"""`audit`: estimates the open-set accuracy of a run's pool from a labeled random sample."""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tabulate import tabulate

from ds3l_fast.analysis.active_learning import REASONS
from ds3l_fast.analysis.statistics import compute_hypergeometric_tail, compute_wilson_interval
from ds3l_fast.api.suggest import select_suggestions
from ds3l_fast.core.formatting import format_count, quote_path
from ds3l_fast.core.logging import logger, use_log_scope
from ds3l_fast.labels.audit_samples import find_sample
from ds3l_fast.labels.ground_truth import GroundTruth, find_unknown_classes, read_ground_truth
from ds3l_fast.labels.suggestion_sheet import RANDOM_SAMPLE_REASON
from ds3l_fast.runs import pool
from ds3l_fast.runs.run import Run
from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.listing import UNSEEN_LABEL

MIN_RANDOM_SAMPLE_P_VALUE = 1e-4  # a sample with a smaller hypergeometric p-value is treated as not random
MAX_COMPARED_SUGGESTIONS = 200
MAX_LISTED_CLASSES = 20


class AuditResult(NamedTuple):
    """The result of `audit`. Its fields are also the keys of `ds3l audit --json`.

    Attributes:
        sorted_right: The open-set accuracy, in [0, 1]: an image is correct if it is accepted under its class, or
            rejected when it belongs to no class.
        low: The lower bound of the 95% confidence interval of `sorted_right`.
        high: The upper bound of that interval.
        images: The number of pool images that the sheet labels.
        wrong_class: The number of images of a seen class that were accepted under another class.
        wrongly_set_aside: The number of images of a seen class that were rejected.
        wrongly_filed: The number of images of an unseen class that were accepted.
        blank: The number of rows without a label, which are excluded.
        per_class: One record per class and one for `_unseen`, with the keys `class`, `precision`, `recall`,
            `correct`, `predicted` and `actual`. A ratio is None if its denominator is 0.
    """

    sorted_right: float
    low: float
    high: float
    images: int
    wrong_class: int
    wrongly_set_aside: int
    wrongly_filed: int
    blank: int
    per_class: list[dict[str, Any]]

    def __str__(self) -> str:
        return (
            f"Open-set accuracy: {self.sorted_right:.1%} (95% interval: {self.low:.1%} to {self.high:.1%}), "
            f"from {format_count(self.images, 'image')}\n"
            f"Errors:            {self.wrong_class:,} under the wrong class, {self.wrongly_set_aside:,} wrongly "
            f"rejected, {self.wrongly_filed:,} wrongly accepted\n\n{_format_class_metrics(self.per_class)}"
        )


@use_log_scope
def audit(run: Run | str | Path, sheet: str | Path, *, quiet: bool = False) -> AuditResult:
    """Estimate the open-set accuracy of a run's pool, and the precision and recall of each class.

    Args:
        run: A finished run, or its directory.
        sheet: A label table for a random sample of the pool. A label that is not a class of `run` counts as `_unseen`.
        quiet: Suppress notices and warnings.

    Returns:
        The accuracy with its 95% confidence interval, the error counts and the per-class metrics.

    Raises:
        InputError: `sheet` has no labels, is not a random sample, or was trained on.
    """
    run = run if isinstance(run, Run) else Run(run)
    scores = run.scores()
    sampled, blank_count = read_sample(run, scores, Path(sheet))
    pairs = [(pool.get_outcome(row), expected) for row, expected in sampled]
    errors = Counter(
        (actual == UNSEEN_LABEL, expected == UNSEEN_LABEL) for actual, expected in pairs if actual != expected
    )
    correct_count = len(pairs) - errors.total()
    low, high = compute_wilson_interval(correct_count, len(pairs), len(scores))
    return AuditResult(
        sorted_right=correct_count / len(pairs),
        low=low,
        high=high,
        images=len(pairs),
        wrong_class=errors[False, False],
        wrongly_set_aside=errors[True, False],
        wrongly_filed=errors[False, True],
        blank=blank_count,
        per_class=compute_class_metrics(pairs, [*run.config["classes"], UNSEEN_LABEL]),
    )


def read_sample(run: Run, scores: list[dict[str, Any]], sheet: Path) -> tuple[list[tuple[dict[str, Any], str]], int]:
    """Read `sheet` and check that it is a random sample of `scores`, the rows of the scores.csv of `run`.

    Returns:
        Each sampled row of `scores` with its true outcome (a class or `_unseen`), and the number of blank rows.
    """
    classes = set(run.config["classes"])
    truth = read_ground_truth(sheet, [row["id"] for row in scores], run.settings.source, classes)
    _check_rows(run, sheet, truth)
    unknown_classes = find_unknown_classes(sheet, truth.labels.values(), classes)
    if unseen_classes := [name for name in unknown_classes if name != UNSEEN_LABEL]:
        logger.info(f"Counted as unseen classes: {', '.join(unseen_classes[:MAX_LISTED_CLASSES])}")
    _check_randomness(run, sheet, scores, np.array([row["id"] in truth.labels for row in scores]))
    _check_not_trained_on(run, sheet, truth, len(scores))
    outcomes = {image_id: label if label in classes else UNSEEN_LABEL for image_id, label in truth.labels.items()}
    return [(row, outcomes[row["id"]]) for row in scores if row["id"] in outcomes], len(truth.blank_rows)


def compute_class_metrics(pairs: list[tuple[str, str]], outcomes: list[str]) -> list[dict[str, Any]]:
    """Return `AuditResult.per_class` for `outcomes`, from `pairs` of a predicted and a true outcome."""
    predicted, actual = (Counter(column) for column in zip(*pairs, strict=True))
    correct = Counter(outcome for outcome, expected in pairs if outcome == expected)
    return [
        {
            "class": name,
            "precision": correct[name] / predicted[name] if predicted[name] else None,
            "recall": correct[name] / actual[name] if actual[name] else None,
            "correct": correct[name],
            "predicted": predicted[name],
            "actual": actual[name],
        }
        for name in outcomes
    ]


def _format_class_metrics(records: list[dict[str, Any]]) -> str:
    """Return a table of the `records` whose class occurs in the sample."""

    def format_ratio(correct: int, total: int) -> str:
        return f"{correct / total:.0%} ({correct:,} of {total:,})" if total else "-"

    rows = [
        (row["class"], format_ratio(row["correct"], row["predicted"]), format_ratio(row["correct"], row["actual"]))
        for row in records
        if row["predicted"] or row["actual"]
    ]
    return tabulate(rows, ("Class", "Precision", "Recall"), tablefmt="plain", disable_numparse=True)


def _check_rows(run: Run, sheet: Path, truth: GroundTruth) -> None:
    """Raise InputError if `sheet` labels no pool image, and warn about rows that are excluded."""
    if truth.unmatched_rows:
        row = truth.unmatched_rows[0]
        if not truth.labels:
            raise InputError(f"{sheet} names no image in the pool of {run.path}. For example, {row.path} is not in it.")
        logger.warning(
            f"Rows that match no pool image are excluded: {len(truth.unmatched_rows):,}, such as line {row.line}."
        )
    if not truth.labels:
        raise InputError(f"{sheet} has no labels yet. Fill in its label column, also where the guess is correct.")
    if blank_count := len(truth.blank_rows):
        message = f"{blank_count:,} of {blank_count + len(truth.labels):,} rows have no label, and are excluded."
        if skipped_count := sum(row.line < truth.last_line for row in truth.blank_rows):
            message += (
                f" {skipped_count:,} of them were skipped. If that was because the image is hard or the guess is "
                "correct, the estimate is biased: fill them in."
            )
        logger.warning(message)


def _check_not_trained_on(run: Run, sheet: Path, truth: GroundTruth, pool_size: int) -> None:
    """Refuse a sample if `run` was trained on a label that one of its images got after the draw.

    Images that were labeled before the draw occur at their rate in the pool, so they do not bias the estimate.
    """
    training_labels = pool.get_training_labels(run)
    trained_ids = [image_id for image_id in truth.labels if image_id in training_labels]
    if not trained_ids or len(truth.labels) == pool_size:  # the whole pool gives the exact accuracy
        return
    if (sample := find_sample(pool.find_history_tables(run), truth.labels)) is None:
        logger.warning(
            f"{run.path} was trained on the labels of {len(trained_ids):,} of these images, and the label history has "
            f"no record of this sample. If they were labeled after it was drawn, the estimate is too high. "
            f"{_format_redraw_hint(run)}"
        )
    elif leaked_ids := [image_id for image_id in trained_ids if sample[image_id] != training_labels[image_id]]:
        raise InputError(
            f"{run.path} was trained on the labels of {len(leaked_ids):,} of these {len(truth.labels):,} images, such "
            f"as {leaked_ids[0]}. They were labeled after {sheet} was drawn, so its estimate would be too high. "
            f"{_format_redraw_hint(run)}"
        )


def _format_redraw_hint(run: Run) -> str:
    return f"Draw a new sample: ds3l suggest {quote_path(run.path)} --random --out sample.csv"


def _check_randomness(run: Run, sheet: Path, scores: list[dict[str, Any]], is_sampled: np.ndarray) -> None:
    """Refuse a sample of suggested or training images, and warn if its fraction of rejected images is implausible.

    `is_sampled` is a boolean mask over `scores`.
    """
    sample_size = int(is_sampled.sum())

    def is_overrepresented(mask: np.ndarray) -> bool:
        p_value = compute_hypergeometric_tail(int((mask & is_sampled).sum()), sample_size, int(mask.sum()), len(scores))
        return p_value < MIN_RANDOM_SAMPLE_P_VALUE

    hint = _format_redraw_hint(run)
    suggested_error = InputError(f"{sheet} contains suggested images, which are not a random sample. {hint}")
    text = sheet.read_text(encoding="utf-8-sig")
    # The reason texts are part of the sheet format: sheets from earlier releases contain them too.
    if any(reason in text for reason in REASONS.values()):
        raise suggested_error
    if pool.has_embedding_table(run):
        is_labeled = pool.get_labeled_pool_mask(run, scores)
        if is_overrepresented(is_labeled) or (is_labeled[is_sampled].all() and not is_labeled.all()):
            raise InputError(
                f"{run.path} was trained on the labels of {int(is_labeled[is_sampled].sum()):,} of these "
                f"{sample_size:,} images, so they cannot estimate the accuracy on the others. {hint}"
            )
        # The reason column may have been deleted, so compare the images too. A sample of most of the pool would
        # overlap the suggestions in any case.
        if sample_size <= min(MAX_COMPARED_SUGGESTIONS, len(scores) / 2) and RANDOM_SAMPLE_REASON not in text:
            suggested_ids = {row.path for row in select_suggestions(run, scores, sample_size)}
            is_suggested = np.array([row["id"] in suggested_ids for row in scores])
            if is_overrepresented(is_suggested) and is_suggested[is_sampled].mean() > 0.5:
                raise suggested_error
    is_rejected = np.array([bool(row["unseen"]) for row in scores])
    if is_overrepresented(is_rejected) or is_overrepresented(~is_rejected):
        logger.warning(
            f"{is_rejected[is_sampled].mean():.0%} of these images were rejected, but {is_rejected.mean():.0%} of the "
            f"pool. They do not look like a random sample, which the estimate requires. {hint}"
        )
