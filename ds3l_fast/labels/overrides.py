"""The rules by which a user's labels and class exclusions override the model's output for an image."""

from collections.abc import Mapping

import numpy as np

from ds3l_fast.core.labels import UNLABELED, UNSEEN

LABELED_SCORE_MARGIN = 1.0  # the minimum absolute seen_score of a labeled image


def apply_user_labels(
    labels: np.ndarray, prediction: np.ndarray, confidence: np.ndarray, seen_score: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return new `prediction`, `confidence` and `seen_score` arrays that agree with `labels`.

    Args:
        labels: [N] class indices, UNSEEN or UNLABELED.
        prediction: [N] predicted class indices. An image that is labeled UNSEEN keeps its prediction.
        confidence: [N]. It becomes 1 for a labeled image.
        seen_score: [N]. For a labeled image it is clamped to the label's side of the threshold at 0.
    """
    seen_score = np.where(labels >= 0, np.maximum(seen_score, LABELED_SCORE_MARGIN), seen_score)
    seen_score = np.where(labels == UNSEEN, np.minimum(seen_score, -LABELED_SCORE_MARGIN), seen_score)
    return np.where(labels >= 0, labels, prediction), np.where(labels == UNLABELED, confidence, 1), seen_score


def apply_class_exclusions(
    exclusions: Mapping[int, list[int]], probabilities: np.ndarray, confidence: np.ndarray, seen_score: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `prediction`, `confidence` and `seen_score`, conditioned on each image not being in its excluded classes.

    An image whose likeliest class is excluded gets the likelier of its next class and rejection.

    Args:
        exclusions: The excluded class indices, by row.
        probabilities: [N, C], given that the image is of a seen class.
        confidence: [N].
        seen_score: [N], the log odds of the likeliest class against rejection.
    """
    prediction, confidence, seen_score = probabilities.argmax(1), confidence.copy(), seen_score.copy()
    for row, classes in exclusions.items():
        if prediction[row] not in classes:
            continue
        log_probabilities = np.log(probabilities[row].astype(np.float64) + 1e-30)
        log_odds = seen_score[row] + log_probabilities - log_probabilities.max()
        log_odds[classes] = -np.inf
        if np.isfinite(log_odds).any():
            prediction[row], seen_score[row] = log_odds.argmax(), log_odds.max()
        else:
            seen_score[row] = -LABELED_SCORE_MARGIN
        confidence[row] = np.exp(max(log_odds.max(), 0) - np.logaddexp.reduce(log_odds, initial=0))
    return prediction, confidence, seen_score
