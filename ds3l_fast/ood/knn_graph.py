"""The weighted k-nearest-neighbor graph by cosine distance, for both solvers."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ds3l_fast.ood.knn_search import search_knn

EDGE_DECAY_EXPONENT = 6  # an edge longer than its target's radius has strength (radius / length) ** this
MIN_RADIUS_RATIO = 1e-3  # bounds radius / length in `weigh_edges`, so that a row's sum is positive


class KnnGraph(NamedTuple):
    nodes: Tensor  # [images, neighbors], nearest first
    weights: Tensor  # [images, neighbors], each row summing to at most 1


def compute_edge_strengths(distance: Tensor, nodes: Tensor, node_radius: Tensor, min_ratio: float = 0.0) -> Tensor:
    """Return [images, neighbors]: 1 for a mutual edge and less for any other, which keeps clusters apart.

    Args:
        distance: [images, neighbors], the length of each edge.
        nodes: [images, neighbors], its target.
        node_radius: [nodes], the distance from each node to the farthest of its own neighbors.
        min_ratio: A lower bound on radius / length.
    """
    return (node_radius[nodes] / distance).clamp(min=min_ratio, max=1.0) ** EDGE_DECAY_EXPONENT


def weigh_edges(distance: Tensor, nodes: Tensor, node_radius: Tensor) -> KnnGraph:
    """Return the graph whose weights are `compute_edge_strengths(distance, nodes, node_radius)`, normalized by row."""
    strength = compute_edge_strengths(distance, nodes, node_radius, MIN_RADIUS_RATIO)
    return KnnGraph(nodes, strength / strength.sum(1, keepdim=True))


def build_knn_graph(points: Tensor, neighbor_count: int) -> KnnGraph:
    """Link each of the unit-length `points` [N, D] to `neighbor_count` others. A single point links to itself."""
    distance, nodes = search_knn(points, points, min(neighbor_count + 1, len(points)))
    others = slice(1 if len(points) > 1 else 0, None)
    return weigh_edges(distance[:, others], nodes[:, others].contiguous(), distance[:, -1])


def average_neighbors(graph: KnnGraph, values: Tensor) -> Tensor:
    """Return [images, columns]: the sum of `values` [nodes, columns] over each image's neighbors, by their weights."""
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return (graph.weights[..., None] * values[graph.nodes]).sum(1)
    return F.embedding_bag(graph.nodes, values.contiguous(), mode="sum", per_sample_weights=graph.weights)
