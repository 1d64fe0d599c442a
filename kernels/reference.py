"""PyTorch reference implementations of the kernels. On a CPU, Inductor compiles these into vectorized code."""

import torch
from torch import Tensor

LOSS_KINDS = ("squared", "kl", "masked")


def weighted_loss(
    logits: Tensor, target: Tensor, weights: Tensor, kind: str, threshold: Tensor, smoothing: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the weighted losses [N], and their logit gradients [N, C] without and with the weights.

    Args:
        logits: [N, C].
        target: [N, C], class probabilities.
        weights: [N]. Its dtype is that of the computation and the results.
        kind: "squared" (mean squared error of the softmax), "kl", or "masked" (thresholded cross-entropy).
        threshold: [], the minimum target confidence of the "masked" loss.
        smoothing: The label smoothing of the "masked" loss.
    """
    num_classes = logits.shape[1]
    log_p = logits.to(weights.dtype).log_softmax(1)
    p, target = log_p.exp(), target.to(weights.dtype)
    if kind == "squared":
        error = p - target
        loss = error.square().mean(1)
        grad = 2 / num_classes * p * (error - (p * error).sum(1, keepdim=True))
    elif kind == "kl":
        loss = (torch.xlogy(target, target) - target * log_p).sum(1)
        grad = p - target
    else:
        confidence, label = target.max(1, keepdim=True)
        one_hot = (torch.arange(num_classes, device=p.device) == label).to(p.dtype)
        smoothed_target = (confidence >= threshold) * (one_hot * (1 - smoothing) + smoothing / num_classes)
        loss = -(smoothed_target * log_p).sum(1)
        grad = (confidence >= threshold) * p - smoothed_target
    return weights * loss, grad, weights[:, None] * grad


def weight_backward(logit_grad: Tensor, tangent: Tensor, scale: Tensor) -> Tensor:
    """Return `scale` [] times the row-wise inner products of `logit_grad` and `tangent` [N, C], in `scale`'s dtype."""
    return scale * (logit_grad.to(scale.dtype) * tangent.to(scale.dtype)).sum(1)
