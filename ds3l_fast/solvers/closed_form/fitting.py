"""Fits a classifier and an open-set score to frozen features, in closed form.

`fit` builds the embedding index and refines its metric. `refit` does the rest: cross-fitting, the weighting network,
the ensemble of the two heads, the decision network, and the novelty limits.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ds3l_fast.analysis.clustering import (
    ClusterClassMatch,
    OodClusters,
    cluster_ood_samples,
    find_cluster_class_matches,
)
from ds3l_fast.core.labels import UNLABELED, UNSEEN
from ds3l_fast.data.sampling import OutOfFoldPredictions
from ds3l_fast.ood.knn_graph import KnnGraph
from ds3l_fast.solvers.base import ModelSelectionResult
from ds3l_fast.solvers.closed_form import decision_network, mixture, novelty
from ds3l_fast.solvers.closed_form.cross_fitting import FoldFit, fit_folds
from ds3l_fast.solvers.closed_form.embedding_index import (
    CHUNK_SIZE,
    EmbeddingIndex,
    build_embedding_index,
    embed_in_chunks,
)
from ds3l_fast.solvers.closed_form.ensemble import HeldOutLogits, estimate_log_priors, select_ensemble
from ds3l_fast.solvers.closed_form.evidence import Evidence, EvidenceAccumulator
from ds3l_fast.solvers.closed_form.heads import InnerProblem, compute_kernel_bias, learn_weight_net, solve_pool_head
from ds3l_fast.solvers.closed_form.labeled_set import build_labeled_set, make_folds, merge_subjects
from ds3l_fast.solvers.closed_form.metric_refinement import refine_metric
from ds3l_fast.solvers.closed_form.model import (
    ClosedFormParameters,
    DecisionParameters,
    apply_readout,
    classify_embeddings,
    compute_kernel,
)
from ds3l_fast.standalone.errors import InputError

MAX_OUTER_LABELS = 400  # the weighting network's outer loss uses only as many folds as hold out this many labels


class ValidationSet(NamedTuple):
    features: Tensor  # [images, layers, width]
    labels: Tensor  # [images]: a class index, or UNSEEN, which model selection ignores


@dataclass(frozen=True)
class ClosedFormOptions:
    weights: Literal["learned", "uniform"] | Tensor = "learned"  # a tensor is [rows], in [0, 1]
    use_pool: bool = True  # False is the supervised baseline: unlabeled rows are only scored
    guard: bool = True  # False uses the DS3L head alone
    validation: ValidationSet | None = None  # the ensemble is also fitted to it, and is evaluated on it
    seed: int = 0
    subjects: Tensor | None = None  # [rows] int64: rows with one non-negative value share a fold


class ClosedFormResult(NamedTuple):
    model: ClosedFormParameters
    probabilities: Tensor  # [rows, classes], given that the image is of a seen class
    seen_score: Tensor  # [rows]: negative for a rejected image
    confidence: Tensor  # [rows]: the probability that the outcome is correct
    weight: Tensor  # [rows]: the DS3L weight, in [0, 1]
    subjects: Tensor  # [rows]: equal for the frames of a burst, and for rows that `ClosedFormOptions.subjects` joins
    out_of_fold: OutOfFoldPredictions  # the heads exclude the row's subject, but the embedding index uses all labels
    model_selection: ModelSelectionResult
    embedding_index: EmbeddingIndex  # for `refit`
    evidence: Evidence  # the decision network's input, by node

    @property
    def unseen(self) -> Tensor:
        """[rows] bool: whether the image is rejected."""
        return self.seen_score < 0

    @property
    def embedding(self) -> Tensor:
        """[rows, 32 to 256], of unit length, in the learned metric."""
        return self.embedding_index.images.embedding

    @property
    def principal(self) -> Tensor:
        """[rows, up to 416]: principal coordinates of the weighted features, before the learned metric."""
        return self.embedding_index.images.principal

    @property
    def cluster_features(self) -> Tensor:
        """[rows, any]: the space to cluster in. `principal` needs two classes to suppress backgrounds."""
        return self.principal if self.probabilities.shape[1] > 1 else self.embedding

    @property
    def duplicate_of(self) -> Tensor:
        """[rows]: the earlier row of which an image is a near-duplicate, or -1."""
        return self.embedding_index.duplicate_of

    def cluster_ood_samples(self) -> OodClusters:
        """Cluster the rejected rows."""
        classes, duplicate_of = self.probabilities.argmax(1).numpy(), self.duplicate_of.numpy()
        return cluster_ood_samples(
            self.cluster_features.numpy(), self.unseen.numpy(), classes=classes, duplicate_of=duplicate_of
        )

    def find_cluster_class_matches(self, labels: Tensor) -> list[ClusterClassMatch]:
        """Return the rejected clusters that may be a labeled class. `labels` [rows] are those of the fit."""
        arrays = self.principal.numpy(), self.probabilities.argmax(1).numpy(), labels.numpy()
        return find_cluster_class_matches(*arrays, self.cluster_ood_samples())


def fit(
    features: Tensor, labels: Tensor, num_classes: int, options: ClosedFormOptions | None = None
) -> ClosedFormResult:
    """Fit a model on the CPU, and apply it to every row.

    Args:
        features: [rows, layers, width], of any floating type.
        labels: [rows] int64: a class index, UNLABELED or UNSEEN. Put labeled rows first, so that `duplicate_of`
            refers to them.
        num_classes: The number of classes. With 0, every row is rejected, and `probabilities` has one dummy column.
        options: None for the defaults.

    Raises:
        InputError: An argument has the wrong shape or range, or no row has a class.
    """
    options = options or ClosedFormOptions()
    if features.ndim != 3:
        raise InputError(f"features must have shape [rows, layers, width], got {list(features.shape)}.")
    if not all(chunk.isfinite().all() for chunk in features.split(CHUNK_SIZE)):
        raise InputError("features must be finite, got NaN or infinity.")
    _validate_arguments(labels, len(features), num_classes, options)
    index = build_embedding_index(features, labels, use_pool=options.use_pool, seed=options.seed)
    return refit(refine_metric(index, labels, num_classes, options.seed), labels, num_classes, options)


@torch.inference_mode(False)
@torch.no_grad()
def refit(
    index: EmbeddingIndex, labels: Tensor, num_classes: int, options: ClosedFormOptions | None = None
) -> ClosedFormResult:
    """The fast half of `fit`: fit the rows of `index` to `labels`, which may differ from those it was built with.

    `labels`, `num_classes` and `options` are as for `fit`.
    """
    options = options or ClosedFormOptions()
    _validate_arguments(labels, len(index.burst), num_classes, options)
    if not num_classes:  # every row is unseen, so one such label is true, and gives the heads a sample to fit
        labels, num_classes = labels.index_fill(0, index.node_rows[:1], UNSEEN), 1
    generator, column_count = torch.Generator().manual_seed(options.seed), num_classes + 1
    subjects = merge_subjects(index.burst, options.subjects)
    labeled, sample_of_row = build_labeled_set(index, labels, num_classes)
    masks = make_folds(labeled, subjects, generator)
    (full_fit, *folds), accumulator = fit_folds(index, labeled, masks, column_count, generator)
    seen_log_odds = _estimate_seen_log_odds(index, full_fit, accumulator)

    def build_problem(fold: FoldFit) -> InnerProblem:
        node_weights = index.node_weights * accumulator.pool_weights
        return InnerProblem(fold.training, index.node_embedding, node_weights, fold.pseudo_labels, seen_log_odds)

    is_learned = isinstance(options.weights, str) and options.weights == "learned" and options.use_pool
    outer_fold_count = -(-len(folds) * MAX_OUTER_LABELS // len(labeled.rows)) if is_learned else 0
    weight_net = learn_weight_net([(build_problem(fold), fold.held_out) for fold in folds[:outer_fold_count]])
    kernel_bias = compute_kernel_bias(labeled, column_count)

    def compute_weights(log_odds: Tensor, rows: Tensor | slice) -> Tensor:
        if isinstance(options.weights, Tensor) and options.use_pool:
            return options.weights[rows].float()
        return weight_net(log_odds) if is_learned else torch.full_like(log_odds, options.use_pool)

    def solve_head(fold: FoldFit) -> mixture.DiscriminantHead:
        return solve_pool_head(build_problem(fold), compute_weights(seen_log_odds, index.node_rows))

    def compute_logits(fold: FoldFit, embedding: Tensor, principal: Tensor) -> Tensor:
        """Return [2, images, columns], from the DS3L head and the supervised head."""
        kernel_output = compute_kernel(principal, fold.kernel_centers) @ fold.kernel_head
        return torch.stack([solve_head(fold)(embedding), mixture.KERNEL_WEIGHT * kernel_output + kernel_bias])

    fold_logits = [compute_logits(fold, fold.held_out.embedding, fold.held_out.principal) for fold in folds]
    ds3l_logits, supervised_logits = torch.cat([torch.empty(2, 0, column_count), *fold_logits], 1)
    held_out_samples = torch.cat([labels[:0], *(mask.nonzero()[:, 0] for mask in masks)])
    held_out = HeldOutLogits(ds3l_logits, supervised_logits, labeled.columns[held_out_samples])
    validation = None
    if options.validation is not None and (is_seen := options.validation.labels >= 0).any():
        images = embed_in_chunks(index.space, options.validation.features[is_seen])
        validation_logits = compute_logits(full_fit, images.embedding, images.principal)
        validation = HeldOutLogits(validation_logits[0], validation_logits[1], options.validation.labels[is_seen])
    fixed_weight = 0.0 if not options.use_pool else None if options.guard else 1.0
    ensemble, model_selection = select_ensemble(held_out, validation, fixed_weight)

    node_logits = ensemble(*compute_logits(full_fit, index.node_embedding, index.space.node_principal))
    log_priors = estimate_log_priors(node_logits, accumulator.pool_weights * seen_log_odds.sigmoid())
    pool_head = solve_head(full_fit)
    decision = DecisionParameters(
        pool_head=ensemble.scale * ensemble.ds3l_weight * pool_head.weight,
        kernel_centers=full_fit.kernel_centers,
        kernel_head=full_fit.kernel_head,
        kernel_scale=torch.tensor(ensemble.scale * (1 - ensemble.ds3l_weight) * mixture.KERNEL_WEIGHT),
        bias=ensemble(pool_head.bias, kernel_bias) + log_priors,
        max_novelty=novelty.compute_max_novelty(index, accumulator.novelty, labeled, options.use_pool),
        max_magnitude=novelty.compute_max_magnitude(index, labeled, column_count),
        label_principal=labeled.principal,
        label_radius=novelty.compute_label_radius(labeled),
        label_columns=labeled.columns,
    )
    evidence = accumulator.build_evidence(node_logits + log_priors)
    readout = decision_network.compute_readout(decision_network.load_network_weights(), evidence)
    model = ClosedFormParameters(index.space, decision, readout)
    probabilities, seen_score, confidence = _classify_rows(model, index)
    held_out_logits = ensemble(ds3l_logits, supervised_logits)[:, :-1]
    return ClosedFormResult(
        model=model,
        probabilities=probabilities,
        seen_score=seen_score,
        confidence=confidence,
        weight=compute_weights(seen_score, slice(None)),
        subjects=subjects,
        out_of_fold=_expand_to_rows(held_out_logits, held_out_samples, sample_of_row, labels),
        model_selection=model_selection,
        embedding_index=index,
        evidence=evidence,
    )


def _estimate_seen_log_odds(index: EmbeddingIndex, full_fit: FoldFit, accumulator: EvidenceAccumulator) -> Tensor:
    """Return [nodes], the weighting network's input. The DS3L head needs it, so the logits are the mixture's."""
    logits = (full_fit.pseudo_labels + 1e-8).log()
    readout = decision_network.compute_readout(
        decision_network.load_network_weights(), accumulator.build_evidence(logits)
    )
    neighbors = KnnGraph(index.images.nodes[index.node_rows], index.images.weights[index.node_rows])
    return apply_readout(readout, neighbors, logits, full_fit.kernel_output)[1]


def _classify_rows(model: ClosedFormParameters, index: EmbeddingIndex) -> list[Tensor]:
    """Return `classify_embeddings` for all rows of `index`, in bounded memory."""
    chunks = (slice(start, start + CHUNK_SIZE) for start in range(0, len(index.burst), CHUNK_SIZE))
    outputs = [classify_embeddings(model, index.images.select_rows(chunk)) for chunk in chunks]
    return [torch.cat(field) for field in zip(*outputs, strict=True)]


def _expand_to_rows(logits: Tensor, samples: Tensor, sample_of_row: Tensor, labels: Tensor) -> OutOfFoldPredictions:
    """Map `logits`, which are those of the labeled set's `samples`, to the rows with a class, duplicates included."""
    rows = (labels != UNLABELED).nonzero()[:, 0]
    logit_indices = torch.full_like(sample_of_row, -1).scatter(0, samples, torch.arange(len(samples)))[sample_of_row]
    is_held_out = (logit_indices >= 0) & (labels[rows] >= 0)
    return OutOfFoldPredictions(rows[is_held_out], logits[logit_indices[is_held_out]].softmax(1))


def _validate_arguments(labels: Tensor, row_count: int, num_classes: int, options: ClosedFormOptions) -> None:
    if labels.shape != (row_count,) or labels.dtype != torch.int64:
        raise InputError(f"labels must be int64 of shape [{row_count}], got {labels.dtype} of {list(labels.shape)}.")
    if num_classes and not (labels >= 0).any():
        raise InputError(f"labels must hold at least one class index, got only {labels.unique().tolist()}.")
    if (is_invalid := (labels < UNSEEN) | (labels >= num_classes)).any():
        raise InputError(
            f"labels must be a class index from 0 to {num_classes - 1}, {UNLABELED} (unlabeled) or {UNSEEN} (unseen), "
            f"got {int(labels[is_invalid][0])}."
        )
    if options.validation is not None and (options.validation.labels >= num_classes).any():
        raise InputError(f"validation labels must be below {num_classes}, got {int(options.validation.labels.max())}.")
    if options.subjects is not None and options.subjects.shape != (row_count,):
        raise InputError(f"subjects must have shape [{row_count}], got {list(options.subjects.shape)}.")
    if isinstance(options.weights, Tensor):
        if options.weights.shape != (row_count,):
            raise InputError(f"weights must have shape [{row_count}], got {list(options.weights.shape)}.")
        if not (is_valid := (options.weights >= 0) & (options.weights <= 1)).all():
            raise InputError(f"weights must be in [0, 1], got {float(options.weights[~is_valid][0])}.")
    elif options.weights not in ("learned", "uniform"):
        raise InputError(f"weights must be 'learned', 'uniform' or a tensor, got {options.weights!r}.")
