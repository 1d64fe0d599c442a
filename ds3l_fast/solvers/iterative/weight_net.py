"""The weighting network w(x; alpha), and its update from a meta-gradient."""

import torch
from torch import Tensor, nn

from ds3l_fast.core.settings import Settings
from ds3l_fast.meta.functional_module import FlatParameterLayout
from ds3l_fast.meta.optimizers import OptimizerState, apply_adam
from ds3l_fast.solvers.iterative.batches import WeightInputs
from ds3l_fast.standalone.errors import InputError, summarize_error

# Weights are divided by max(their mean, this value), so that they can all approach 0 if the pool is useless.
MIN_MEAN_WEIGHT = 0.1
STEP_INPUTS = ("softmax", "loss")  # the values of `gate_input` that are unknown until an image is sampled


class WeightNet:
    """The caller's module, or a sigmoid of a linear function or of a network with one hidden layer.

    Its parameters are passed to each call as the flat vector `alpha`, which starts at `initial_parameters`.

    Args:
        settings: Provides the `gate_*` settings.
        num_classes: The number of labeled classes.
        module: Maps inputs [N, input size] to non-negative weights [N] or [N, 1]. It must be on the training device.
        embedding_size: The input size if gate_input="embedding", and otherwise 0.

    Raises:
        InputError: `module` has no trainable parameter, or does not return such weights.
    """

    def __init__(
        self, settings: Settings, num_classes: int, module: nn.Module | None = None, embedding_size: int = 0
    ) -> None:
        self.settings, self.embedding_size, self._is_custom = settings, embedding_size, module is not None
        input_size = num_classes if settings.gate_input == "softmax" else embedding_size or 1
        parameters: dict[str, Tensor]
        if module is not None:
            self._module = module.eval()
            parameters = {name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad}
        elif hidden_size := settings.gate_hidden:
            self._module = nn.Sequential(nn.Linear(input_size, hidden_size), nn.ReLU(), nn.Linear(hidden_size, 1))
            parameters = dict(self._module.named_parameters())
        else:
            self._module = nn.Sequential(nn.Linear(input_size, 1))
            # A high loss starts with a low weight. No direction of the embedding is preferred.
            slope = {"loss": -settings.gate_slope, "embedding": 0.0}.get(settings.gate_input, settings.gate_slope)
            parameters = {
                "0.weight": torch.full((1, input_size), slope),
                "0.bias": torch.full((1,), settings.gate_bias),
            }
        tensors = (*self._module.named_parameters(), *self._module.named_buffers())
        self._constants = {n: t.detach() for n, t in tensors if n not in parameters and t.is_floating_point()}
        self._layout = FlatParameterLayout(parameters)
        self.initial_parameters = self._layout.flatten(parameters).detach()
        if self._is_custom:
            self._check_module(input_size)

    def __call__(
        self, alpha: Tensor, probabilities: Tensor, seen_score: Tensor, features: Tensor | None = None
    ) -> Tensor:
        """Return w [N] from `probabilities` [N, C], `seen_score` [N] or `features` [N, any], by `gate_input`."""
        sign = -1 if self.settings.gate_input == "negated-graph" else 1
        inputs = probabilities if self.settings.gate_input == "softmax" else sign * seen_score[:, None]
        if features is not None and self.settings.gate_input in ("loss", "embedding"):
            inputs = features
        outputs = self._call_module(alpha, inputs)
        return outputs.reshape(-1).clamp(min=0) if self._is_custom else outputs[:, 0].sigmoid()

    def attach_losses(self, inputs: WeightInputs, losses: Tensor) -> WeightInputs:
        return inputs._replace(features=losses[:, None])

    def compute_batch_weights(self, alpha: Tensor, logits: Tensor, inputs: WeightInputs) -> tuple[Tensor, Tensor]:
        """Return the loss weights [N], which include importance correction and normalization, and w [N] itself."""
        if self.settings.weights == "learned":
            raw_weights = self(alpha, logits.softmax(1), inputs.seen_score, inputs.features)
        else:
            raw_weights = inputs.fixed_weight
        weights = raw_weights * inputs.importance
        if self.settings.gate_normalise:
            weights = weights / weights.mean().clamp(min=MIN_MEAN_WEIGHT)
        return weights, raw_weights

    def update_parameters(
        self, state: OptimizerState, logits: Tensor, inputs: WeightInputs, meta_grad: Tensor
    ) -> OptimizerState:
        """Return `state` after one Adam step, given the gradient `meta_grad` [N] with respect to the loss weights."""
        if self.settings.gate_normalise:  # to unit RMS. Dividing by the maximum first keeps the squares in range
            meta_grad = meta_grad / meta_grad.abs().max().clamp(min=1e-30)
            meta_grad = meta_grad / meta_grad.square().mean().sqrt().clamp(min=1e-30)
        alpha = state.theta.detach().requires_grad_()
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(self.compute_batch_weights(alpha, logits, inputs)[0], alpha, meta_grad)
        return apply_adam(state, gradient, self.settings.gate_lr, beta=0.9, weight_decay=0.0)[0]

    def _call_module(self, alpha: Tensor, inputs: Tensor) -> Tensor:
        constants = {name: tensor.to(alpha.dtype) for name, tensor in self._constants.items()}
        return torch.func.functional_call(self._module, self._layout.unflatten(alpha) | constants, inputs)

    def _check_module(self, input_size: int) -> None:
        alpha, gate_input = self.initial_parameters, self.settings.gate_input
        if not len(alpha):
            raise InputError("weight_net has no parameter with requires_grad=True.")
        inputs = 3 * torch.randn(64, input_size, generator=torch.Generator().manual_seed(0)).to(alpha)
        inputs = {"softmax": inputs.softmax(1), "loss": inputs.abs()}.get(gate_input, inputs)
        requirement = f"With gate_input={gate_input!r}, weight_net must map [N, {input_size}] to [N] or [N, 1]"
        try:
            weights = self._call_module(alpha, inputs)
            shape = list(weights.shape)
        except Exception as error:  # a third-party module can raise any type
            raise InputError(f"{requirement}: {summarize_error(error)}") from error
        if shape not in ([len(inputs)], [len(inputs), 1]):
            raise InputError(f"{requirement}, got {shape} for N={len(inputs)}.")
        if not (weights >= 0).all():
            raise InputError(f"weight_net must return non-negative weights, got {weights.min():.3g}. Add a sigmoid.")
