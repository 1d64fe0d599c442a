"""The fitted parameters, and inference. `torch.export` and ONNX can trace `predict_with_embeddings`."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ds3l_fast.ood.knn_graph import KnnGraph, average_neighbors, weigh_edges
from ds3l_fast.ood.knn_search import search_knn

SMOOTHING = 0.6  # the neighbors' weight in an image's embedding
NOVELTY_SLOPE = 10.0  # log odds of being unseen, per unit of relative distance beyond a limit
MAX_LOG_ODDS = 20.0
REJECTION_MARGIN = 0.3  # log odds. It costs 0.1 points of accuracy, and a quarter fewer seen images are rejected


class EmbeddingSpace(NamedTuple):
    """The embedding function, which `refit` reuses. The field names are keys in model.safetensors."""

    mean: Tensor  # [layers, width]
    deviation: Tensor  # [layers, width]
    basis: Tensor  # [layers * width, principal], with the layer weights folded in
    center: Tensor  # [principal]
    metric: Tensor  # [principal, dimensions]
    node_principal: Tensor  # [nodes, principal]
    node_points: Tensor  # [nodes, dimensions], of unit length
    node_smoothed: Tensor  # [nodes, dimensions]: `node_points` after one smoothing step
    node_radius: Tensor  # [nodes]: the distance to each node's farthest neighbor
    neighbor_slots: Tensor  # [neighbors]: only its length is used, since a traced function cannot read a count


class Readout(NamedTuple):
    """The decision network's node outputs and last layers. The field names are keys in model.safetensors."""

    node_clusters: Tensor  # [nodes]
    cluster_logits: Tensor  # [clusters, columns]: corrections of the heads' logits
    node_state: Tensor  # [nodes, hidden]
    image_weight: Tensor  # [hidden, 4]
    hidden_weight: Tensor  # [hidden, hidden]
    hidden_bias: Tensor  # [hidden]
    output_weight: Tensor  # [2, hidden]: the log odds of belonging to any column, and the logits' scale
    output_bias: Tensor  # [2]


class DecisionParameters(NamedTuple):
    """The parameters that depend on the labels. The field names are keys in model.safetensors.

    There is a column for each class, and a last one for UNSEEN labels.
    """

    pool_head: Tensor  # [dimensions, columns]
    kernel_centers: Tensor  # [centers, principal]
    kernel_head: Tensor  # [centers, columns]
    kernel_scale: Tensor  # []: turns the kernel head's outputs into logits
    bias: Tensor  # [columns], including the log class priors
    max_novelty: Tensor  # []: an image that is farther from its nearest node is unseen
    max_magnitude: Tensor  # [columns]: so is one whose features are farther from the mean, like a blank frame's
    label_principal: Tensor  # [labels, principal]
    label_radius: Tensor  # [labels]: the squared distance within which an image takes the label
    label_columns: Tensor  # [labels]


class ClosedFormParameters(NamedTuple):
    space: EmbeddingSpace
    decision: DecisionParameters
    readout: Readout

    def to_tensors(self) -> dict[str, Tensor]:
        """Return all fields by name, for safetensors or a module's buffers."""
        fields = self.space._asdict() | self.decision._asdict() | self.readout._asdict()
        return {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in fields.items()}

    @staticmethod
    def from_tensors(tensors: dict[str, Tensor]) -> "ClosedFormParameters":
        return ClosedFormParameters(
            EmbeddingSpace(*(tensors[name] for name in EmbeddingSpace._fields)),
            DecisionParameters(*(tensors[name] for name in DecisionParameters._fields)),
            Readout(*(tensors[name] for name in Readout._fields)),
        )


class EmbeddedBatch(NamedTuple):
    principal: Tensor  # [images, principal]: the projection of a unit vector onto the basis
    embedding: Tensor  # [images, dimensions]: in the learned metric, smoothed over the neighbors, of unit length
    nodes: Tensor  # [images, neighbors]
    weights: Tensor  # [images, neighbors]
    novelty: Tensor  # [images]: see `compute_novelty`
    magnitude: Tensor  # [images]: the root mean square of the standardized features

    def select_rows(self, index: Tensor | slice) -> "EmbeddedBatch":
        return EmbeddedBatch(*(field[index] for field in self))


def predict(model: ClosedFormParameters, features: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `probabilities` and `seen_score` of `features` [images, layers, width] under `model`."""
    return classify_embeddings(model, embed_features(model.space, features))[:2]


def predict_with_embeddings(tensors: dict[str, Tensor], features: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return `probabilities`, `seen_score`, `confidence` and `embedding` of `features` under the model `tensors`."""
    model = ClosedFormParameters.from_tensors(tensors)
    images = embed_features(model.space, features)
    return *classify_embeddings(model, images), images.embedding


def standardize_layers(features: Tensor, mean: Tensor, deviation: Tensor) -> tuple[Tensor, Tensor]:
    """Return standardized layers of unit length [images, layers, width], and each image's magnitude before scaling."""
    standardized = (features.to(mean.dtype) - mean) / deviation
    squares = (standardized * standardized).sum(2, keepdim=True)
    return standardized / (squares + 1e-12).sqrt(), (squares.mean((1, 2)) / mean.shape[1]).sqrt()


def embed_features(space: EmbeddingSpace, features: Tensor) -> EmbeddedBatch:
    """Embed `features` [images, layers, width]."""
    layers, magnitude = standardize_layers(features, space.mean, space.deviation)
    return embed_principal(space, layers.flatten(1) @ space.basis, magnitude)


def embed_principal(space: EmbeddingSpace, principal: Tensor, magnitude: Tensor) -> EmbeddedBatch:
    """Embed images from their `principal` coordinates [images, principal]. `magnitude` [images] is passed through."""
    point = F.normalize((principal - space.center) @ space.metric)
    graph = weigh_edges(*search_knn(point, space.node_points, space.neighbor_slots.shape[0]), space.node_radius)
    embedding = F.normalize((1 - SMOOTHING) * point + SMOOTHING * average_neighbors(graph, space.node_smoothed))
    novelty = compute_novelty(principal, magnitude, space.node_principal[graph.nodes])
    return EmbeddedBatch(principal, embedding, graph.nodes, graph.weights, novelty, magnitude)


def compute_novelty(principal: Tensor, magnitude: Tensor, neighbors: Tensor) -> Tensor:
    """Return [images]: about the distance to the nearest of `neighbors` [images, neighbors, principal].

    It includes the part of the features outside the basis, except for an image that coincides with a neighbor.
    """
    cosine_distance = 1 - (neighbors * principal[:, None]).sum(2)
    in_basis = 2 * (neighbors - principal[:, None]).square().sum(2)
    return magnitude * torch.minimum(cosine_distance, in_basis).amin(1).clamp(min=0).sqrt()


def compute_kernel(principal: Tensor, centers: Tensor) -> Tensor:
    """Return exp(cosine - 1), [images, centers]."""
    return (principal @ centers.T - 1).exp()


def apply_heads(decision: DecisionParameters, embedding: Tensor, principal: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ensemble's logits and the kernel head's output, both [images, columns]."""
    kernel_output = compute_kernel(principal, decision.kernel_centers) @ decision.kernel_head
    return embedding @ decision.pool_head + decision.kernel_scale * kernel_output + decision.bias, kernel_output


def apply_readout(
    readout: Readout, neighbors: KnnGraph, logits: Tensor, kernel_output: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the corrected `logits` [images, columns], and the log odds [images] of belonging to any column.

    `neighbors` are the images' nearest nodes, and `kernel_output` is [images, columns].
    """
    probabilities = logits.softmax(1)
    top = probabilities.amax(1)
    mean_output = (probabilities * kernel_output).sum(1)
    # The coefficients standardize roughly. They are part of the saved format, since `image_weight` was fitted to them.
    statistics = torch.stack(
        [top, (1.001 - top).log() / 3 + 1, 3 * mean_output - 1.5, 3 * kernel_output.amax(1) - 1.5], 1
    )
    state = average_neighbors(neighbors, readout.node_state) + F.linear(statistics, readout.image_weight)
    state = state + F.linear(state.relu(), readout.hidden_weight, readout.hidden_bias).relu()
    output = F.linear(state, readout.output_weight, readout.output_bias)
    clusters = KnnGraph(readout.node_clusters[neighbors.nodes], neighbors.weights)
    return (1 + (output[:, 1:] / 2).tanh() * 0.9) * logits + average_neighbors(
        clusters, readout.cluster_logits
    ), output[:, 0]


def classify_embeddings(model: ClosedFormParameters, images: EmbeddedBatch) -> tuple[Tensor, Tensor, Tensor]:
    """Apply `model` to `images`.

    Returns:
        `probabilities` [images, classes], given that the image is of a seen class.
        `seen_score` [images]: the log odds of the likeliest class against "unseen", plus REJECTION_MARGIN.
        `confidence` [images]: the probability of the outcome, which is "unseen" if `seen_score` is negative.
    """
    decision, neighbors = model.decision, KnnGraph(images.nodes, images.weights)
    head_outputs = apply_heads(decision, images.embedding, images.principal)
    logits, log_odds = apply_readout(model.readout, neighbors, *head_outputs)
    column = logits.argmax(1)
    margin = torch.minimum(
        1 - images.novelty / decision.max_novelty, 1 - images.magnitude / decision.max_magnitude[column]
    )
    log_odds = torch.minimum(log_odds, NOVELTY_SLOPE * margin + (NOVELTY_SLOPE * margin).relu().square())

    # A labeled image, and any near-duplicate of it, takes the user's label.
    label_norms = (decision.label_principal * decision.label_principal).sum(1)
    label = (label_norms - 2 * images.principal @ decision.label_principal.T).argmin(1)
    is_duplicate = (images.principal - decision.label_principal[label]).square().sum(1) < decision.label_radius[label]
    is_labeled_column = decision.label_columns[label][:, None] == torch.arange(logits.shape[1], device=logits.device)
    logits = logits - 1e3 * (is_duplicate[:, None] & ~is_labeled_column).to(logits.dtype)
    log_odds = torch.where(is_duplicate, MAX_LOG_ODDS, log_odds.clamp(-MAX_LOG_ODDS, MAX_LOG_ODDS))

    conditional, odds = logits.softmax(1), (-log_odds).exp()  # ONNX Runtime's sigmoid is inexact in the tails
    best_class, unseen = conditional[:, :-1].amax(1) / (1 + odds), (conditional[:, -1] + odds) / (1 + odds)
    seen_score = best_class.clamp(min=1e-9).log() - unseen.clamp(min=1e-9).log() + REJECTION_MARGIN
    return logits[:, :-1].softmax(1), seen_score, torch.where(seen_score < 0, unseen, best_class).clamp(max=1)
