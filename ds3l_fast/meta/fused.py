"""The reference engine's step without a double backward, as a sequence of traced and compiled graphs.

One JVP gives the meta-gradient (see `meta_gradient`). The outer batch is the next step's supervised batch, so the
outer gradient is cached and reused as that step's supervised gradient. A separate outer batch costs one more pass.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ds3l_fast.core.distributed import SINGLE_PROCESS, DistributedContext
from ds3l_fast.kernels import ops, reference
from ds3l_fast.meta import optimizers
from ds3l_fast.meta.inputs import ModelInput, ScheduleValues, StepFlags, StepInput, TensorTree
from ds3l_fast.meta.meta_gradient import FusedMetaGradient
from ds3l_fast.meta.objective import Objective
from ds3l_fast.meta.optimizers import OptimizerJacobian, OptimizerState
from ds3l_fast.meta.passes import TracedPasses
from ds3l_fast.meta.state import (
    UNLABELED_METRIC_COUNT,
    StepOutput,
    TrainingState,
    commit_state,
    stack_unlabeled_metrics,
)
from ds3l_fast.meta.torch_internals.layers import EfficientDerivativesMode
from ds3l_fast.meta.torch_internals.tracing import Compiler, TracedFunction


class WeightedLoss(NamedTuple):
    """The weighted unsupervised loss. The first two fields cover all ranks, and the others this rank."""

    logits: Tensor  # [N, C]
    probabilities: Tensor  # [N, C]
    target: Tensor  # [N, C]
    logit_grad: Tensor  # [N, C], of each unweighted loss
    weighted_logit_grad: Tensor  # [N, all logits], of the weighted mean
    metrics: Tensor  # [3]


class FusedEngine[O: Objective]:
    """Trains `objective` across the ranks of `distributed`.

    Each traced function is one graph. Collectives run between the graphs, and a step that omits a term needs no
    graph of its own.
    """

    def __init__(self, objective: O, distributed: DistributedContext = SINGLE_PROCESS) -> None:
        self.objective, self.distributed = objective, distributed
        self.compiler = Compiler(objective.config.compile)
        self._kernels = ops if objective.config.use_kernels else reference
        self._passes: dict[torch.Size, TracedPasses] = {}
        trace = partial(TracedFunction, compiler=self.compiler)
        self._prepare_labeled = trace(objective.prepare_labeled)
        self._prepare_auxiliary = trace(objective.prepare_auxiliary)
        self._prepare_unlabeled = trace(self._build_unlabeled_input)
        self._compute_labeled_loss = trace(partial(_compute_loss_and_logit_grad, objective.compute_labeled_loss))
        self._compute_auxiliary_loss = trace(partial(_compute_loss_and_logit_grad, objective.compute_auxiliary_loss))
        self._compute_example_losses = trace(objective.compute_example_losses)
        self._compute_weighted_loss = trace(self._evaluate_weighted_loss)
        self._update_parameters = trace(self._apply_optimizer)
        self._compute_meta_gradient = FusedMetaGradient(
            objective.network.parameter_layout, self.compiler, objective.config.use_kernels, distributed
        )
        self._update_weight_net = trace(objective.weight_net.update_parameters)
        self._commit_state = trace(commit_state)

    @property
    def compile_seconds(self) -> float:
        return self.compiler.compile_seconds

    def initialize_state(self, state: TrainingState, inputs: StepInput) -> None:
        """Cache in `state` the first step's supervised gradient, on the labeled batch of `inputs`."""
        batch = self._prepare_labeled(inputs.labeled, inputs.labels)
        _, gradient, running_stats = self._compute_supervised_gradient(state, batch, self._compute_labeled_loss)
        if gradient.isfinite().all() & running_stats.isfinite().all():
            state.cached_gradient.copy_(gradient)
            state.running_stats.copy_(running_stats)

    def train_step(self, state: TrainingState, inputs: StepInput, flags: StepFlags) -> StepOutput:
        """Take one step on `inputs` with the terms that `flags` enables, and update `state` in place."""
        distributed, schedule, theta = self.distributed, inputs.schedule, state.model.theta
        gradients, output = [state.cached_gradient], StepOutput()
        unlabeled_metrics = theta.new_zeros(UNLABELED_METRIC_COUNT)

        # The inner loss.
        if flags.auxiliary:
            batch = self._prepare_auxiliary(inputs.auxiliary)
            gradients.append(self._compute_supervised_gradient(state, batch, self._compute_auxiliary_loss)[1])
        if flags.unlabeled:
            cast_theta = theta.to(self.objective.network.precision)
            batch = self._prepare_unlabeled(cast_theta, state.ema_parameters, inputs.unlabeled)
            passes = self.get_passes(batch.x, batch.noise)
            logits, _, saved = passes.forward(cast_theta, state.running_stats, batch.x, batch.noise)
            if self.objective.config.weights_read_losses:
                losses = self._compute_example_losses(logits, batch.target, inputs.unlabeled, schedule.threshold)
                losses = distributed.all_gather_batch(losses)
                inputs = inputs._replace(
                    weight_inputs=self.objective.weight_net.attach_losses(inputs.weight_inputs, losses)
                )
            logits = distributed.all_gather_batch(logits)
            loss: WeightedLoss = self._compute_weighted_loss(
                state.weight_net.theta, logits, batch.target, inputs.unlabeled, inputs.weight_inputs, schedule
            )
            gradients.append(distributed.all_reduce_mean(passes.backward(saved, loss.weighted_logit_grad)))
            output = StepOutput(loss.probabilities, batch._replace(target=loss.target), gradients[-1])
            unlabeled_metrics = distributed.all_reduce_mean(loss.metrics)
            if not flags.meta:
                del saved

        # The model's update, and the outer loss at the updated parameters.
        model, jacobian = self._update_parameters(state.model, gradients, schedule)
        batch = self._prepare_labeled(inputs.labeled, inputs.labels)
        outer_loss, outer_gradient, running_stats = self._compute_supervised_gradient(
            state._replace(model=model), batch, self._compute_labeled_loss
        )
        updates = {"model": model, "running_stats": running_stats, "cached_gradient": outer_gradient}

        # The meta-gradient, and the weight net's update.
        if flags.meta:
            if inputs.outer:
                _, outer_gradient, _ = self._compute_supervised_gradient(
                    state._replace(model=model), self._prepare_labeled(*inputs.outer), self._compute_labeled_loss
                )
            meta_grad = distributed.all_gather_batch(
                self._compute_meta_gradient(
                    passes, saved, loss.logit_grad, schedule.coefficient, jacobian, outer_gradient
                )
            )
            updates["weight_net"] = self._update_weight_net(
                state.weight_net, loss.logits, inputs.weight_inputs, meta_grad
            )
            output = output._replace(meta_grad=meta_grad)
        self._commit_state(state, updates, outer_loss, unlabeled_metrics, schedule)
        return output

    def get_passes(self, x: Tensor, noise: Tensor) -> TracedPasses:
        """Return the passes for inputs shaped like `x` and `noise`, which are traced on first use."""
        if x.shape not in self._passes:
            with_tangent = len(x) * self.distributed.world_size == self.objective.config.meta_batch_size
            self._passes[x.shape] = TracedPasses(self.objective.network, x, noise, with_tangent, self.compiler)
        return self._passes[x.shape]

    def _compute_supervised_gradient(
        self, state: TrainingState, batch: ModelInput, compute_loss: Callable
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the loss, its gradient [P] and the updated running statistics, each averaged over the ranks."""
        passes, all_reduce_mean = self.get_passes(batch.x, batch.noise), self.distributed.all_reduce_mean
        logits, running_stats, saved = passes.forward(state.model.theta, state.running_stats, batch.x, batch.noise)
        loss, logit_grad = compute_loss(logits, batch.target)
        gradient = passes.backward(saved, logit_grad)
        return all_reduce_mean(loss), all_reduce_mean(gradient), all_reduce_mean(running_stats)

    def _build_unlabeled_input(self, theta: Tensor, ema_parameters: Tensor, batch: TensorTree) -> ModelInput:
        with EfficientDerivativesMode():
            return self.objective.prepare_unlabeled(theta, ema_parameters, batch)

    def _evaluate_weighted_loss(
        self,
        alpha: Tensor,
        global_logits: Tensor,
        target: Tensor,
        batch: TensorTree,
        weight_inputs: TensorTree,
        schedule: ScheduleValues,
    ) -> WeightedLoss:
        objective, shard_batch = self.objective, self.distributed.shard_batch
        auxiliary_logit_count = global_logits.shape[1] - objective.num_classes
        logits = global_logits[:, : objective.num_classes].clone()
        weights, raw_weights = objective.weight_net.compute_batch_weights(alpha, logits, weight_inputs)
        target = objective.finalize_target(target, shard_batch(logits), batch)
        losses, logit_grad, weighted_grad = self._kernels.weighted_loss(
            shard_batch(logits),
            target,
            shard_batch(weights) * (schedule.coefficient / len(target)),
            objective.config.loss_kind,
            schedule.threshold,
            objective.config.label_smoothing,
        )
        weighted_grad = F.pad(weighted_grad, (0, auxiliary_logit_count))
        return WeightedLoss(
            logits, logits.softmax(1), target, logit_grad, weighted_grad, stack_unlabeled_metrics(losses, raw_weights)
        )

    def _apply_optimizer(
        self, model: OptimizerState, gradients: list[Tensor], schedule: ScheduleValues
    ) -> tuple[OptimizerState, OptimizerJacobian]:
        objective, gradient = self.objective, sum(gradients[1:], gradients[0])
        return optimizers.apply_optimizer(model, gradient, schedule.lr, objective.config.optimizer, objective.network)


def _compute_loss_and_logit_grad(compute_loss: Callable, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    logits = logits.detach().requires_grad_()
    with torch.enable_grad():
        loss = compute_loss(logits, labels)
    return loss.detach(), torch.autograd.grad(loss, logits)[0]
