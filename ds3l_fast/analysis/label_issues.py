"""Finds likely label errors, under a noise model that is fitted to out-of-fold probabilities."""

from typing import NamedTuple

import numpy as np

MIN_SCORE = 0.3
INVERSE_TEMPERATURES = np.geomspace(0.25, 6, 15)
NOISE_RATES = np.geomspace(0.002, 0.3, 16)
PRIOR_WRONG_COUNT, PRIOR_CORRECT_COUNT = 1, 30  # pseudo-counts of the noise rate's beta prior
MAX_ALTERNATIVE_COUNT = 16  # less probable classes are ignored, which bounds the cost with thousands of classes


class LabelIssues(NamedTuple):
    rows: np.ndarray  # indices into `labels`, by descending score
    suggested_labels: np.ndarray  # the most probable other class
    score: np.ndarray  # the posterior probability that the label is wrong


def find_label_issues(held_out: np.ndarray, labels: np.ndarray, *, min_score: float = MIN_SCORE) -> LabelIssues:
    """Rank labels by the posterior probability that they are wrong.

    A label is modeled as the true class or, at an unknown noise rate, as a uniformly random other class. The noise
    rate and a temperature for `held_out` are estimated from the labels, so clean but hard images yield few issues.

    Args:
        held_out: [N, C] class probabilities from fits that did not see the label.
        labels: [N]. A negative label is ignored.
        min_score: The lowest score that is returned. With 0, all labels are ranked.
    """
    rows, num_classes = np.flatnonzero(labels >= 0), held_out.shape[1]
    if not len(rows) or num_classes < 2:
        return LabelIssues(rows[:0], rows[:0], np.empty(0))
    alternatives, label_entries = held_out[rows], (np.arange(len(rows)), labels[rows])
    log_label = np.log(alternatives[label_entries].astype(np.float64) + 1e-30)
    alternatives[label_entries] = -1
    suggested, alternative_count = alternatives.argmax(1), min(MAX_ALTERNATIVE_COUNT, num_classes - 1)
    alternatives.partition(-alternative_count)
    log_ratios = np.log(alternatives[:, -alternative_count:].astype(np.float64) + 1e-30) - log_label[:, None]
    log_odds = _estimate_error_log_odds(log_ratios, num_classes)
    order = np.argsort(-log_odds, kind="stable")
    score = np.exp(-np.logaddexp(0, -log_odds[order]))
    retained = order[score >= min_score]
    return LabelIssues(rows[retained], suggested[retained], score[score >= min_score])


def _estimate_error_log_odds(log_ratios: np.ndarray, num_classes: int) -> np.ndarray:
    """Return the [N] log odds that each label is wrong, at the most probable temperature and noise rate.

    Args:
        log_ratios: [N, alternatives], the log of each other class's probability over the label's.
        num_classes: The number of classes.
    """
    alternative_log_odds = np.array([np.logaddexp.reduce(scale * log_ratios, 1) for scale in INVERSE_TEMPERATURES])
    flip_log_odds = np.log(NOISE_RATES / (1 - NOISE_RATES) / (num_classes - 1))
    log_odds = alternative_log_odds[:, None] + flip_log_odds[:, None]  # [temperatures, noise rates, N]
    log_likelihood = (np.logaddexp(0, log_odds) - np.logaddexp(0, alternative_log_odds)[:, None]).sum(2)
    log_likelihood += len(log_ratios) * np.log1p(-NOISE_RATES)
    log_prior = PRIOR_WRONG_COUNT * np.log(NOISE_RATES) + PRIOR_CORRECT_COUNT * np.log1p(-NOISE_RATES)
    log_prior = log_prior - np.log(INVERSE_TEMPERATURES)[:, None] ** 2
    return log_odds[np.unravel_index((log_likelihood + log_prior).argmax(), log_prior.shape)]
