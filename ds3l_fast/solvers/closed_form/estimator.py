"""The closed-form solver as a scikit-learn estimator on feature arrays."""

from typing import Literal, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from ds3l_fast.analysis.clustering import OodClusters
from ds3l_fast.core.labels import UNLABELED, UNSEEN
from ds3l_fast.solvers.closed_form import fitting
from ds3l_fast.solvers.closed_form.embedding_index import CHUNK_SIZE
from ds3l_fast.solvers.closed_form.model import classify_embeddings, embed_features
from ds3l_fast.standalone.errors import InputError

MIN_MAGNITUDE, MAX_MAGNITUDE = 0.1, 1e4  # of the largest feature value


class OpenSetEstimator(ClassifierMixin, BaseEstimator):
    """A semi-supervised classifier of feature vectors that rejects samples of classes that were never labeled.

    It is the solver that `train` uses on a frozen backbone's features, and it runs on the CPU. In labels, -1 marks an
    unlabeled sample, as in `sklearn.semi_supervised`, and -2 a sample of none of the classes.

    Args:
        weights: "learned" learns each unlabeled sample's weight by DS3L. "uniform" gives each the weight 1.
        use_pool: If false, unlabeled samples are only scored. That is the supervised baseline.
        guard: Ensemble the DS3L head with a supervised head, weighted by held-out loss. If false, use DS3L alone.
        random_state: The seed of the folds, the subsamples and the cluster initialization.

    Attributes:
        classes_: [num_classes], the sorted distinct non-negative labels.
        transduction_: [N], the predicted class of each sample passed to `fit`, or -2 if it is rejected.
        label_distributions_: [N, num_classes], their class probabilities, as from `predict_proba`.
        seen_scores_: [N], their scores, as from `score_samples`.
        confidence_: [N], the probability that `transduction_` is correct.
        pool_weights_: [N], their DS3L weights, in [0, 1].
        duplicate_of_: [N], the index of the earlier sample of which each is a near-duplicate, or -1.
    """

    def __init__(
        self,
        *,
        weights: Literal["learned", "uniform"] = "learned",
        use_pool: bool = True,
        guard: bool = True,
        random_state: int = 0,
    ) -> None:
        self.weights = weights
        self.use_pool = use_pool
        self.guard = guard
        self.random_state = random_state

    def fit(self, X: ArrayLike | Tensor, y: ArrayLike | Tensor, subjects: ArrayLike | Tensor | None = None) -> Self:
        """Fit to the labeled and unlabeled samples together.

        Args:
            X: [N, width] features, or [N, layers, width] from several layers, whose weights are then learned.
            y: [N] integers: a non-negative class, -1 for unlabeled, or -2 for none of the classes.
            subjects: [N] integers. Samples with the same non-negative value are never split across folds.

        Returns:
            The fitted estimator.

        Raises:
            InputError: An argument or a constructor parameter is invalid, or no sample has a class.
        """
        if not isinstance(self.random_state, int | np.integer) or self.random_state < 0:
            raise InputError(f"random_state must be a non-negative integer, got {self.random_state!r}.")
        features = _convert_features(X)
        classes, labels = _encode_labels(y, len(features))
        subject_ids = None if subjects is None else _convert_integers("subjects", subjects, len(features))
        seed = int(self.random_state)
        options = fitting.ClosedFormOptions(self.weights, self.use_pool, self.guard, seed=seed, subjects=subject_ids)
        scale = _compute_feature_scale(features)
        self._store_result(fitting.fit(_scale_features(features, scale), labels, len(classes), options), classes)
        self._options, self._scale = options, scale
        return self

    def refit(self, y: ArrayLike | Tensor) -> Self:
        """Fit the samples of the last `fit` to other labels. It is faster, because it reuses the metric and the graph.

        Args:
            y: [N] labels, as for `fit`. They may include new classes.

        Returns:
            The fitted estimator.
        """
        check_is_fitted(self)
        classes, labels = _encode_labels(y, len(self.transduction_))
        self._store_result(fitting.refit(self._result.embedding_index, labels, len(classes), self._options), classes)
        return self

    def predict(self, X: ArrayLike | Tensor) -> np.ndarray:
        """Classify or reject each sample.

        Args:
            X: [M, ...] features, with the trailing dimensions of those passed to `fit`.

        Returns:
            [M]: a value of `classes_`, or -2 for a rejected sample.
        """
        probabilities, seen_scores, _ = self._classify_features(X)
        return self._decode_predictions(probabilities, seen_scores)

    def predict_proba(self, X: ArrayLike | Tensor) -> np.ndarray:
        """Estimate class probabilities, given that each sample belongs to one of the classes.

        Args:
            X: [M, ...] features, as for `predict`.

        Returns:
            [M, num_classes], in the order of `classes_`. Each row sums to 1.
        """
        return self._classify_features(X)[0]

    def score_samples(self, X: ArrayLike | Tensor) -> np.ndarray:
        """Compute `seen_score`: the log odds of the likeliest class against none of the classes, plus 0.3.

        Args:
            X: [M, ...] features, as for `predict`.

        Returns:
            [M] scores. A sample with a negative score is rejected.
        """
        return self._classify_features(X)[1]

    def predict_confidence(self, X: ArrayLike | Tensor) -> np.ndarray:
        """Estimate the probability that `predict` is correct, whether it classifies or rejects.

        Args:
            X: [M, ...] features, as for `predict`.

        Returns:
            [M] probabilities.
        """
        return self._classify_features(X)[2]

    def find_clusters(self) -> OodClusters:
        """Cluster the rejected samples among those passed to `fit`. The number of clusters follows from the data.

        Returns:
            A named tuple of `cluster_ids` [N] (0 for the largest cluster, -1 for an accepted sample), `sizes`,
            `typical_rows` (the indices of each cluster's most central samples) and `typicality` [N].
        """
        check_is_fitted(self)
        return self._result.cluster_ood_samples()

    def _store_result(self, result: fitting.ClosedFormResult, classes: np.ndarray) -> None:
        self._result, self.classes_ = result, classes
        self.label_distributions_ = result.probabilities.numpy().copy()
        self.seen_scores_ = result.seen_score.numpy().copy()
        self.confidence_ = result.confidence.numpy().copy()
        self.pool_weights_ = result.weight.numpy().copy()
        self.duplicate_of_ = result.duplicate_of.numpy().copy()
        self.transduction_ = self._decode_predictions(self.label_distributions_, self.seen_scores_)

    def _decode_predictions(self, probabilities: np.ndarray, seen_scores: np.ndarray) -> np.ndarray:
        return np.where(seen_scores < 0, UNSEEN, self.classes_[probabilities.argmax(1)])

    def _classify_features(self, X: ArrayLike | Tensor) -> list[np.ndarray]:
        """Return the probabilities, seen scores and confidences of `X`, in bounded memory."""
        check_is_fitted(self)
        features, model = _scale_features(_convert_features(X), self._scale), self._result.model
        if features.shape[1:] != model.space.mean.shape:
            expected, actual = list(model.space.mean.shape), list(features.shape[1:])
            raise InputError(f"X must have [layers, width] = {expected}, as in fit, got {actual}.")
        outputs = [
            classify_embeddings(model, embed_features(model.space, chunk)) for chunk in features.split(CHUNK_SIZE)
        ]
        return [torch.cat(field).numpy() for field in zip(*outputs, strict=True)]


def _convert_to_tensor(name: str, values: ArrayLike | Tensor) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu()
    try:
        return torch.from_numpy(np.require(values, requirements=["C_CONTIGUOUS", "WRITEABLE"]))
    except (TypeError, ValueError) as error:
        actual = f"dtype {values.dtype}" if isinstance(values, np.ndarray) else f"{type(values).__name__}: {error}"
        raise InputError(f"{name} must be a dense numeric array, got {actual}.") from None


def _convert_features(X: ArrayLike | Tensor) -> Tensor:
    """Return `X` as a finite [N, layers, width] tensor."""
    features = _convert_to_tensor("X", X)
    if features.ndim not in (2, 3) or not features.numel():
        raise InputError(f"X must be a non-empty [N, width] or [N, layers, width] array, got {list(features.shape)}.")
    if not all(chunk.float().isfinite().all() for chunk in features.split(CHUNK_SIZE)):
        raise InputError("X must be finite in float32, got NaN or infinity.")
    return features[:, None] if features.ndim == 2 else features


def _compute_feature_scale(features: Tensor) -> float:
    """Return 1, or a factor that brings extreme magnitudes into the range that the solver's epsilons assume."""
    magnitude = max(float(features.max()), -float(features.min()))
    return 1.0 if not magnitude or MIN_MAGNITUDE <= magnitude <= MAX_MAGNITUDE else 1 / magnitude


def _scale_features(features: Tensor, scale: float) -> Tensor:
    return features if scale == 1 else features.float() * scale


def _convert_integers(name: str, values: ArrayLike | Tensor, row_count: int) -> Tensor:
    tensor = _convert_to_tensor(name, values)
    if tensor.shape != (row_count,):
        raise InputError(f"{name} must have shape [{row_count}], got {list(tensor.shape)}.")
    if (is_fractional := tensor.long() != tensor).any():
        raise InputError(f"{name} must hold integers, got {tensor[is_fractional][0].item()}.")
    return tensor.long()


def _encode_labels(y: ArrayLike | Tensor, row_count: int) -> tuple[np.ndarray, Tensor]:
    """Return the sorted classes of `y`, and `y` with each class replaced by its index among them."""
    labels = _convert_integers("y", y, row_count)
    if _convert_to_tensor("y", y).dtype == torch.uint8 and labels.max() >= 256 + UNSEEN:
        raise InputError(f"y has dtype uint8 and the value {labels.max()}, which may be a wrapped -1 or -2. Use int64.")
    if labels.min() < UNSEEN:
        raise InputError(f"y must be a class >= 0, {UNLABELED} (unlabeled) or {UNSEEN} (unseen), got {labels.min()}.")
    has_class = labels >= 0
    if not has_class.any():
        raise InputError(f"y must hold at least one class >= 0, got only {labels.unique().tolist()}.")
    classes, indices = labels[has_class].unique(return_inverse=True)
    return classes.numpy(), labels.masked_scatter(has_class, indices)
