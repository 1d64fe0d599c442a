"""Exact k-nearest-neighbor search by cosine distance."""

import torch
import torch.nn.functional as F
from torch import Tensor

QUERY_CHUNK_SIZE = 256
TOP_K_BLOCK_SIZE = 32


def search_knn(queries: Tensor, nodes: Tensor, neighbor_count: int) -> tuple[Tensor, Tensor]:
    """Find the `neighbor_count` nearest `nodes` [M, D] of each of `queries` [N, D]. All rows have unit length.

    Returns:
        The cosine distances and the node indices, both [N, neighbor_count] and nearest first.
    """
    if torch.compiler.is_exporting():
        similarity, indices = (queries @ nodes.T).topk(neighbor_count)
    else:
        chunks = queries.split(QUERY_CHUNK_SIZE)
        results = [select_top_k(compute_similarities(chunk, nodes), neighbor_count) for chunk in chunks]
        similarity, indices = (torch.cat(field) for field in zip(*results, strict=True))
    return (1 - similarity).clamp(min=1e-5), indices


def compute_similarities(queries: Tensor, nodes: Tensor) -> Tensor:
    """Return `queries @ nodes.T`, [N, M]. On AMD CPUs, torch's convolution is twice as fast as its matmul."""
    if not queries.is_cpu:
        return queries @ nodes.T
    return F.conv2d(queries[None, :, None].permute(0, 3, 1, 2), nodes[..., None, None])[0, :, :, 0].T


def select_top_k(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return `values.topk(k)` for `values` [N, M], several times faster if M is large.

    The columns are partitioned into strided blocks, and only the `k` blocks with the largest maxima are searched.
    """
    block_count = values.shape[1] // TOP_K_BLOCK_SIZE
    if block_count < 4 * k:
        return values.topk(k)
    blocked_width = block_count * TOP_K_BLOCK_SIZE
    block_maxima = values[:, :blocked_width].unflatten(1, (TOP_K_BLOCK_SIZE, block_count)).amax(1)
    top_blocks = block_maxima.topk(k, sorted=False).indices
    members = (top_blocks[..., None] + torch.arange(0, blocked_width, block_count, device=values.device)).flatten(1)
    remainder = torch.arange(blocked_width, values.shape[1], device=values.device).expand(len(values), -1)
    candidates = torch.cat([members, remainder], 1)
    top_values, candidate_indices = values.gather(1, candidates).topk(k)
    return top_values, candidates.gather(1, candidate_indices)
