"""Batched inference of a classifier over a dataset, and OOD scoring of the unlabeled pool."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ds3l_fast.core.timing import measure_phase
from ds3l_fast.core.torch_compat import BatchNorm
from ds3l_fast.data.sampling import OutOfFoldPredictions, sample_indices
from ds3l_fast.data.split import ImageDataset
from ds3l_fast.models.classifier import NeuralClassifier, OpenSetClassifier, OpenSetOutput
from ds3l_fast.ood.graph_score import fit_graph, project_features
from ds3l_fast.ood.label_propagation import MAX_TABLE_CELLS
from ds3l_fast.standalone.errors import Ds3lError

MAX_POOL_NODES = 32_768  # the remaining pool images are scored against the graph, in linear time
MAX_FEATURE_BATCH_SIZE = 4096
CALIBRATION_IMAGE_COUNT, CALIBRATION_BATCH_SIZE = 1280, 128


class PoolScores(NamedTuple):
    model: NeuralClassifier  # with the graph that gave the scores
    probabilities: Tensor  # [pool, classes], from the network
    graph_target: Tensor  # [pool, classes], from label propagation
    seen_score: Tensor  # [pool]
    embedding: Tensor  # [pool, dimensions], of unit length
    out_of_fold: OutOfFoldPredictions  # its rows index the labeled set


def _iterate_batches(model: OpenSetClassifier, images: ImageDataset) -> Iterator[Tensor]:
    feature_batch_size = min(MAX_TABLE_CELLS // len(model.classes), MAX_FEATURE_BATCH_SIZE)
    is_spatial = len(images.shape) > (1 if model.settings.finetune else 2)  # frozen features are [layers, width]
    batch_size = model.batch_size if is_spatial else feature_batch_size
    return (batch.to(model.device) for batch in images.iter_batches(batch_size))


@torch.no_grad()
def iterate_embeddings(classifier: NeuralClassifier, images: ImageDataset) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the probabilities [batch, classes] and the embedding [batch, dimensions] of each batch of `images`."""
    classifier.eval()
    yield from map(classifier.embed_inputs, _iterate_batches(classifier, images))


def predict_probabilities(classifier: NeuralClassifier, images: ImageDataset) -> Tensor:
    """Return the class probabilities [N, classes] of `images`, on the CPU."""
    return torch.cat([probabilities for probabilities, _ in iterate_embeddings(classifier, images)]).cpu()


@torch.no_grad()
def classify_dataset(model: OpenSetClassifier, images: ImageDataset) -> OpenSetOutput:
    """Return the outputs of `model` on the CPU. `images` holds features if `model` has a frozen backbone."""
    batch_outputs = map(model.eval().classify_inputs, _iterate_batches(model, images))
    return OpenSetOutput(*(torch.cat(field).cpu() for field in zip(*batch_outputs, strict=True)))


def compute_graph_embedding(classifier: NeuralClassifier, images: ImageDataset) -> Tensor:
    """Return the unit-length embedding [N, dimensions] of `images` in the space of the graph of `classifier`."""
    projection = classifier.graph.projection
    batches = iterate_embeddings(classifier, images)
    return torch.cat([project_features(projection, embedding).embedding for _, embedding in batches]).cpu()


@torch.no_grad()
def calibrate_batch_norm(classifier: NeuralClassifier, labeled: ImageDataset) -> None:
    """Recompute the BatchNorm statistics of `classifier` on a sample of `labeled`.

    Averaged (EMA) parameters need their own statistics, and unaugmented images match the test distribution.
    """
    layers = classifier.net.train().modules()  # a frozen layer stays in eval mode
    saved_momenta = {norm: norm.momentum for norm in layers if isinstance(norm, BatchNorm) and norm.training}
    classifier.eval()
    if not saved_momenta:
        return
    for norm in saved_momenta:
        norm.reset_running_stats()
    sample = labeled.sample_subset(CALIBRATION_IMAGE_COUNT)
    batch_count = -(-len(sample) // CALIBRATION_BATCH_SIZE)
    for index in range(batch_count):
        for norm in saved_momenta:
            norm.train().momentum = 1 / (index + 1)  # a cumulative average
        classifier.embed_inputs(sample.read_batch(slice(index, None, batch_count)).to(classifier.device))
    for norm, momentum in saved_momenta.items():
        norm.eval().momentum = momentum


@measure_phase("scoring")
@torch.no_grad()
def score_pool(classifier: NeuralClassifier, labeled: ImageDataset, pool: ImageDataset) -> PoolScores:
    """Fit a kNN graph to the embeddings of `labeled` and `pool` under `classifier`, and score `pool` with it.

    Raises:
        Ds3lError: An embedding is not finite.
    """
    num_classes = len(classifier.classes)
    node_rows = sample_indices(len(pool), MAX_POOL_NODES)
    labeled_rows = labeled.select_first_per_class(max(MAX_POOL_NODES // num_classes, 2))
    embeddings = [embedding for _, embedding in iterate_embeddings(classifier, labeled[labeled_rows])]
    probabilities, class_scores = embeddings[0].new_empty(2, len(pool), num_classes)
    for rows, batch_probabilities, embedding in _iterate_rows(classifier, pool, node_rows):
        probabilities[rows] = batch_probabilities
        embeddings.append(embedding)
    features = torch.cat(embeddings)
    if not features.isfinite().all():
        raise Ds3lError(
            "The network's outputs are not finite. "
            f"The learning rate is probably too high: lower lr, which is {classifier.settings.lr}."
        )

    labels = labeled.targets[labeled_rows].to(classifier.device)
    graph, node_scores, out_of_fold = fit_graph(features, labels, num_classes, classifier.graph_options)
    model = classifier.copy_with_graph(graph)
    seen_score = class_scores.new_empty(len(pool))
    pool_embedding = class_scores.new_empty(len(pool), graph.nodes.shape[1])
    class_scores[node_rows], seen_score[node_rows], pool_embedding[node_rows] = node_scores

    remaining_rows = torch.ones(len(pool), dtype=torch.bool).index_fill(0, node_rows, False).nonzero()[:, 0]
    for rows, batch_probabilities, embedding in _iterate_rows(model, pool, remaining_rows):
        probabilities[rows] = batch_probabilities
        class_scores[rows], seen_score[rows], pool_embedding[rows] = model.score_embeddings(embedding)
    class_scores += 1e-20
    graph_target = class_scores.div_(class_scores.sum(1, keepdim=True))
    out_of_fold = OutOfFoldPredictions(labeled_rows[out_of_fold.rows.cpu()], out_of_fold.probabilities.cpu())
    return PoolScores(model, probabilities, graph_target, seen_score, pool_embedding, out_of_fold)


def _iterate_rows(
    classifier: NeuralClassifier, images: ImageDataset, rows: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield each batch of `rows`, with the probabilities and the embedding of those `images`."""
    start = 0
    for probabilities, embedding in iterate_embeddings(classifier, images[rows]):
        yield rows[start : start + len(embedding)], probabilities, embedding
        start += len(embedding)
