"""`sort --min-precision`: the confidence threshold below which images are deferred for review."""

from pathlib import Path

import numpy as np

from ds3l_fast.analysis.precision import (
    ALPHA,
    AuditSample,
    certify_threshold,
    compute_expected_threshold,
    estimate_sample_size,
)
from ds3l_fast.api.audit import read_sample
from ds3l_fast.core.formatting import format_count, quote_path
from ds3l_fast.core.logging import logger
from ds3l_fast.runs.migrations import make_retrain_error
from ds3l_fast.runs.pool import get_outcome
from ds3l_fast.runs.run import Run
from ds3l_fast.standalone.errors import InputError
from ds3l_fast.standalone.file_sorter import FileAssignment

MAX_RANGE_WIDTH = 0.2  # of the expected accuracy, above which an expected precision gets a warning


def check_calibrated(run: Run) -> None:
    """Check that the `confidence` of `run` supports an expected precision.

    Raises:
        InputError: `run` predates the calibrated confidence.
    """
    if (estimate := run.result["pool_accuracy"]) is None:
        raise make_retrain_error(run.path, "calibrated confidence", hint="On this run, --min-precision needs --audit.")
    reason = estimate["unknown_reason"]
    if not reason and not run.settings.solver_traits.has_calibrated_confidence:
        reason = f"solver={run.settings.solver} calibrates it only roughly"
    if not reason and (width := estimate["high"] - estimate["low"]) > MAX_RANGE_WIDTH:
        reason = f"the range of its expected accuracy is {100 * width:.0f} points wide"
    if reason:
        logger.warning(
            f"The confidence of this run is unreliable ({reason}), so the precision may be far below "
            "--min-precision. Add --audit for a guarantee."
        )


def find_audited_threshold(run: Run, sheet: Path, min_precision: float, for_new_images: bool) -> float:
    """Return the confidence threshold that the random sample in `sheet` certifies for `min_precision`.

    Raises:
        InputError: `sheet` is not a valid sample, or certifies no threshold.
    """
    scores = run.scores()
    sampled, _ = read_sample(run, scores, sheet)
    confidence = np.array([row["confidence"] for row in scores])
    sample = AuditSample(
        np.array([row["confidence"] for row, _ in sampled]),
        np.array([get_outcome(row) == expected for row, expected in sampled]),
    )
    if (threshold := certify_threshold(confidence, sample, min_precision, for_new_images=for_new_images)) is not None:
        return threshold
    error_count = int((~sample.is_correct).sum())
    message = (
        f"The {format_count(len(sampled), 'labeled row')} of {sheet} ({format_count(error_count, 'error')}) "
        f"cannot certify a precision of {min_precision} with {1 - ALPHA:.0%} confidence. Nothing was sorted."
    )
    required_size = estimate_sample_size(confidence, sample, min_precision, for_new_images=for_new_images)
    if required_size is None:
        error_free = sample._replace(is_correct=np.ones(len(sampled), bool))
        if certify_threshold(confidence, error_free, min_precision, for_new_images=for_new_images) is None:
            min_size = estimate_sample_size(confidence, error_free, min_precision, for_new_images=for_new_images)
            if min_size:
                message += f" Even without errors it would need {format_count(min_size - len(sampled), 'more row')}."
        raise InputError(
            f"{message} At these error rates no sample is likely to suffice: lower --min-precision, or train on more "
            "labels."
        )
    raise InputError(
        f"{message} At these error rates that needs about {format_count(required_size - len(sampled), 'more row')}. "
        "This sample begins with the same rows: "
        f"ds3l suggest {quote_path(run.path)} --random --count {required_size} --out larger.csv"
    )


def mark_for_review(
    assignments: list[FileAssignment], min_precision: float, audited_threshold: float | None
) -> list[FileAssignment]:
    """Return `assignments` with `needs_review` set below `audited_threshold`, or else below the expected threshold."""
    confidence = np.array([assignment.confidence for assignment in assignments])
    threshold = (
        compute_expected_threshold(confidence, min_precision) if audited_threshold is None else audited_threshold
    )
    if not (is_accepted := confidence >= threshold).any():
        logger.warning(f"No image is confident enough for --min-precision {min_precision}. Train on more labels.")
    elif audited_threshold is None:
        logger.info(f"Confidence threshold {threshold:.4f}: expected precision {confidence[is_accepted].mean():.1%}.")
    else:
        logger.info(
            f"Confidence threshold {threshold:.4f}: by the audit, the precision is at least {min_precision} "
            f"with {1 - ALPHA:.0%} confidence."
        )
    return [assignment._replace(needs_review=assignment.confidence < threshold) for assignment in assignments]
