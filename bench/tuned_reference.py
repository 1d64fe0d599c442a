"""The `reference-tuned` engine: the double backward under autocast, in channels-last, as one CUDA graph."""

import torch
from torch import Tensor

from ds3l_fast.core.device import resolve_precision
from ds3l_fast.meta.cuda_graph import GraphRunner
from ds3l_fast.meta.functional_module import FunctionalModule
from ds3l_fast.meta.inputs import ModelInput, StepFlags, StepInput
from ds3l_fast.meta.reference import ReferenceEngine
from ds3l_fast.meta.state import StepOutput, TrainingState
from ds3l_fast.solvers.iterative.trainer import Trainer


class AutocastNetwork(FunctionalModule):
    """Keeps float32 parameters and lets autocast choose each operator's dtype, as ordinary PyTorch code does."""

    def __init__(self, network: FunctionalModule, precision: str) -> None:
        self._autocast_dtype = resolve_precision(precision, network.example_input.device)
        super().__init__(network.module, network.example_input, network.dtype, channels_last=True)
        self.precision = self._autocast_dtype

    def _call_module(self, parameters: dict[str, Tensor], x: Tensor, running_stats: dict[str, Tensor] | None) -> Tensor:
        is_enabled = self._autocast_dtype == torch.bfloat16
        with (
            torch.autocast(x.device.type, torch.bfloat16, is_enabled, cache_enabled=False),
            torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),  # the only one with a double backward
        ):
            tensors = self.frozen_tensors | parameters | (running_stats or {})
            inputs = x.contiguous(memory_format=torch.channels_last)
            return torch.func.functional_call(self.module, tensors, inputs).to(self.dtype)


class StaticReferenceEngine(ReferenceEngine):
    """Keeps the next labeled batch in static buffers, which a replay can update."""

    def train_step(
        self, state: TrainingState, inputs: StepInput, flags: StepFlags, unlabeled_input: ModelInput | None = None
    ) -> StepOutput:
        buffers = self._labeled_input
        output = super().train_step(state, inputs, flags, unlabeled_input)
        for buffer, value in zip(buffers, self._labeled_input, strict=True):
            buffer.copy_(value)
        self._labeled_input = buffers
        return output

    def initialize_state(self, state: TrainingState, inputs: StepInput) -> None:
        super().initialize_state(state, inputs)
        self._labeled_input = ModelInput(*(tensor.clone() for tensor in self._labeled_input))


def tune_reference(trainer: Trainer, precision: str) -> None:
    """Convert a reference `trainer` that has taken no step. `precision` is the fused engine's setting."""
    objective = trainer.objective
    objective.network = AutocastNetwork(objective.network, precision)
    trainer.engine, trainer.graph_runner = StaticReferenceEngine(objective), GraphRunner()
    parameters = objective.network.read_flat_state()[0]  # in channels-last order
    trainer.state.model.theta.copy_(parameters)
    trainer.state.ema_parameters.copy_(parameters)
