"""A small network that turns a fit's evidence into calibrated decisions. It never sees an image or its features.

It passes messages on the table of clusters by classes, so it can weigh what no single score shows: that a large
cluster has no label, that a class's labels are atypical, or that no cluster is assigned to a new class. It is
equivariant to the order of the classes. Its weights are the same for every dataset, and
`bench/studies/open_set/train_decision_network.py` fits them to simulated tasks.
"""

from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from ds3l_fast.solvers.closed_form.evidence import Evidence
from ds3l_fast.solvers.closed_form.mixture import ABSENT_LOGIT
from ds3l_fast.solvers.closed_form.model import Readout

WEIGHTS_PATH = Path(__file__).with_suffix(".safetensors")
BLOCK_COUNT = 2
MAX_DEVIATIONS = 5.0  # standardized inputs are clamped to this, so that the network does not extrapolate


@cache
def load_network_weights() -> dict[str, Tensor]:
    return load_file(WEIGHTS_PATH)


def compute_readout(weights: dict[str, Tensor], evidence: Evidence) -> Readout:
    """Run the network with `weights` on `evidence`, up to the layers that depend on the image to classify."""

    def apply_layer(name: str, *inputs: Tensor) -> Tensor:
        return F.linear(torch.cat(inputs, -1), weights[f"{name}.weight"], weights[f"{name}.bias"])

    def standardize_inputs(name: str, values: Tensor) -> Tensor:
        return ((values - weights[f"{name}.mean"]) / weights[f"{name}.std"]).clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS)

    clusters, has_labels = evidence.node_clusters, evidence.has_labels
    classes = (has_labels.cumsum(0) - 1)[evidence.node_columns]
    nodes = standardize_inputs("node", evidence.node_statistics)
    pairs = apply_layer("pair", standardize_inputs("pair", evidence.pair_statistics[:, has_labels]))
    cluster_count, class_count = pairs.shape[:2]

    # Each pair learns how its cluster's nodes score, and how its class's nodes and held-out labels score.
    summaries = apply_layer("summary", nodes).relu()
    by_cluster = _average_groups(summaries, evidence.pool_weights, clusters, cluster_count)
    by_class = []
    for node_weights in evidence.pool_weights, evidence.label_weights:
        overall = node_weights @ summaries / (node_weights.sum() + 0.5)
        by_class += [_average_groups(summaries, node_weights, classes, class_count), overall.expand(class_count, -1)]
    pairs = pairs + apply_layer("cluster", by_cluster)[:, None] + apply_layer("class", *by_class)

    sizes = F.normalize(clusters.bincount(evidence.pool_weights + 1e-3), p=1, dim=0)
    for block in range(BLOCK_COUNT):
        active = pairs.relu()
        best_class = active.amax(1)
        overall = (sizes @ best_class).expand(class_count, -1)
        hidden = apply_layer(f"{block}.pair", pairs, torch.tensordot(evidence.adjacency, active, 1))
        hidden = hidden + apply_layer(f"{block}.cluster", best_class)[:, None]
        hidden = hidden + apply_layer(f"{block}.class", active.amax(0), torch.tensordot(sizes, active, 1), overall)
        pairs = pairs + apply_layer(f"{block}.output", hidden.relu())

    cluster_logits = torch.full((cluster_count, len(has_labels)), ABSENT_LOGIT)
    cluster_logits[:, has_labels] = 2 * apply_layer("logit", pairs)[..., 0]
    return Readout(
        node_clusters=clusters,
        cluster_logits=cluster_logits,
        node_state=apply_layer("state", nodes, pairs.flatten(0, 1).index_select(0, clusters * class_count + classes)),
        image_weight=weights["image.weight"],
        hidden_weight=weights["hidden.weight"],
        hidden_bias=weights["hidden.bias"],
        output_weight=weights["output.weight"],
        output_bias=weights["output.bias"],
    )


def _average_groups(values: Tensor, weights: Tensor, groups: Tensor, group_count: int) -> Tensor:
    """Return [groups, width]: the weighted means of `values` [nodes, width], shrunk toward 0 in a small group."""
    weights = weights / (groups.bincount(weights, group_count) + 0.5)[groups]
    return torch.zeros(group_count, values.shape[1]).index_add(0, groups, weights[:, None] * values)
