"""Label propagation on a kNN graph, and the interpolation of its scores for new samples."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ds3l_fast.ood.knn_graph import KnnGraph, average_neighbors, compute_edge_strengths

MAX_HOP_COUNT = 100
# These bound the memory of [images, classes] tables when there are thousands of classes.
MAX_TABLE_CELLS = 2**22
CLASS_BLOCK_SIZE = 128


class KnnResult(NamedTuple):
    """The nearest nodes of each image. An image that is itself a node is its own first neighbor."""

    distance: Tensor  # [images, neighbors + 1], ascending
    nodes: Tensor  # [images, neighbors + 1]

    def select_rows(self, index: Tensor | slice) -> "KnnResult":
        return KnnResult(self.distance[index], self.nodes[index])


def propagate_labels(graph: KnnGraph, sources: Tensor, step_count: int, alpha: float = 1.0) -> Tensor:
    """Return [nodes, columns]: the sum of (`alpha` W)^k `sources` for k = 0 to `step_count`, with W from `graph`.

    That is the expected discounted sum of `sources` [nodes, columns] along a random walk from each node.
    """
    scores = sources
    for _ in range(step_count):
        scores = average_neighbors(graph, scores)
        torch.add(sources, scores, alpha=alpha, out=scores)
    return scores


def compute_class_scores(
    neighbors: KnnResult, node_radius: Tensor, labels: Tensor, num_classes: int, alpha: float
) -> Tensor:
    """Return [nodes, num_classes] propagated label scores. If propagation is uniform, each row sums to 1.

    Args:
        neighbors: The neighbors of every node.
        node_radius: [nodes], the distance from each node to its farthest neighbor.
        labels: [L], the labels of the first L nodes. A negative label is ignored.
        num_classes: The number of classes.
        alpha: The discount per hop, in [0, 1).
    """
    node_count, hop_count = len(node_radius), min(math.ceil(3 / (1 - alpha)), MAX_HOP_COUNT)
    strengths = compute_edge_strengths(*neighbors, node_radius)[:, 1:]
    discounted_graph = KnnGraph(neighbors.nodes[:, 1:].contiguous(), alpha * F.normalize(strengths, p=1, eps=1e-30))
    class_total = node_count / num_classes * (1 - alpha) / (1 - alpha**hop_count)
    scores = node_radius.new_empty(node_count, num_classes)
    for start in range(0, num_classes, CLASS_BLOCK_SIZE):
        stop = min(start + CLASS_BLOCK_SIZE, num_classes)
        one_hot = (labels[:, None] == torch.arange(start, stop, device=labels.device)).to(scores)
        sources = F.pad(one_hot * class_total / one_hot.sum(0).clamp(min=1), (0, 0, 0, node_count - len(labels)))
        scores[:, start:stop] = propagate_labels(discounted_graph, sources, hop_count - 1)
    return scores


def interpolate_class_scores(neighbors: KnnResult, node_radius: Tensor, node_scores: Tensor) -> Tensor:
    """Return [images, classes]: the mean of `node_scores` [nodes, classes] over `neighbors`, by edge strength."""

    def interpolate_chunk(chunk: KnnResult) -> Tensor:
        # The 1 in the divisor shrinks the scores toward 0 for an image whose edges are all weak.
        strengths = compute_edge_strengths(*chunk, node_radius)
        return (strengths[..., None] * node_scores[chunk.nodes]).sum(1) / (strengths.sum(1, keepdim=True) + 1)

    if torch.compiler.is_exporting():
        return interpolate_chunk(neighbors)
    scores = node_scores.new_empty(len(neighbors.nodes), node_scores.shape[1])
    chunk_size = min(MAX_TABLE_CELLS // (neighbors.nodes.shape[1] * scores.shape[1]) + 1, 1024)
    for start in range(0, len(scores), chunk_size):
        rows = slice(start, start + chunk_size)
        scores[rows] = interpolate_chunk(neighbors.select_rows(rows))
    return scores
