"""OOD detection metrics. Seen-class images are the positives."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

METRIC_NAMES = ("auc", "aupr", "fpr95")


def compute_ood_metrics(is_seen: ArrayLike, scores: Mapping[str, ArrayLike]) -> dict[str, dict[str, float] | None]:
    """Return AUROC, average precision and the false positive rate at 95% recall, as {metric: {detector: value}}.

    Args:
        is_seen: [N] ground truth. Unless it holds both values, each metric maps to None.
        scores: [N] scores by detector name, higher for a seen image.
    """
    if len(np.unique(np.asarray(is_seen))) < 2:
        return dict.fromkeys(METRIC_NAMES)
    from sklearn.metrics import auc, average_precision_score, roc_curve  # slow to import

    curves = {name: roc_curve(is_seen, score, drop_intermediate=False)[:2] for name, score in scores.items()}
    return {
        "auc": {name: float(auc(*curve)) for name, curve in curves.items()},
        "aupr": {name: float(average_precision_score(is_seen, score)) for name, score in scores.items()},
        "fpr95": {name: float(fpr[np.argmax(tpr >= 0.95)]) for name, (fpr, tpr) in curves.items()},
    }
