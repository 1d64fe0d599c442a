"""The interface through which an engine receives its module, batches, losses and hyperparameters."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from ds3l_fast.meta.functional_module import FunctionalModule
from ds3l_fast.meta.inputs import ModelInput, TensorTree
from ds3l_fast.meta.optimizers import OptimizerConfig, OptimizerState


@dataclass(frozen=True)
class EngineConfig:
    """The hyperparameters of a step that are constant during training."""

    optimizer: OptimizerConfig
    loss_kind: str  # one of `kernels.reference.LOSS_KINDS`, or "" if no step uses unlabeled data
    label_smoothing: float  # of the "masked" loss
    meta_batch_size: int | None  # the global unlabeled batch size, or None if no step computes a meta-gradient
    compile: bool  # fused engine only
    use_kernels: bool  # fused engine only
    weights_read_losses: bool = False  # whether the engine must call `ExampleWeighting.attach_losses`


class ExampleWeighting(Protocol):
    """A function with the parameters `alpha` that weights the unlabeled examples of all ranks."""

    def attach_losses(self, inputs: TensorTree, losses: Tensor) -> TensorTree:
        """Return `inputs` with the detached, unweighted unsupervised `losses` [N]."""

    def compute_batch_weights(self, alpha: Tensor, logits: Tensor, inputs: TensorTree) -> tuple[Tensor, Tensor]:
        """Return the loss weights [N] and, for logging, the unnormalized weights [N]."""

    def update_parameters(
        self, state: OptimizerState, logits: Tensor, inputs: TensorTree, meta_grad: Tensor
    ) -> OptimizerState:
        """Return `state` after one step along `meta_grad` [N], the gradient with respect to the loss weights."""


class Objective(Protocol):
    """What an engine trains. The fused engine traces each method, so none may have a side effect or a host sync."""

    config: EngineConfig
    network: FunctionalModule
    num_classes: int  # logits beyond these belong to the auxiliary loss

    @property
    def weight_net(self) -> ExampleWeighting: ...

    def prepare_labeled(self, batch: TensorTree, labels: Tensor) -> ModelInput:
        """Return the network's input for `StepInput.labeled`, with `labels` [N] as the target."""

    def compute_labeled_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the scalar supervised loss, which is also the outer loss."""

    def prepare_auxiliary(self, batch: TensorTree) -> ModelInput:
        """Return the network's input and target for `StepInput.auxiliary`."""

    def compute_auxiliary_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the scalar auxiliary loss, including its coefficient."""

    def prepare_unlabeled(self, theta: Tensor, ema_parameters: Tensor, batch: TensorTree) -> ModelInput:
        """Return the network's input and provisional target [N, C] for `StepInput.unlabeled`."""

    def finalize_target(self, target: Tensor, logits: Tensor, batch: TensorTree) -> Tensor:
        """Return the target [N, C] of the unsupervised loss, given the provisional `target` and `logits` [N, C]."""

    def compute_example_losses(self, logits: Tensor, target: Tensor, batch: TensorTree, threshold: Tensor) -> Tensor:
        """Return the unweighted unsupervised losses [N], given `logits` and the provisional `target` [N, C]."""
