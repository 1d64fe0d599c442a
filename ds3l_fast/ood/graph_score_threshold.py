"""The rejection threshold of the graph score, which the iterative solver uses. It needs no unseen-class labels.

The closed-form solver's threshold is in `solvers/closed_form/rejection_threshold.py`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# min_log_score = median - max(MIN_MARGIN, MARGIN_FACTOR * (median - q)), over the held-out labels' log scores, where q
# is their quantile LOW_SCORE_QUANTILE.
MIN_MARGIN, MARGIN_FACTOR, LOW_SCORE_QUANTILE = 0.95, 0.9, 0.1
DEFAULT_LOW_SCORE, DEFAULT_MEDIAN_SCORE = -2.0, 0.0  # if no label can be held out
SIMILARITY_QUANTILE = 0.03  # min_similarity is this quantile of the nodes' nearest-neighbor similarity
SIMILARITY_SLOPE = 10  # seen_score per `similarity_scale` above `min_similarity`


class OodThreshold(NamedTuple):
    """An image is rejected if it is below either minimum. Each field is a scalar."""

    min_log_score: Tensor
    min_similarity: Tensor  # to the nearest node
    similarity_scale: Tensor  # from `min_similarity` to the median similarity


def fit_ood_threshold(held_out_log_scores: Tensor, node_similarity: Tensor, labeled_count: int) -> OodThreshold:
    """Fit the threshold.

    Args:
        held_out_log_scores: [M], the log propagated scores of labeled images whose fold was held out.
        node_similarity: [nodes], each node's similarity to its nearest other node. Only the odd rows are used, because
            the projection was fitted to even ones.
        labeled_count: The number of labeled nodes, which come first.
    """
    low_score, median_score = DEFAULT_LOW_SCORE, DEFAULT_MEDIAN_SCORE
    if len(held_out_log_scores):
        low_score, median_score = _compute_quantiles(held_out_log_scores, LOW_SCORE_QUANTILE, 0.5)
    min_log_score = median_score - max(MIN_MARGIN, MARGIN_FACTOR * (median_score - low_score))
    low_similarity, median_similarity = _compute_quantiles(node_similarity[1::2], SIMILARITY_QUANTILE, 0.5)
    # The labeled classes may be sparser than the pool as a whole.
    low_similarity = min(low_similarity, *_compute_quantiles(node_similarity[1:labeled_count:2], SIMILARITY_QUANTILE))
    values = min_log_score, low_similarity - 1e-4, median_similarity - low_similarity + 1e-4
    return OodThreshold(*map(node_similarity.new_tensor, values))


def compute_seen_score(threshold: OodThreshold, log_scores: Tensor, similarity: Tensor) -> Tensor:
    """Return [N]: the smaller margin of `log_scores` [N] and `similarity` [N] over `threshold`. Below 0 rejects."""
    similarity_margin = SIMILARITY_SLOPE * (similarity - threshold.min_similarity) / threshold.similarity_scale
    return torch.minimum(log_scores - threshold.min_log_score, similarity_margin)


def _compute_quantiles(values: Tensor, *quantiles: float) -> list[float]:
    return values.quantile(values.new_tensor(quantiles)).tolist()
