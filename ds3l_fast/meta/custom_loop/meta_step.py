"""The public meta-step. `meta.meta_gradient` derives the formula that it uses."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ds3l_fast.core.torch_compat import pytree, unwrap_compiled
from ds3l_fast.meta.custom_loop.forward_pass import Gradients, InnerLoss, compute_gradients, copy_saved_parameters
from ds3l_fast.meta.custom_loop.optimizer_jacobian import OptimizerStep, check_optimizer
from ds3l_fast.meta.custom_loop.pass_selection import PassSelector
from ds3l_fast.standalone.errors import InputError


class MetaStepResult(NamedTuple):
    """The detached results of one `MetaStep` call.

    Attributes:
        inner_loss: [], `mean(weights * losses)` before the optimizer step.
        outer_loss: [], the outer loss after it.
        weights: [N], the weight of each inner example.
        weight_gradient: [N], the derivative of `outer_loss` with respect to each weight.
    """

    inner_loss: Tensor
    outer_loss: Tensor
    weights: Tensor
    weight_gradient: Tensor


class MetaStep:
    """One optimizer step on weighted examples, and the gradient of a loss after that step for the weights.

    Under Adam and AdamW the second moment, after it has included this step's gradient, is held constant: the
    derivative passes through the first moment only.

    Args:
        model: Any module, called as `model(inputs)`, or its `DistributedDataParallel` wrapper.
        optimizer: A `torch.optim.SGD`, `Adam` or `AdamW`, with any parameter groups and scheduler.
        inner_loss: `inner_loss(outputs, *targets)` returns one loss per example, [N].
        outer_loss: `outer_loss(outputs, *targets)` returns a scalar.
        compile: Compile the model's passes with `torch.compile` on the first call.
        cuda_graph: On a CUDA device, replay each of the model's passes as a CUDA graph.

    Raises:
        InputError: `optimizer` has another type, or `model` contains a `SyncBatchNorm`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        inner_loss: Callable[..., Tensor],
        outer_loss: Callable[..., Tensor],
        compile: bool = False,
        cuda_graph: bool = False,
    ) -> None:
        check_optimizer(optimizer)
        model = unwrap_compiled(model)
        self._process_group: Any = None
        if isinstance(model, DistributedDataParallel):
            model, self._process_group = unwrap_compiled(model.module), model.process_group
        for name, layer in model.named_modules():
            if isinstance(layer, nn.SyncBatchNorm):
                raise InputError(f"model.{name} is a SyncBatchNorm, which has no second derivative. Use BatchNorm.")
        self._module, self._optimizer = model, optimizer
        self._inner_loss, self._outer_loss = inner_loss, outer_loss
        self._passes = PassSelector(model, compile, cuda_graph)

    @property
    def dropped(self) -> dict[str, str]:
        """The reason for each disabled optimization, by name: "forward_mode", "compile" or "cuda_graph"."""
        return dict(self._passes.dropped)

    @torch.enable_grad()
    def __call__(
        self,
        inner_batch: Sequence[Any],
        outer_batch: Sequence[Any],
        compute_weights: Callable[[Any, Tensor], Tensor],
    ) -> MetaStepResult:
        """Add the weighted loss's gradient to `.grad`, step the optimizer, and backpropagate into the weights.

        Only the inner batch updates the model's buffers, such as BatchNorm's running statistics.

        Args:
            inner_batch: `(inputs, *targets)`. `inputs` is a tensor or a nest of tensors, and gets no gradient.
            outer_batch: `(inputs, *targets)`, evaluated at the updated parameters.
            compute_weights: `compute_weights(outputs, losses)` returns the weights [N] from detached arguments.

        Returns:
            The losses, the weights and their gradient.

        Raises:
            InputError: A batch, a loss or the weights have the wrong shape, or autocast uses float16.
        """
        (inner_inputs, inner_targets), (outer_inputs, outer_targets) = (
            _split_batch("inner_batch", inner_batch),
            _split_batch("outer_batch", outer_batch),
        )
        parameters = self._list_parameters()
        _check_autocast(parameters[0].device)
        forward = self._passes.run_inner_forward(inner_inputs, parameters)
        with copy_saved_parameters(parameters):
            losses = self._inner_loss(forward.outputs, *inner_targets)
            if not isinstance(losses, Tensor) or losses.ndim != 1:
                raise InputError(
                    f"inner_loss must return one loss per example, [N], got {_describe_value(losses)}. "
                    "Pass reduction='none' to a torch loss."
                )
            weights = compute_weights(_detach_tensors(forward.outputs), losses.detach())
            _check_shape("compute_weights", weights, losses.shape)
            weighted_loss = InnerLoss(forward, losses, weights, parameters)
            gradients = weighted_loss.compute_parameter_gradients()
        _accumulate_gradients(parameters, self._average_over_ranks(gradients, parameters))
        del gradients
        step = OptimizerStep(self._optimizer)
        torch.clear_autocast_cache()  # it holds casts of the previous parameters
        outer_loss, directions = self._compute_outer_gradients(outer_inputs, outer_targets, parameters)
        for index, parameter in enumerate(parameters):  # in place, so that one list is in memory
            directions[index] = step.multiply_by_jacobian(parameter, directions[index])
        weight_gradient = weighted_loss.compute_weight_gradient(directions)
        if weights.requires_grad:
            with torch.autocast(weights.device.type, enabled=False):
                weights.backward(weight_gradient.to(weights.dtype))
        return MetaStepResult(weighted_loss.value.detach(), outer_loss, weights.detach(), weight_gradient)

    def _list_parameters(self) -> list[Tensor]:
        """A loss may read optimized parameters that are outside the model."""
        optimized = (parameter for group in self._optimizer.param_groups for parameter in group["params"])
        candidates = dict.fromkeys([*self._module.parameters(), *optimized])
        if not (parameters := [parameter for parameter in candidates if parameter.requires_grad]):
            raise InputError("model has no parameter with requires_grad=True.")
        return parameters

    def _compute_outer_gradients(
        self, inputs: Any, targets: list[Any], parameters: list[Tensor]
    ) -> tuple[Tensor, Gradients]:
        with self._passes.run_outer_forward(inputs, parameters) as forward:
            loss = self._outer_loss(forward.outputs, *targets)
            _check_shape("outer_loss", loss, torch.Size())
            gradients = compute_gradients(forward, loss, parameters)[0]
        return loss.detach(), self._average_over_ranks(gradients, parameters)

    def _average_over_ranks(self, gradients: Gradients, parameters: list[Tensor]) -> Gradients:
        """Replaces DistributedDataParallel's reduction, which only `backward()` triggers."""
        if self._process_group is None:
            return gradients
        pairs = list(zip(gradients, parameters, strict=True))
        parts = [(torch.zeros_like(parameter) if grad is None else grad).flatten() for grad, parameter in pairs]
        flat = torch.cat([*parts, parts[0].new_tensor([grad is not None for grad in gradients])])
        dist.all_reduce(flat.div_(dist.get_world_size(self._process_group)), group=self._process_group)
        *means, is_used = flat.split([*map(len, parts), len(parts)])
        return [
            mean.view(parameter.shape).to(parameter.dtype) if has_gradient else None
            for mean, parameter, has_gradient in zip(means, parameters, is_used.tolist(), strict=True)
        ]


@torch.no_grad()
def _accumulate_gradients(parameters: list[Tensor], gradients: Gradients) -> None:
    for parameter, gradient in zip(parameters, gradients, strict=True):
        if gradient is not None and parameter.grad is not None:
            parameter.grad.add_(gradient)
        elif gradient is not None:  # fused optimizers require the parameter's strides
            parameter.grad = torch.empty_like(parameter).copy_(gradient)


def _split_batch(name: str, batch: Sequence[Any]) -> tuple[Any, list[Any]]:
    if not isinstance(batch, (tuple, list)) or not batch:
        raise InputError(f"{name} must be a tuple (inputs, *targets), got {_describe_value(batch)}.")
    return _detach_tensors(batch[0]), list(batch[1:])


def _detach_tensors(nest: Any) -> Any:
    return pytree.tree_map_only(Tensor, Tensor.detach, nest)


def _check_autocast(device: torch.device) -> None:
    if torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type) == torch.float16:
        raise InputError("The meta-gradient underflows under autocast's dtype=torch.float16. Use torch.bfloat16.")


def _check_shape(function_name: str, value: Any, expected: torch.Size) -> None:
    if not isinstance(value, Tensor) or value.shape != expected:
        raise InputError(
            f"{function_name} must return a tensor of shape {list(expected)}, got {_describe_value(value)}."
        )


def _describe_value(value: Any) -> str:
    return f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
