"""The `torchopt` engine: the same meta-step on TorchOpt's differentiable optimizers, as a baseline."""

import torch
import torchopt

from ds3l_fast.meta.inputs import ModelInput, StepFlags, StepInput
from ds3l_fast.meta.reference import ReferenceEngine
from ds3l_fast.meta.state import StepOutput, TrainingState
from ds3l_fast.solvers.iterative.objective import SemiSupervisedObjective


class TorchOptEngine(ReferenceEngine):
    """Shares augmentation, losses and the weighting network with the other engines. TorchOpt owns the parameters."""

    def __init__(self, objective: SemiSupervisedObjective) -> None:
        super().__init__(objective)
        settings, self._module = objective.settings, objective.network.module.train()
        self._optimizer: torchopt.MetaOptimizer
        if settings.optimizer == "sgd":
            self._optimizer = torchopt.MetaSGD(self._module, settings.lr, settings.momentum, settings.weight_decay)
        else:
            self._optimizer = torchopt.MetaAdam(self._module, settings.lr, eps_root=1e-16)

    def train_step(
        self, state: TrainingState, inputs: StepInput, flags: StepFlags, unlabeled_input: ModelInput | None = None
    ) -> StepOutput:
        assert inputs.unlabeled and inputs.weight_inputs
        objective, module, schedule = self.objective, self._module, inputs.schedule
        theta = objective.network.read_flat_state()[0]
        x, _, labels = self._labeled_input
        loss = objective.compute_labeled_loss(module(x), labels)
        x, _, target = objective.prepare_unlabeled(theta, theta, inputs.unlabeled)
        logits = module(x)
        weights = objective.weight_net.compute_batch_weights(
            state.weight_net.theta, logits.detach(), inputs.weight_inputs
        )[0]
        unsupervised_losses = self._compute_unsupervised_losses(
            logits, objective.finalize_target(target, logits, inputs.unlabeled), schedule.threshold
        )
        self._optimizer.step(loss + schedule.coefficient * (weights.requires_grad_() * unsupervised_losses).mean())

        x, _, labels = self._labeled_input = objective.prepare_labeled(inputs.labeled, inputs.labels)
        (meta_grad,) = torch.autograd.grad(objective.compute_labeled_loss(module(x), labels), weights)
        weight_net = objective.weight_net.update_parameters(
            state.weight_net, logits.detach(), inputs.weight_inputs, meta_grad
        )
        for old, new in zip(state.weight_net, weight_net, strict=True):
            old.copy_(new)
        torchopt.stop_gradient(module)
        torchopt.stop_gradient(self._optimizer)
        return StepOutput(meta_grad=meta_grad)
