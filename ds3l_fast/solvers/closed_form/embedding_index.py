"""The slow half of a fit: a learned metric and a kNN graph for the dataset. A refit with other labels reuses them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ds3l_fast.core.labels import UNLABELED
from ds3l_fast.data.sampling import interleave_classes, space_indices_evenly
from ds3l_fast.ood.knn_graph import KnnGraph, average_neighbors, build_knn_graph, weigh_edges
from ds3l_fast.ood.knn_search import search_knn
from ds3l_fast.solvers.closed_form import model
from ds3l_fast.solvers.closed_form.duplicates import find_duplicates_and_bursts
from ds3l_fast.solvers.closed_form.kernel_ridge import KernelRidge
from ds3l_fast.solvers.closed_form.layer_weights import (
    get_unsupervised_layer_weights,
    learn_layer_weights,
    select_training_indices,
)
from ds3l_fast.solvers.closed_form.model import (
    EmbeddedBatch,
    EmbeddingSpace,
    embed_features,
    embed_principal,
    standardize_layers,
)

MAX_NODES = 8192  # of the pool, and again of the labels. Other images are interpolated from these, in linear time
MAX_SAMPLE_SIZE = 3072  # nodes that determine the means and the principal directions
MIN_DIMENSIONS, MAX_DIMENSIONS = 32, 256  # of the embedding, which has two for each class
EXTRA_PRINCIPAL = 160  # principal directions beyond those dimensions
MIN_LABEL_FRACTION = 0.1  # the labels' weight in the principal directions, however large the pool
MAX_CLASS_WEIGHT = 1.5  # the total node weight of a predicted class, relative to the median class
GRAPH_NEIGHBORS, SMOOTHING_NEIGHBORS, METRIC_NEIGHBORS = 15, 8, 5
METRIC_HOPS = (1, 1, 4)  # one round of whitening for each number of hops
# A direction is scaled by (variance / mean variance + shrinkage) ** -exponent.
WHITENING_SHRINKAGE, WHITENING_EXPONENT = 0.9, 0.8
FLATTENING_EXPONENT = 0.3  # each retained direction is divided by this power of its total variance
DEFAULT_CLASS_COUNT = 10  # assumed if no row has a class. It bounds the sizes of bursts and neighborhoods
CHUNK_SIZE = 2048


class EmbeddingIndex(NamedTuple):
    space: EmbeddingSpace
    images: EmbeddedBatch  # every row
    duplicate_of: Tensor  # [rows]: an earlier row, or -1
    burst: Tensor  # [rows]: the first row of the image's burst
    node_rows: Tensor  # [nodes]: one frame of each node. A node is the mean of a burst
    node_embedding: Tensor  # [nodes, dimensions]
    node_weights: Tensor  # [nodes], at most 1: keeps a dominant class from determining the metric
    graph: KnnGraph  # from node to node
    layer_weights: Tensor  # [layers], summing to 1


@torch.no_grad()
def build_embedding_index(features: Tensor, labels: Tensor, *, use_pool: bool = True, seed: int = 0) -> EmbeddingIndex:
    """Embed the rows of `features` [rows, layers, width]. Without `use_pool`, only rows with `labels` are nodes."""
    generator = torch.Generator().manual_seed(seed)
    num_classes = len(labels[labels >= 0].unique()) or DEFAULT_CLASS_COUNT
    if use_pool:
        duplicate_of, burst = find_duplicates_and_bursts(features, num_classes, generator)
    else:
        duplicate_of, burst = _group_labeled_rows(features, labels, num_classes, generator)
    rows = _select_nodes(labels, burst, use_pool, generator)
    node_labels = labels[rows]
    dimensions = min(max(MIN_DIMENSIONS, 2 * num_classes), MAX_DIMENSIONS)
    mean, deviation, basis, layer_weights = _fit_projection(features, rows, node_labels, dimensions, generator)
    standardized = (standardize_layers(chunk, mean, deviation) for chunk in features.split(CHUNK_SIZE))
    projected = [(layers.flatten(1) @ basis, magnitude) for layers, magnitude in standardized]
    principal, magnitude = (torch.cat(field) for field in zip(*projected, strict=True))

    is_frame = (duplicate_of < 0).float()[:, None]
    sums = torch.zeros(len(labels), basis.shape[1] + 1).index_add(
        0, burst, is_frame * F.pad(principal, (0, 1), value=1)
    )
    node_principal = sums[burst[rows], :-1] / sums[burst[rows], -1:]
    node_weights = _balance_classes(node_principal, node_labels)
    center = node_weights @ node_principal / node_weights.sum()
    # With more neighbors than a class has images, every cluster would be linked to every other.
    max_neighbors = max(int(node_weights.sum()) // (4 * max(num_classes, 3)), 3)
    metric = learn_metric(node_principal - center, node_weights, dimensions, min(METRIC_NEIGHBORS, max_neighbors))
    smoothing_count = min(SMOOTHING_NEIGHBORS, max_neighbors, len(rows) - 1) + 1
    points, smoothed, radius, node_embedding = _embed_nodes(node_principal - center, metric, smoothing_count)
    slots = torch.zeros(smoothing_count)
    space = EmbeddingSpace(mean, deviation, basis, center, metric, node_principal, points, smoothed, radius, slots)
    images = _embed_rows(space, principal, magnitude)
    graph = build_knn_graph(node_embedding, min(GRAPH_NEIGHBORS, max_neighbors))
    return EmbeddingIndex(space, images, duplicate_of, burst, rows, node_embedding, node_weights, graph, layer_weights)


def replace_metric(index: EmbeddingIndex, metric: Tensor) -> EmbeddingIndex:
    """Return `index` with its rows embedded and its graph built in `metric` [principal, dimensions]."""
    centered, smoothing_count = index.space.node_principal - index.space.center, index.images.nodes.shape[1]
    points, smoothed, radius, node_embedding = _embed_nodes(centered, metric, smoothing_count)
    space = index.space._replace(metric=metric, node_points=points, node_smoothed=smoothed, node_radius=radius)
    images = _embed_rows(space, index.images.principal, index.images.magnitude)
    graph = build_knn_graph(node_embedding, index.graph.nodes.shape[1])
    return index._replace(space=space, images=images, node_embedding=node_embedding, graph=graph)


def embed_in_chunks(space: EmbeddingSpace, features: Tensor) -> EmbeddedBatch:
    """Return `embed_features(space, features)`, in bounded memory."""
    return concatenate_batches([embed_features(space, chunk) for chunk in features.split(CHUNK_SIZE)])


def learn_metric(centered: Tensor, weights: Tensor, dimensions: int, neighbor_count: int) -> Tensor:
    """Discriminant analysis without labels: differences between neighbors estimate the within-class scatter.

    Whitening those differences finds better neighbors, so it is repeated. The directions that then vary most are kept.

    Args:
        centered: [nodes, principal] coordinates.
        weights: [nodes] sample weights.
        dimensions: The number of directions to keep.
        neighbor_count: Neighbors per node.

    Returns:
        A [principal, dimensions] projection.
    """
    metric = torch.eye(centered.shape[1])
    for hop_count in METRIC_HOPS:
        graph, smoothed = build_knn_graph(F.normalize(centered @ metric), neighbor_count), centered
        for _ in range(hop_count):
            smoothed = average_neighbors(graph, smoothed)
        metric = compute_whitening(centered - smoothed, weights, WHITENING_EXPONENT)
    total, directions = decompose_scatter(centered @ metric, weights)
    flattened = directions * (total / (total[-1] + 1e-12)).clamp(min=1e-3) ** -FLATTENING_EXPONENT
    return metric @ flattened[:, -dimensions:]


def compute_whitening(residuals: Tensor, weights: Tensor, exponent: float) -> Tensor:
    """Return [principal, principal], which shrinks the directions in which `residuals` [nodes, principal] vary most."""
    variances, directions = decompose_scatter(residuals, weights)
    shrinkage = WHITENING_SHRINKAGE + (len(variances) / weights.sum()) ** 2  # few nodes determine few directions
    return directions * (variances.clamp(min=0) / (variances.mean() + 1e-12) / shrinkage + 1) ** -exponent


def decompose_scatter(rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ascending eigenvalues and the eigenvectors of the weighted scatter matrix of `rows`."""
    values, vectors = torch.linalg.eigh(((rows.T * weights) @ rows).double())  # float32 can fail to converge
    return values.float(), vectors.float()


def _embed_nodes(centered: Tensor, metric: Tensor, neighbor_count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return `node_points`, `node_smoothed`, `node_radius` and `node_embedding` of `centered` [nodes, principal]."""
    points = F.normalize(centered @ metric)
    distance, neighbors = search_knn(points, points, neighbor_count)
    radius = distance[:, -1]
    neighborhoods = weigh_edges(distance, neighbors, radius)
    smoothed = torch.lerp(points, average_neighbors(neighborhoods, points), model.SMOOTHING)
    embedding = F.normalize(torch.lerp(points, average_neighbors(neighborhoods, smoothed), model.SMOOTHING))
    return points, smoothed, radius, embedding


def _embed_rows(space: EmbeddingSpace, principal: Tensor, magnitude: Tensor) -> EmbeddedBatch:
    chunks = zip(principal.split(CHUNK_SIZE), magnitude.split(CHUNK_SIZE), strict=True)
    return concatenate_batches([embed_principal(space, *chunk) for chunk in chunks])


def concatenate_batches(batches: list[EmbeddedBatch]) -> EmbeddedBatch:
    """Return the images of `batches` as one batch."""
    return EmbeddedBatch(*(torch.cat(field) for field in zip(*batches, strict=True)))


def _group_labeled_rows(
    features: Tensor, labels: Tensor, num_classes: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Return `find_duplicates_and_bursts` for the labeled rows, with each unlabeled row in a group of its own."""
    rows = (labels != UNLABELED).nonzero()[:, 0]
    duplicate_of, burst = torch.full_like(labels, -1), torch.arange(len(labels))
    local_duplicate_of, local_burst = find_duplicates_and_bursts(features[rows], num_classes, generator)
    duplicate_of[rows], burst[rows] = rows[local_duplicate_of].where(local_duplicate_of >= 0, -1), rows[local_burst]
    return duplicate_of, burst


def _select_nodes(labels: Tensor, burst: Tensor, use_pool: bool, generator: torch.Generator) -> Tensor:
    """Return one row of each burst that becomes a node, labeled ones first."""
    rows, is_labeled = torch.arange(len(labels)), labels != UNLABELED
    first_labeled = torch.full_like(rows, len(rows)).scatter_reduce(0, burst[is_labeled], rows[is_labeled], "amin")
    labeled = first_labeled[first_labeled < len(rows)]
    labeled = labeled[interleave_classes(labels[labeled])[:MAX_NODES].sort().values]
    pool = rows[(burst == rows) & (first_labeled == len(rows)) & use_pool]
    return torch.cat([labeled, pool[torch.randperm(len(pool), generator=generator)[:MAX_NODES].sort().values]])


def _fit_projection(
    features: Tensor, rows: Tensor, labels: Tensor, dimensions: int, generator: torch.Generator
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return `mean`, `deviation`, `basis` and the layer weights, from the `rows` of `features` and their `labels`."""
    sampled = space_indices_evenly(len(rows), MAX_SAMPLE_SIZE)
    sample = features[rows[sampled]].float()
    mean, variance = sample.mean(0), sample.var(0, correction=0)
    shrinkage = min(0.01 + 10 / (len(sample) + 10), 1)  # toward the mean variance of the channel's layer
    deviation = (torch.lerp(variance, variance.mean(1, keepdim=True), shrinkage) + 1e-12).sqrt()
    labeled = (labels >= 0).nonzero()[:, 0]
    selected = labeled[select_training_indices(labels[labeled])]
    layer_weights = learn_layer_weights(
        standardize_layers(features[rows[selected]], mean, deviation)[0], labels[selected]
    )
    if not len(labeled):
        layer_weights = get_unsupervised_layer_weights(features.shape[1])
    scale = layer_weights.sqrt().repeat_interleave(features.shape[2])
    sample = standardize_layers(sample, mean, deviation)[0].flatten(1) * scale
    is_labeled = labels[sampled] != UNLABELED
    sample[is_labeled] *= max(1.0, MIN_LABEL_FRACTION * len(sample) / max(int(is_labeled.sum()), 1)) ** 0.5
    directions = _compute_principal_directions(sample, dimensions + EXTRA_PRINCIPAL, generator)
    return mean, deviation, scale[:, None] * directions, layer_weights


def _compute_principal_directions(rows: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Return an orthonormal basis [width, at most count] near the leading directions, by subspace iteration."""
    if min(rows.shape) <= count:
        return torch.linalg.qr(rows.T).Q
    coefficients = torch.randn(len(rows), count, generator=generator)
    for _ in range(2):
        coefficients = torch.linalg.qr(rows @ (rows.T @ coefficients)).Q
    return torch.linalg.qr(rows.T @ coefficients).Q


def _balance_classes(principal: Tensor, labels: Tensor) -> Tensor:
    """Return [nodes] weights that cap the total of each class, as a kernel ridge head on `labels` predicts it."""
    if not (is_labeled := labels != UNLABELED).any():
        return torch.ones(len(labels))
    columns = labels[is_labeled].unique(return_inverse=True)[1]
    ridge = KernelRidge(principal[is_labeled], columns, int(columns.max()) + 1)
    predicted = (model.compute_kernel(principal, ridge.centers) @ ridge.solve(torch.ones(len(columns)))).argmax(1)
    sizes = predicted.bincount(minlength=int(columns.max()) + 1) + 1.0
    return (MAX_CLASS_WEIGHT * sizes.quantile(0.5) / sizes).clamp(max=1)[predicted].masked_fill(is_labeled, 1)
