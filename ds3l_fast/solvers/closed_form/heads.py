"""The DS3L head (the inner problem), and the weighting network that is learned through it (the outer problem)."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ds3l_fast.solvers.closed_form.labeled_set import LabeledSet
from ds3l_fast.solvers.closed_form.layer_weights import RmsNormalizedOptimizer
from ds3l_fast.solvers.closed_form.mixture import ABSENT_LOGIT, DiscriminantHead, solve_discriminant, weigh_labels

LABEL_NOISE = 0.03  # keeps a wrong held-out label from dominating the outer loss
LOGIT_ADJUSTMENT = 0.5  # the exponent of the label counts that the kernel head is divided by
WEIGHT_NET_STEPS, WEIGHT_NET_STEP_SIZE, WEIGHT_NET_PRIOR = 6, 0.5, 0.2


class InnerProblem(NamedTuple):
    """What the DS3L head is fitted to, except for the pool's learned weights."""

    labeled: LabeledSet
    nodes: Tensor  # [nodes, dimensions]
    node_weights: Tensor  # [nodes]: the class balancing of the embedding index, and 0 for a labeled node
    pseudo_labels: Tensor  # [nodes, columns]
    seen_log_odds: Tensor  # [nodes]


class SigmoidWeightNet(NamedTuple):
    """The weighting network. A single image's meta-gradient is mostly noise, so it has only two parameters."""

    log_slope: Tensor
    offset: Tensor

    def __call__(self, seen_log_odds: Tensor) -> Tensor:
        return torch.sigmoid(self.log_slope.exp() * seen_log_odds + self.offset)


def solve_pool_head(problem: InnerProblem, weights: Tensor) -> DiscriminantHead:
    """Solve the inner problem: discriminant analysis of the labels, and of the nodes with these `weights` [nodes]."""
    labeled, column_count = problem.labeled, problem.pseudo_labels.shape[1]
    sample_size = float(problem.node_weights.sum() + labeled.weights.sum())
    points = torch.cat([problem.nodes, labeled.embedding])
    targets = torch.cat([problem.pseudo_labels, F.one_hot(labeled.columns, column_count).float()])
    weights = torch.cat([weights * problem.node_weights, weigh_labels(labeled, sample_size, column_count)])
    weighted = points * weights[:, None]
    return solve_discriminant(weighted.T @ points, targets.T @ weighted, weights @ targets, sample_size)


def compute_kernel_bias(labeled: LabeledSet, column_count: int) -> Tensor:
    """Return [columns] logits that remove the labels' own class frequencies from the kernel head."""
    counts = labeled.count_labels(column_count)
    return torch.where(counts > 0, -LOGIT_ADJUSTMENT * counts.log(), ABSENT_LOGIT)


def compute_outer_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the summed cross-entropy of held-out `labels`, a few of which may be wrong. Large classes weigh less."""
    balance = labels.bincount()[labels].float().rsqrt()
    correct = logits.softmax(1).gather(1, labels[:, None])[:, 0]
    return -(balance / balance.mean()) @ ((1 - LABEL_NOISE) * correct + LABEL_NOISE / logits.shape[1]).log()


def learn_weight_net(folds: list[tuple[InnerProblem, LabeledSet]]) -> SigmoidWeightNet:
    """Minimize the outer loss on the held-out labels of `folds`, differentiating through each fold's inner solution.

    Initially, an image's weight is its probability of being seen.
    """
    parameters = torch.zeros(2, requires_grad=True)
    optimizer = RmsNormalizedOptimizer([parameters], WEIGHT_NET_STEP_SIZE)
    with torch.enable_grad():
        for _ in range(WEIGHT_NET_STEPS if folds else 0):
            weight_net = SigmoidWeightNet(*parameters)
            logits = [
                solve_pool_head(problem, weight_net(problem.seen_log_odds))(held_out.embedding)
                for problem, held_out in folds
            ]
            loss = compute_outer_loss(torch.cat(logits), torch.cat([held_out.columns for _, held_out in folds]))
            optimizer.step(loss + WEIGHT_NET_PRIOR * parameters.square().sum() / 2)
    return SigmoidWeightNet(*parameters.detach())
