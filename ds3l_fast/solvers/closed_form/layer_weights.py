"""Learns the weight of each layer of the backbone's multi-layer features, by bilevel optimization.

The inner problem is a ridge head on the weighted layers. Its leave-one-out predictions have a closed form, so the
outer loss on held-out labels and its gradient are exact.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ds3l_fast.data.sampling import interleave_classes

MAX_LABEL_COUNT = 400  # each step inverts a matrix of this size
STEP_COUNT, STEP_SIZE = 20, 0.25
RIDGE = 0.3
SHALLOW_FRACTION = 0.75  # of the layers, rounded down: in a transformer, those before the last block
DEPTH_PRIOR = 1.0  # the prior log weight of the last layer, relative to the first
PRIOR_STRENGTH = 0.15  # in labels


class RmsNormalizedOptimizer:
    """Adam without momentum, for a few scalars. Constructing a `torch.optim` optimizer would import TorchDynamo."""

    def __init__(self, parameters: list[Tensor], step_size: float) -> None:
        self._parameters, self._step_size = parameters, step_size
        self._square_sums, self._step_count = [0.0] * len(parameters), 0

    def step(self, loss: Tensor) -> None:
        """Update the parameters in place along the gradient of the scalar `loss`."""
        self._step_count += 1
        for index, gradient in enumerate(torch.autograd.grad(loss, self._parameters)):
            self._square_sums[index] += float(gradient.square().mean())
            rms = (self._square_sums[index] / self._step_count) ** 0.5
            self._parameters[index].data -= self._step_size * gradient / (rms + 1e-6)


def select_training_indices(labels: Tensor) -> Tensor:
    """Return up to MAX_LABEL_COUNT class-balanced indices into `labels` [N], from a subset of very many classes."""
    classes, counts = labels.unique(return_counts=True)
    classes = classes[counts > 1][: MAX_LABEL_COUNT // 5]
    order = interleave_classes(labels)
    return order[torch.isin(labels[order], classes)][:MAX_LABEL_COUNT]


def learn_layer_weights(features: Tensor, labels: Tensor) -> Tensor:
    """Return [layers] weights, summing to 1, of each layer's cosine in the similarity between two images.

    Args:
        features: [N, layers, width], of unit length along the last dimension.
        labels: [N] class indices.
    """
    prior = torch.linspace(0, DEPTH_PRIOR, features.shape[1])
    classes, labels, counts = labels.unique(return_inverse=True, return_counts=True)
    if len(prior) == 1 or len(classes) < 2:
        return prior.softmax(0)
    with torch.inference_mode(False), torch.enable_grad():
        labels, prior, sample_weights = labels.clone(), prior.clone(), (counts.min() / counts[labels]).sqrt()
        similarities = torch.einsum("ipw,jpw->pij", features, features)
        targets, ridge = F.one_hot(labels).float(), RIDGE * torch.eye(len(labels))
        shift, log_scale = torch.zeros(len(prior), requires_grad=True), torch.tensor(2.2, requires_grad=True)
        optimizer = RmsNormalizedOptimizer([shift, log_scale], STEP_SIZE)
        for _ in range(STEP_COUNT):
            kernel = torch.tensordot((prior + shift).softmax(0), similarities, 1) + 1  # the 1 is the head's bias
            inverse = torch.linalg.inv(kernel + ridge)
            leave_one_out = targets - inverse @ targets / inverse.diagonal()[:, None]
            outer_loss = sample_weights @ F.cross_entropy(log_scale.exp() * leave_one_out, labels, reduction="none")
            optimizer.step(outer_loss + PRIOR_STRENGTH * shift.square().sum() / 2)
    return _suppress_shallow_layers((prior + shift.detach()).softmax(0))


def get_unsupervised_layer_weights(layer_count: int) -> Tensor:
    """Return [layers] weights for a pool with no labeled class, which may show textures or objects.

    Half of the total is the prior's. The other half is on the first deep layer: in a transformer, the class token.
    """
    first_deep_layer = torch.eye(layer_count)[int(SHALLOW_FRACTION * layer_count)]
    return (torch.linspace(0, DEPTH_PRIOR, layer_count).softmax(0) + first_deep_layer) / 2


def _suppress_shallow_layers(weights: Tensor) -> Tensor:
    """Interpolate the shallow layers' `weights` to 0 as the deep layers' total goes from 0.5 to 0.75.

    On photos of objects a head can ignore the shallow layers, but a kNN graph would link images by their backgrounds.
    """
    is_deep = torch.arange(len(weights)) >= int(SHALLOW_FRACTION * len(weights))
    deep_only = F.normalize(weights.square() * is_deep, p=1, dim=0)
    return torch.lerp(weights, deep_only, (4 * weights[is_deep].sum() - 2).clamp(0, 1))
