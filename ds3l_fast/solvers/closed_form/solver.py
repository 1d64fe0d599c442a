"""`Solver` for `solver=exact`, the default for a frozen backbone: extracts features, and fits them in closed form."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ds3l_fast.core.cache import trim_cache
from ds3l_fast.core.settings import Settings
from ds3l_fast.core.tensor_io import select_by_prefix
from ds3l_fast.core.timing import measure_phase
from ds3l_fast.data.row_index import build_row_index, get_row_ids, get_row_labels
from ds3l_fast.data.split import Split
from ds3l_fast.data.subjects import parse_subject_ids
from ds3l_fast.models.classifier import OpenSetOutput
from ds3l_fast.models.feature_extractor import FeatureExtractor
from ds3l_fast.models.frozen_backbone import FrozenBackbone
from ds3l_fast.models.scoring import classify_dataset
from ds3l_fast.solvers.base import FitContext, FitResult, Solver
from ds3l_fast.solvers.closed_form.classifier import ClosedFormClassifier
from ds3l_fast.solvers.closed_form.fitting import ClosedFormOptions, ClosedFormResult, ValidationSet, fit, refit


class ClosedFormSolver:
    max_check_count = 100

    def describe_run(self, settings: Settings, device: torch.device) -> str:
        method = f"{settings.weights} weights" if settings.uses_pool else "supervised"
        return f"{method}, {settings.model}, frozen on {device}"

    def fit(self, context: FitContext) -> FitResult | None:
        """All processes extract features, and the main one alone fits them."""
        extractor = context.extractor
        with measure_phase("data"):
            feature_split = extract_split_features(context.split, extractor)
        settings = replace(context.settings, precision=extractor.precision)
        context.on_start(settings, extractor.weights.get_prefixed_tensors(parameters_only=True))
        if not context.distributed.is_main_process:
            return None
        with measure_phase("solving"):
            return _fit_features(settings, context.split, feature_split, extractor)

    def build_empty_model(
        self, settings: Settings, metadata: dict[str, Any], tensors: dict[str, Tensor], module: nn.Module | None
    ) -> ClosedFormClassifier:
        solution = select_by_prefix("solution.", tensors)
        return ClosedFormClassifier(
            settings, metadata["classes"], metadata["shape"], FrozenBackbone(settings), solution
        )


def extract_split_features(split: Split, extractor: FeatureExtractor) -> Split:
    """Return `split` with each image replaced by its [layers, width] features from `extractor`."""
    subsets = {name: extractor.extract_features(images) for name, images in split.subsets.items()}
    extractor.cache_onnx_models()
    trim_cache()  # only after extraction, so that a run never evicts entries that it still has to read
    return split.replace_subsets(subsets)


def build_options(settings: Settings, feature_split: Split) -> ClosedFormOptions:
    """Translate `settings` into options for the rows of `feature_split`, which is from `extract_split_features`."""
    rows, val = build_row_index(feature_split), feature_split.val
    options = ClosedFormOptions(
        weights="uniform" if settings.weights == "uniform" else "learned",
        use_pool=settings.uses_pool,
        guard=settings.guard,
        validation=ValidationSet(val.read_batch(), val.targets) if val else None,
        seed=settings.seed,
        subjects=parse_subject_ids(settings.subject_pattern, get_row_ids(feature_split, rows)),
    )
    if settings.weights != "oracle":
        return options
    is_seen = feature_split.seen
    assert is_seen is not None
    return replace(options, weights=rows.concatenate_rows(is_seen.new_ones(len(feature_split.labeled)), is_seen))


def _fit_features(settings: Settings, split: Split, feature_split: Split, extractor: FeatureExtractor) -> FitResult:
    rows, num_classes, test = build_row_index(split), len(split.classes), feature_split.test
    features = rows.concatenate_rows(feature_split.labeled.storage, feature_split.pool.storage)
    labels, options = get_row_labels(split, rows), build_options(settings, feature_split)

    def build_classifier(result: ClosedFormResult) -> ClosedFormClassifier:
        model = ClosedFormClassifier(settings, split.model_classes, split.pool.shape, None, result.model.to_tensors())
        model.white_levels = split.white_levels
        return model

    result = fit(features, labels, num_classes, options)
    is_guarded = settings.guard and settings.uses_pool and num_classes > 0
    single_head_results = {"ds3l" if settings.uses_pool else "supervised": result}
    baseline_confidence = None
    if is_guarded:
        single_head_results["supervised"] = fit(features, labels, num_classes, replace(options, use_pool=False))
        baseline_confidence = single_head_results["supervised"].probabilities[rows.pool].amax(1)
        if test:
            unguarded = replace(options, guard=False)
            single_head_results["ds3l"] = refit(result.embedding_index, labels, num_classes, unguarded)
    test_predictions = {
        name: classify_dataset(build_classifier(head_result), test).probabilities.argmax(1)
        for name, head_result in single_head_results.items()
        if test
    }
    model = build_classifier(result)
    return FitResult(
        model=model,
        backbone_tensors=extractor.weights.get_prefixed_tensors(),
        pool=OpenSetOutput(result.probabilities[rows.pool], result.seen_score[rows.pool], result.confidence[rows.pool]),
        weights=result.weight[rows.pool],
        embedding=result.embedding,
        out_of_fold=result.out_of_fold,
        duplicate_of=result.duplicate_of,
        test=classify_dataset(model, test) if test else None,
        test_predictions=test_predictions,
        model_selection=result.model_selection if is_guarded else None,
        baseline_confidence=baseline_confidence,
        cluster_features=result.cluster_features,
        subjects=result.subjects,
    )


SOLVER: Solver = ClosedFormSolver()
