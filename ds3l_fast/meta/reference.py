"""Algorithm 1 of the paper in eager PyTorch, by double backward. The fused engine is validated against it."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import grad

from ds3l_fast.core.distributed import SINGLE_PROCESS, DistributedContext
from ds3l_fast.meta import optimizers
from ds3l_fast.meta.inputs import ModelInput, StepFlags, StepInput
from ds3l_fast.meta.meta_gradient import compute_reference_meta_gradient
from ds3l_fast.meta.objective import Objective
from ds3l_fast.meta.state import (
    UNLABELED_METRIC_COUNT,
    StepOutput,
    TrainingState,
    commit_state,
    stack_unlabeled_metrics,
)


class ReferenceEngine[O: Objective]:
    """Trains `objective` across the ranks of `distributed`, with no tracing or compilation."""

    compile_seconds = 0.0

    def __init__(self, objective: O, distributed: DistributedContext = SINGLE_PROCESS) -> None:
        self.objective, self.distributed = objective, distributed

    def initialize_state(self, state: TrainingState, inputs: StepInput) -> None:
        """Store the labeled batch of `inputs` as the first step's supervised batch."""
        self._labeled_input = self.objective.prepare_labeled(inputs.labeled, inputs.labels)

    def train_step(
        self, state: TrainingState, inputs: StepInput, flags: StepFlags, unlabeled_input: ModelInput | None = None
    ) -> StepOutput:
        """Take one step.

        Args:
            state: Updated in place.
            inputs: The step's data.
            flags: The terms to compute.
            unlabeled_input: Replaces the unlabeled input and its final target, so that two engines can share them.
        """
        objective, distributed, schedule = self.objective, self.distributed, inputs.schedule
        theta, running_stats = state.model.theta.detach().requires_grad_(), state.running_stats.clone()
        weight_net, output = state.weight_net, StepOutput()
        unlabeled_metrics = theta.new_zeros(UNLABELED_METRIC_COUNT)

        # Lines 3 to 5: the inner loss. Each term is differentiated immediately, which frees its activations.
        logits = self._compute_logits(theta, self._labeled_input, running_stats)
        labeled_loss = objective.compute_labeled_loss(logits, self._labeled_input.target)
        (inner_gradient,) = grad(labeled_loss, theta)
        if inputs.auxiliary:
            auxiliary = objective.prepare_auxiliary(inputs.auxiliary)
            auxiliary_loss = objective.compute_auxiliary_loss(self._compute_logits(theta, auxiliary), auxiliary.target)
            inner_gradient += grad(auxiliary_loss, theta)[0]
        if inputs.unlabeled:
            batch = unlabeled_input or objective.prepare_unlabeled(
                state.model.theta, state.ema_parameters, inputs.unlabeled
            )
            logits = self._compute_logits(theta, batch)[:, : objective.num_classes]
            if unlabeled_input is None:
                batch = batch._replace(target=objective.finalize_target(batch.target, logits, inputs.unlabeled))
            losses = self._compute_unsupervised_losses(logits, batch.target, schedule.threshold)
            if objective.config.weights_read_losses:
                global_losses = distributed.all_gather_batch(losses.detach())
                inputs = inputs._replace(
                    weight_inputs=objective.weight_net.attach_losses(inputs.weight_inputs, global_losses)
                )
            global_logits = distributed.all_gather_batch(logits.detach())
            global_weights, raw_weights = objective.weight_net.compute_batch_weights(
                weight_net.theta, global_logits, inputs.weight_inputs
            )
            weights = distributed.shard_batch(global_weights).requires_grad_(flags.meta)
            losses = schedule.coefficient * weights * losses / len(logits)
            (unlabeled_gradient,) = grad(losses.sum(), theta, create_graph=flags.meta)
            inner_gradient = inner_gradient + unlabeled_gradient
            output = StepOutput(global_logits.softmax(1), batch, unlabeled_gradient.detach())
            unlabeled_metrics = distributed.all_reduce_mean(stack_unlabeled_metrics(losses.detach(), raw_weights))
        if distributed.world_size > 1:  # the value is the global mean, and the derivative is this rank's term of it
            mean_gradient = distributed.all_reduce_mean(inner_gradient.detach())
            inner_gradient = mean_gradient + (inner_gradient - inner_gradient.detach()) / distributed.world_size

        # Line 6: the model's update, which also serves as the inner (virtual) update.
        model, _ = optimizers.apply_optimizer(
            state.model, inner_gradient, schedule.lr, objective.config.optimizer, objective.network
        )

        # Lines 7 to 9: the outer loss, by default on the labeled batch that the next step trains on.
        self._labeled_input = objective.prepare_labeled(inputs.labeled, inputs.labels)
        if flags.meta and inputs.unlabeled:
            outer = objective.prepare_labeled(*inputs.outer) if inputs.outer else self._labeled_input
            outer_loss = objective.compute_labeled_loss(self._compute_logits(model.theta, outer), outer.target)
            outer_gradient = distributed.all_reduce_mean(grad(outer_loss, model.theta)[0])
            meta_grad = compute_reference_meta_gradient(model.theta, weights, outer_gradient)
            meta_grad = distributed.all_gather_batch(meta_grad)
            weight_net = objective.weight_net.update_parameters(
                weight_net, global_logits, inputs.weight_inputs, meta_grad
            )
            output = output._replace(meta_grad=meta_grad)

        with torch.no_grad():
            running_stats = distributed.all_reduce_mean(running_stats)
            updates = {"model": model, "weight_net": weight_net, "running_stats": running_stats}
            commit_state(state, updates, distributed.all_reduce_mean(labeled_loss), unlabeled_metrics, schedule)
        return output

    def _compute_logits(self, theta: Tensor, batch: ModelInput, running_stats: Tensor | None = None) -> Tensor:
        network = self.objective.network
        stats = None if running_stats is None else network.stats_layout.unflatten(running_stats)
        return network(network.parameter_layout.unflatten(theta), batch.x, batch.noise, stats)

    def _compute_unsupervised_losses(self, logits: Tensor, target: Tensor, threshold: Tensor) -> Tensor:
        """Return the per-example losses [N], the paper's Omega. They do not use the kernels, which they validate."""
        config = self.objective.config
        if config.loss_kind == "squared":
            return (logits.softmax(1) - target).square().mean(1)
        if config.loss_kind == "kl":
            return F.kl_div(logits.log_softmax(1), target, reduction="none").sum(1)
        confidence, labels = target.max(1)
        losses = F.cross_entropy(logits, labels, reduction="none", label_smoothing=config.label_smoothing)
        return losses * (confidence >= threshold)
