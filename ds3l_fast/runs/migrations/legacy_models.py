"""The models of formats 1 and 2. Do not change their arithmetic: a saved run must keep its outputs.

These formats have no calibration data, so their `confidence` is the largest class probability.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ds3l_fast.core.settings import Settings
from ds3l_fast.core.tensor_io import select_by_prefix
from ds3l_fast.models.classifier import NeuralClassifier, OpenSetClassifier
from ds3l_fast.models.frozen_backbone import FrozenBackbone
from ds3l_fast.ood.knn_search import search_knn
from ds3l_fast.solvers.closed_form.classifier import ClosedFormClassifier


def build_empty_legacy_model(
    settings: Settings, metadata: dict[str, Any], tensors: dict[str, Tensor], module: nn.Module | None
) -> OpenSetClassifier:
    """Build a model that can load the state dict `tensors`. The arguments are those of `Solver.build_empty_model`."""
    if solution := select_by_prefix("solution.", tensors):
        backbone = FrozenBackbone(settings)
        return Format2ClosedFormClassifier(settings, metadata["classes"], metadata["shape"], backbone, solution)
    return UncalibratedNeuralClassifier.build_empty(settings, metadata, tensors, module)


class UncalibratedNeuralClassifier(NeuralClassifier):
    """The iterative solver's model in formats 1 and 2."""

    def estimate_confidence(self, probabilities: Tensor, seen_score: Tensor) -> Tensor:
        return probabilities.amax(1)


class Format2ClosedFormClassifier(ClosedFormClassifier):
    """The closed-form solver's model in format 2. No conversion to the current model would preserve its outputs."""

    def compute_outputs(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        tensors = self.solution.to_dict()

        # Standardize each layer, and project onto the principal components and the learned metric.
        mean, node_points = tensors["mean"], tensors["node_points"]
        standardized = (inputs.to(mean.dtype) - mean) / tensors["deviation"]
        squared_norms = (standardized * standardized).sum(2, keepdim=True)
        feature_norm = (squared_norms.mean((1, 2)) / mean.shape[1]).sqrt()
        principal = (standardized / (squared_norms + 1e-12).sqrt()).flatten(1) @ tensors["basis"]
        points = F.normalize(principal @ tensors["metric"])

        # Smooth over the nearest graph nodes.
        distances, nodes = search_knn(points, node_points, tensors["neighbour_slots"].shape[0])
        affinities = (tensors["node_reach"][nodes] / distances).clamp(min=1e-3, max=1.0) ** 6
        weights = affinities / affinities.sum(1, keepdim=True)
        embedding = F.normalize(0.7 * points + 0.3 * (weights[..., None] * node_points[nodes]).sum(1))
        similarity = (tensors["node_principal"][nodes] @ principal[:, :, None]).amax((1, 2))

        logits = embedding @ tensors["pool_head"] + principal @ tensors["supervised_head"] + tensors["bias"]
        score = (weights * tensors["node_score"][nodes]).sum(1)
        score = torch.minimum(score, 200 * (similarity - tensors["least_closeness"]))
        score = torch.minimum(score, 200 * (1 - feature_norm / tensors["most_magnitude"][logits.argmax(1)]))

        # A duplicate of a labeled image takes its label. A negative label means "unseen".
        nearest_labeled = (points @ tensors["label_points"].T).argmax(1)
        squared_distance = (principal - tensors["label_principal"][nearest_labeled]).square().sum(1)
        is_duplicate = squared_distance < tensors["copy_radius"]
        label = tensors["label_classes"][nearest_labeled]
        one_hot = (label[:, None] == torch.arange(logits.shape[1], device=logits.device)).to(logits.dtype)
        probabilities = torch.where((is_duplicate & (label >= 0))[:, None], one_hot, logits.softmax(1))
        score = torch.where(is_duplicate, torch.where(label >= 0, score.clamp(min=1.0), score.clamp(max=-1.0)), score)
        return probabilities, score, probabilities.amax(1), embedding
