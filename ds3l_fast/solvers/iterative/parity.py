"""Parity of an optimized step with the eager reference step. The preflight check, `bench` and the tests all use it.

`compare_trajectories` and `measure_meta_gradient_error` compare single steps, which is enough in float32 and float64.
`compare_engines` compares means over perturbed parameters, as `meta.parity` describes.
"""

import copy
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ds3l_fast.core.device import configure_cuda_math
from ds3l_fast.core.torch_compat import pytree
from ds3l_fast.meta.cuda_graph import WARMUP_STEPS
from ds3l_fast.meta.functional_module import FunctionalModule
from ds3l_fast.meta.inputs import ModelInput, StepFlags, StepInput
from ds3l_fast.meta.parity import ParityResult, Quantities, compare_means, compute_relative_error
from ds3l_fast.meta.reference import ReferenceEngine
from ds3l_fast.meta.state import StepOutput, TrainingState
from ds3l_fast.solvers.iterative.objective import SemiSupervisedObjective
from ds3l_fast.solvers.iterative.parity_inputs import (
    compute_repeat_count,
    expand_inputs,
    make_small_inputs,
    subsample_batch,
)
from ds3l_fast.solvers.iterative.trainer import Trainer

MAX_COMPARED_PARAMETERS = 2**21
# The checkpoint keys of the tensors that both engines use and that are ordered by the parameter layout.
PER_PARAMETER_KEYS = ("model.theta", "model.momentum", "model.second_moment", "average")


class TrajectoryComparison(NamedTuple):
    errors: dict[str, float]  # relative errors of the meta-gradients, the final parameters and the final weight net
    reference_meta_gradients: Tensor  # those of all meta-steps, concatenated


def compare_trajectories(trainer: Trainer, reference: Trainer, step_count: int) -> TrajectoryComparison:
    """Take `step_count` steps, which must include a meta-step, with `trainer` and `reference` from equal states."""
    actual, expected = [], []
    for _ in range(step_count):
        actual.append(copy.deepcopy(trainer.train_step().meta_grad))  # a replay overwrites its outputs
        expected.append(reference.train_step().meta_grad)
    actual_grads, expected_grads = (
        torch.cat([meta_grad for meta_grad in steps if meta_grad is not None]) for steps in (actual, expected)
    )
    theta = _convert_layout(trainer.state.model.theta, trainer, reference)
    errors = {
        "meta-gradient": compute_relative_error(actual_grads, expected_grads),
        "parameters": compute_relative_error(theta, reference.state.model.theta),
        "weight net": compute_relative_error(trainer.state.weight_net.theta, reference.state.weight_net.theta),
    }
    return TrajectoryComparison(errors, expected_grads)


def measure_meta_gradient_error(trainer: Trainer, reference: Trainer, perturbation: float = 0.0) -> float:
    """Copy the state of `reference` to `trainer`, and return the relative error of their next meta-gradients.

    `perturbation` is the relative standard deviation of Gaussian noise on the copied parameters.
    """
    while reference.step % reference.settings.meta_every:
        reference.train_step()
    tensors = reference.state_dict()
    tensors |= {key: _convert_layout(tensors[key], reference, trainer) for key in PER_PARAMETER_KEYS}
    tensors["model.theta"] *= 1 + perturbation * torch.randn_like(tensors["model.theta"])
    trainer.load_state_dict(reference.step, tensors)
    trainer.initialize_engine()
    actual, expected = trainer.train_step().meta_grad, reference.train_step().meta_grad
    assert actual is not None and expected is not None
    return compute_relative_error(actual, expected)


def list_pool_step_flags(trainer: Trainer) -> list[StepFlags]:
    """Return the flags of the steps after the supervised warm-up: without the meta-gradient and, if used, with it."""
    settings = trainer.settings
    flags = trainer.get_step_flags(settings.steps)._replace(meta=False)
    return [flags, flags._replace(meta=True)] if flags.unlabeled and settings.has_meta_steps else [flags]


def compare_engines(trainer: Trainer, trials: int, batch_index: int = 0) -> list[ParityResult]:
    """Compare every kind of step of `trainer` with the reference step.

    Args:
        trainer: Its state is overwritten, so call `reset` afterwards.
        trials: The number of perturbed steps in each mean.
        batch_index: Selects the batch to compare on.
    """
    all_flags = sorted({StepFlags(), trainer.get_step_flags(0), *list_pool_step_flags(trainer)})
    reference = ReferenceStep(trainer)
    # Warm up and capture the CUDA graph on inputs other than the compared ones, to expose stale inputs.
    for index in range(WARMUP_STEPS + 1 if trainer.graph_runner else 0):
        for flags in all_flags:
            state = reference.perturb_parameters()
            _run_optimized_step(trainer, reference, state, make_small_inputs(trainer, 10 + index, flags), flags)
            del state
    return [result for flags in all_flags for result in _compare_step(trainer, reference, flags, trials, batch_index)]


class ReferenceStep:
    """The reference engine for the model of `trainer`, in full precision.

    Its state is a few steps into training, so that no layer is still zero and Adam has nonzero second moments.
    """

    def __init__(self, trainer: Trainer) -> None:
        objective = trainer.objective
        self._optimized_network, self._network = objective.network, _RoundedInputModule(objective.network)
        self._engine = ReferenceEngine(
            SemiSupervisedObjective(
                objective.settings, self._network, objective.preprocess, objective.num_classes, objective.weight_net
            )
        )
        alpha = objective.weight_net.initial_parameters
        self._state = TrainingState.from_parameters(*self._network.read_flat_state(), alpha)
        self.supervised_inputs = make_small_inputs(trainer, 0, StepFlags())  # every compared step trains on these
        self._engine.initialize_state(self._state, self.supervised_inputs)
        for step in range(1, 5):
            self._engine.train_step(self._state, make_small_inputs(trainer, step, StepFlags()), StepFlags())

    def perturb_parameters(self) -> TrainingState:
        """Return a copy of the state with a relative change of up to the optimized dtype's epsilon per parameter."""
        state, epsilon = copy.deepcopy(self._state), torch.finfo(self._optimized_network.precision).eps
        for parameters in state.model.theta, state.ema_parameters:
            parameters *= 1 + 2 * epsilon * (torch.rand_like(parameters) - 0.5)
        return state

    def run_step(
        self, state: TrainingState, inputs: StepInput, flags: StepFlags, unlabeled_input: ModelInput | None
    ) -> Quantities:
        """Take a step from `state`, and return its quantities.

        It trains on the optimized step's `unlabeled_input`, because one pseudo-label that rounded differently would
        dominate every error. The view and the target that it returns for comparison are the reference's own.
        """
        objective, before = self._engine.objective, _snapshot_parameters(state, self.convert_layout)
        with configure_cuda_math():
            reference_input = inputs.unlabeled and objective.prepare_unlabeled(
                state.model.theta, state.ema_parameters, inputs.unlabeled
            )
            self._engine.initialize_state(state, self.supervised_inputs)
            output = self._engine.train_step(state, inputs, flags, unlabeled_input)
        if output.probabilities is not None and output.unlabeled_gradient is not None:
            target = objective.finalize_target(reference_input.target, output.probabilities.log(), inputs.unlabeled)
            output = output._replace(
                unlabeled_input=reference_input._replace(target=target),
                unlabeled_gradient=self.convert_layout(output.unlabeled_gradient),
            )
        after = _snapshot_parameters(state, self.convert_layout)
        return _collect_quantities(before, after, output, objective.settings.momentum)

    def convert_layout(self, flat: Tensor) -> Tensor:
        """Return the reference's vector `flat` [P] in the optimized engine's order."""
        return self._optimized_network.parameter_layout.convert_from(self._network.parameter_layout, flat)


class _RoundedInputModule(FunctionalModule):
    """Computes in full precision on inputs and frozen weights rounded to the dtype of `optimized`.

    Perturbing the parameters would not average out the rounding error of those tensors.
    """

    def __init__(self, optimized: FunctionalModule) -> None:
        super().__init__(optimized.module, optimized.example_input, optimized.dtype, False)
        self._rounding_dtype = optimized.precision
        self.frozen_tensors = pytree.tree_map_only(Tensor, self._round_values, self.frozen_tensors)

    def __call__(
        self, parameters: dict[str, Tensor], x: Tensor, noise: Tensor, running_stats: dict[str, Tensor] | None = None
    ) -> Tensor:
        return super().__call__(parameters, self._round_values(x), noise, running_stats)

    def _round_values(self, x: Tensor) -> Tensor:
        return x + (x.to(self._rounding_dtype).to(x) - x).detach() if x.is_floating_point() else x


class _ParameterSnapshot(NamedTuple):
    theta: Tensor
    momentum: Tensor


def _compare_step(
    trainer: Trainer, reference: ReferenceStep, flags: StepFlags, trials: int, batch_index: int
) -> list[ParityResult]:
    inputs = make_small_inputs(trainer, 20 + batch_index, flags)

    def run_trial() -> Iterator[Quantities]:
        state = reference.perturb_parameters()
        quantities, unlabeled_input = _run_optimized_step(trainer, reference, state, inputs, flags)
        yield quantities
        yield reference.run_step(state, inputs, flags, unlabeled_input)
        del state
        yield reference.run_step(reference.perturb_parameters(), inputs, flags, unlabeled_input)

    return compare_means(run_trial, trials)


def _run_optimized_step(
    trainer: Trainer, reference: ReferenceStep, initial_state: TrainingState, inputs: StepInput, flags: StepFlags
) -> tuple[Quantities, ModelInput | None]:
    """Take a step on the repeated `inputs`, and return the quantities and the unlabeled input of the small batch."""
    state, repeat_count = trainer.state, compute_repeat_count(trainer, trainer.settings.unlabeled_batch)
    destinations = state.state_dict()
    for key, value in initial_state.state_dict().items():
        destinations[key].copy_(reference.convert_layout(value) if key in PER_PARAMETER_KEYS else value)
    before = _snapshot_parameters(state)
    trainer.engine.initialize_state(state, expand_inputs(trainer, reference.supervised_inputs))
    output = trainer.train_on_inputs((expand_inputs(trainer, inputs), None), flags)
    output = output._replace(unlabeled_input=subsample_batch(output.unlabeled_input, repeat_count))
    if output.meta_grad is not None:
        output = output._replace(meta_grad=output.meta_grad.view(-1, repeat_count).sum(1))
    quantities = _collect_quantities(before, _snapshot_parameters(state), output, trainer.settings.momentum)
    return quantities, output.unlabeled_input


def _convert_layout(flat: Tensor, source: Trainer, target: Trainer) -> Tensor:
    return target.objective.network.parameter_layout.convert_from(source.objective.network.parameter_layout, flat)


def _snapshot_parameters(
    state: TrainingState, convert_layout: Callable[[Tensor], Tensor] = lambda flat: flat
) -> _ParameterSnapshot:
    model = state.model
    return _ParameterSnapshot(*(_subsample_vector(convert_layout(flat)) for flat in (model.theta, model.momentum)))


def _subsample_vector(flat: Tensor) -> Tensor:
    """Return at most MAX_COMPARED_PARAMETERS entries of `flat`, so that the check fits in memory if training does."""
    return flat[:: len(flat) // MAX_COMPARED_PARAMETERS + 1].clone()


def _collect_quantities(
    before: _ParameterSnapshot, after: _ParameterSnapshot, output: StepOutput, beta: float
) -> Quantities:
    quantities = {
        "gradient": after.momentum - beta * before.momentum,
        # Adam amplifies the rounding noise of a zero gradient to a full step, so updates are weighted by |momentum|.
        "update": (after.theta - before.theta) * before.momentum.abs(),
    }
    if output.unlabeled_input and output.unlabeled_gradient is not None:
        quantities |= {"view": output.unlabeled_input.x, "target": output.unlabeled_input.target}
        quantities["unsupervised gradient"] = _subsample_vector(output.unlabeled_gradient)
    return quantities if output.meta_grad is None else quantities | {"meta-gradient": output.meta_grad}
