"""Limits for images that are unlike every node, and that no cluster of the mixture therefore claims."""

import torch
from torch import Tensor

from ds3l_fast.solvers.closed_form.duplicates import compute_squared_distances
from ds3l_fast.solvers.closed_form.embedding_index import EmbeddingIndex
from ds3l_fast.solvers.closed_form.labeled_set import LabeledSet
from ds3l_fast.solvers.closed_form.model import compute_novelty

NOVELTY_QUANTILE, SUBSAMPLED_NOVELTY_QUANTILE = 0.9, 0.995
MIN_NOVELTY_MARGIN = 1.15  # a limit is at least this multiple of the median, however alike the novelties are
MAGNITUDE_MARGIN = 1.5
MAX_DUPLICATE_DISTANCE = 0.06  # squared, in principal coordinates: about what int8 and a second JPEG compression add


def compute_node_novelty(index: EmbeddingIndex) -> Tensor:
    """Return [nodes]: each node's `compute_novelty`, with the other nodes as the reference."""
    principal, magnitude = index.space.node_principal, index.images.magnitude[index.node_rows]
    novelty = [compute_novelty(principal, magnitude, principal[nodes, None]) for nodes in index.graph.nodes.T]
    return torch.stack(novelty).amin(0)


def compute_max_novelty(index: EmbeddingIndex, node_novelty: Tensor, labeled: LabeledSet, use_pool: bool) -> Tensor:
    """Return the novelty above which an image is rejected. It is higher if some pool images are not nodes."""
    is_subsampled = use_pool and len(node_novelty) < len(index.burst.unique())
    limit = node_novelty.quantile(SUBSAMPLED_NOVELTY_QUANTILE if is_subsampled else NOVELTY_QUANTILE)
    # Labels are more isolated than the pool if it holds few images of their classes.
    typical = torch.maximum(node_novelty.median(), node_novelty[labeled.nodes].median())
    return torch.maximum(limit, MIN_NOVELTY_MARGIN * typical) + 1e-3


def compute_max_magnitude(index: EmbeddingIndex, labeled: LabeledSet, column_count: int) -> Tensor:
    """Return [columns]: well above both the magnitudes of the column's labels and those of most nodes."""
    magnitude = index.images.magnitude
    typical = magnitude[index.node_rows].quantile(0.75).expand(column_count)
    return MAGNITUDE_MARGIN * typical.scatter_reduce(0, labeled.columns, magnitude[labeled.rows], "amax") + 1e-3


def compute_label_radius(labeled: LabeledSet) -> Tensor:
    """Return [labels]: the squared distance within which an image is a duplicate. It excludes other classes."""
    radii = []
    for principal, columns in zip(labeled.principal.split(1024), labeled.columns.split(1024), strict=True):
        distance = compute_squared_distances(principal, labeled.principal)
        radii.append(distance.masked_fill(columns[:, None] == labeled.columns, torch.inf).amin(1) / 2)
    return torch.cat(radii).clamp(1e-5, MAX_DUPLICATE_DISTANCE)
