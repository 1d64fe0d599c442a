"""The trainer: one model's training state, its batches, and the work of each step."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ds3l_fast.core.distributed import SINGLE_PROCESS, DistributedContext
from ds3l_fast.core.fallbacks import FallbackLog
from ds3l_fast.core.settings import Settings
from ds3l_fast.core.torch_compat import pytree
from ds3l_fast.data.split import ImageDataset, Split
from ds3l_fast.meta.inputs import StepFlags, StepInput
from ds3l_fast.meta.state import StepOutput, TrainingState
from ds3l_fast.models import scoring
from ds3l_fast.models.classifier import NeuralClassifier
from ds3l_fast.solvers.base import NO_COMPONENTS, CustomComponents
from ds3l_fast.solvers.iterative.batches import compute_schedule, unpack_schedule
from ds3l_fast.solvers.iterative.engine_selection import build_engine, build_graph_runner
from ds3l_fast.solvers.iterative.model_selection import make_selection_folds
from ds3l_fast.solvers.iterative.monitoring import DroppedStepCounter
from ds3l_fast.solvers.iterative.outer_set import partition_labeled, partition_validation
from ds3l_fast.solvers.iterative.pool_state import PoolState
from ds3l_fast.solvers.iterative.sampler import BatchSampler
from ds3l_fast.solvers.iterative.transforms import ViewGenerator
from ds3l_fast.solvers.iterative.weight_net import STEP_INPUTS
from ds3l_fast.standalone.errors import InputError

WeightFunction = Callable[[scoring.PoolScores], Tensor]  # returns the weight of each pool image
SampledInputs = tuple[StepInput, Tensor | None]  # with the pool indices of the unlabeled batch


class Trainer:
    """Trains the models of one run. `reset` starts each fit, and reuses the traced and compiled engine.

    Args:
        settings: The requested settings. The attribute `settings` holds those in effect after fallbacks.
        classifier: The initial model, which is never modified.
        split: The data, in the form that the classifier's network takes.
        fallbacks: Records the optimizations that had to be disabled.
        distributed: The ranks that share each batch.
        components: The caller's own transforms and weighting network.
    """

    def __init__(
        self,
        settings: Settings,
        classifier: NeuralClassifier,
        split: Split,
        fallbacks: FallbackLog,
        distributed: DistributedContext = SINGLE_PROCESS,
        components: CustomComponents = NO_COMPONENTS,
    ) -> None:
        self.classifier, self.distributed = classifier, distributed
        example_images = split.labeled.read_batch(torch.arange(2)).to(classifier.device)
        example_input = classifier.preprocess.scale_pixels(example_images)
        total_steps = settings.steps * (1 + len(make_selection_folds(settings, split)))
        self.engine = build_engine(
            settings, classifier, example_input, total_steps, distributed, fallbacks, components.weight_net
        )
        self.objective, self.graph_runner = self.engine.objective, build_graph_runner(self.engine)
        self.settings = self.objective.settings
        self._initial_flat_state = self.objective.network.read_flat_state()
        self._random_counts = self.objective.count_random_numbers(example_images)
        self._view_generator = ViewGenerator(components, classifier.dtype) if components.has_transform else None
        if self._view_generator:
            self._view_generator.check_value_range(split.labeled)
        self.graph_refresh_steps = _compute_graph_refresh_steps(self.settings, classifier.frozen is not None)
        self.load_split(split, settings.ratio)

    @property
    def log_every(self) -> int:
        """The number of steps between logging steps."""
        return max(self.settings.steps // 200, min(50, max(self.settings.steps // 10, 1)))

    def load_split(self, split: Split, ratio: float) -> None:
        """Start a run on `split`, which differs from the constructor's at most in its pool and that pool's `ratio`."""
        self.settings, self.pool = replace(self.settings, ratio=ratio), split.pool
        self._oracle_mask = split.seen if self.settings.weights == "oracle" else None
        self._outer_validation = partition_validation(self.settings, split)[1]
        self.reset(split.labeled, self.settings.uses_pool)
        if self.settings.has_meta_steps and self.settings.outer_holdout and self.outer is None:
            raise InputError(
                f"outer_holdout={self.settings.outer_holdout:g} needs a class with two labeled images of different "
                "subjects. Add labels, or set outer_holdout=0."
            )

    def reset(self, labeled: ImageDataset, uses_pool: bool) -> None:
        """Start a fit at step 0 on `labeled`. It is supervised unless `uses_pool` is true."""
        self.labeled, holdout = partition_labeled(self.settings, labeled) if uses_pool else (labeled, None)
        self.outer, self.uses_pool, self.step = holdout or self._outer_validation, uses_pool, 0
        alpha = self.objective.weight_net.initial_parameters
        self.state = TrainingState.from_parameters(*self._initial_flat_state, alpha)
        like, schedule = self.state.metric_sums, partial(compute_schedule, self.settings)
        self._sampler = BatchSampler(
            self.settings,
            self.labeled,
            self.pool,
            self._random_counts,
            like,
            self.distributed,
            schedule,
            self.outer,
            self._view_generator,
        )
        self.pool_state = PoolState(self.objective, len(self.pool), like, self._oracle_mask, self._sampler.index_device)
        self.dropped_steps, self._is_engine_initialized = DroppedStepCounter(self.state.finite_step_count), False
        if self.graph_runner:
            self.graph_runner.captures.clear()  # they update the previous state

    def state_dict(self) -> dict[str, Tensor]:
        """Return, by checkpoint key, the tensors that together with `step` determine the rest of the fit."""
        return self.state.state_dict() | self.pool_state.state_dict()

    def load_state_dict(self, step: int, tensors: dict[str, Tensor]) -> None:
        """Continue at `step` from the `tensors` of `state_dict`.

        Raises:
            InputError: `tensors` lacks a key.
        """
        if missing_keys := sorted(self.state_dict().keys() - tensors.keys()):
            raise InputError(
                f"The checkpoint of step {step} lacks the tensors {missing_keys}. "
                "Delete the run's checkpoints directory to train from the first step."
            )
        if (saved_count := len(tensors["weight_net.theta"])) != (count := len(self.state.weight_net.theta)):
            raise InputError(f"The checkpoint's weight_net has {saved_count:,} parameters, but this one has {count:,}.")
        self.step = step
        if step < self.settings.steps:
            self.initialize_engine()
        self.state.load_state_dict(tensors)
        self.pool_state.load_state_dict(tensors)
        self.dropped_steps.reset_baseline()

    def initialize_engine(self) -> None:
        """Give the engine the supervised batch of the current step, which is the previous step's outer batch."""
        self.engine.initialize_state(self.state, self.sample_step_inputs(self.step - 1, StepFlags())[0])
        self._is_engine_initialized = True

    def get_step_flags(self, step: int) -> StepFlags:
        settings = self.settings
        unlabeled = self.uses_pool and step >= settings.first_pool_step
        is_meta_step = settings.meta_every > 0 and step % settings.meta_every == 0
        return StepFlags(
            auxiliary=self.uses_pool and settings.rotation > 0,
            unlabeled=unlabeled,
            meta=unlabeled and settings.learns_weights and is_meta_step,
        )

    def train_step(self) -> StepOutput:
        """Take the next step. With a CUDA graph and the images on the device, it is one copy and one replay."""
        if not self._is_engine_initialized:
            self.initialize_engine()
        flags = self.get_step_flags(self.step)
        if flags.unlabeled:
            if self.step in self.graph_refresh_steps:
                self.pool_state.update_tables(self.distributed.run_on_main_process(self.compute_graph_tables))
            if self.step in self.graph_refresh_steps or self.step % self.log_every == 0:
                self.pool_state.update_sampling_weights(self.state.weight_net.theta)
        row = self._sampler.begin_step(self.step)
        if self._sampler.is_resident:
            output = self._run_step(self._train_on_row, row, flags)
        else:
            output = self.train_on_inputs(self._sample_inputs(row, flags), flags)
        self.step += 1
        return output

    def train_on_inputs(self, inputs: SampledInputs, flags: StepFlags) -> StepOutput:
        """Take one step on `inputs`, through the CUDA graph if there is one. `step` is not incremented."""
        return self._run_step(self._train_on_inputs, inputs, flags)

    def sample_step_inputs(self, step: int, flags: StepFlags) -> SampledInputs:
        """Return the inputs of `step` for the terms that `flags` enables, without a CUDA graph."""
        return self._sample_inputs(self._sampler.begin_step(step), flags)

    def check_graph_sampling(self, flags: StepFlags) -> bool:
        """Return whether a replay under `flags` samples the same inputs as eager code. Call `reset` afterwards.

        It also captures the whole training step, so that a capture error is raised here and not during training.
        The warm-up steps for `flags` must already have run.
        """
        if not (self.graph_runner and self._sampler.is_resident):
            return True
        self.graph_runner.captures.clear()
        self._run_step(self._train_on_row, self._sampler.begin_step(0), flags)
        for step in range(2):
            replayed = pytree.tree_leaves(self._run_step(self._sample_inputs, self._sampler.begin_step(step), flags))
            pairs = zip(replayed, pytree.tree_leaves(self.sample_step_inputs(step, flags)), strict=True)
            if not all(expected is None or actual.equal(expected) for actual, expected in pairs):
                return False
        return True

    def build_classifier(self) -> NeuralClassifier:
        """Return a new classifier with the current (or averaged) parameters. It has no neighbor graph yet."""
        classifier, state = self.classifier.copy(), self.state
        classifier.settings = self.settings
        theta = state.ema_parameters if self.settings.averaged else state.model.theta
        self.objective.network.write_flat_state(classifier.net, theta, state.running_stats)
        if self.settings.averaged:
            scoring.calibrate_batch_norm(classifier, self.labeled)
        return classifier.eval()

    def build_weight_function(self) -> WeightFunction:
        """Return a snapshot of the weight function. It uses float64, so that a saturated sigmoid keeps the ranking."""
        weight_net, alpha = self.objective.weight_net, self.state.weight_net.theta.to(torch.float64, copy=True)
        if self.uses_pool and self.settings.learns_weights:
            reads_losses = self.objective.config.weights_read_losses
            features = (self._compute_pool_losses()[:, None] if reads_losses else self.pool_state.embedding).double()
            return lambda scores: weight_net(alpha, scores.probabilities.double(), scores.seen_score.double(), features)
        fixed_weights = self.pool_state.fixed_weight.double() * self.uses_pool
        return lambda scores: fixed_weights

    def compute_graph_tables(self) -> dict[str, Tensor]:
        """Run label propagation on the current embeddings, and return the values for `PoolState.update_tables`."""
        scores = scoring.score_pool(self.build_classifier(), self.labeled, self.pool)
        tables = {"seen_score": scores.seen_score.cpu(), "graph_target": scores.graph_target.cpu()}
        if self.pool_state.embedding.numel():  # not `scores.embedding`, whose principal axes change at each refresh
            tables["embedding"] = torch.cat([x.cpu() for _, x in scoring.iterate_embeddings(scores.model, self.pool)])
        return tables

    @torch.no_grad()
    def _compute_pool_losses(self) -> Tensor:
        """Return the unsupervised loss [pool] of one random view of each image, in batches like those of training."""
        objective, sampler, state, size = self.objective, self._sampler, self.state, self.settings.unlabeled_batch
        parameters, losses = (
            objective.network.parameter_layout.unflatten(state.model.theta),
            state.model.theta.new_empty(len(self.pool)),
        )
        schedule = unpack_schedule(sampler.split_row(sampler.begin_step(self.step)).schedule, losses)
        order = torch.randperm(len(self.pool), generator=torch.Generator().manual_seed(self.settings.seed))
        for start in range(0, len(order), size):
            indices = order[torch.arange(start, start + size) % len(order)].to(sampler.index_device)
            batch = self.pool_state.attach_targets(
                sampler.gather_unlabeled(indices), self.distributed.shard_batch(indices)
            )
            x, noise, target = objective.prepare_unlabeled(state.model.theta, state.ema_parameters, batch)
            logits = objective.network(parameters, x, noise)
            batch_losses = objective.compute_example_losses(logits, target, batch, schedule.threshold)
            losses[indices[: len(order) - start]] = self.distributed.all_gather_batch(batch_losses)[
                : len(order) - start
            ]
        return losses

    def _run_step[I, O](self, function: Callable[[I, StepFlags], O], inputs: I, flags: StepFlags) -> O:
        return self.graph_runner.run_step(function, inputs, flags) if self.graph_runner else function(inputs, flags)

    def _train_on_row(self, row: Tensor, flags: StepFlags) -> StepOutput:
        return self._train_on_inputs(self._sample_inputs(row, flags), flags)

    def _train_on_inputs(self, inputs: SampledInputs, flags: StepFlags) -> StepOutput:
        step_input, pool_indices = inputs
        output = self.engine.train_step(self.state, step_input, flags)
        if self.pool_state.keeps_ensemble and pool_indices is not None and output.probabilities is not None:
            self.pool_state.update_ensemble_targets(pool_indices, output.probabilities)
        self.dropped_steps.count_step()
        return output

    def _sample_inputs(self, packed_row: Tensor, flags: StepFlags) -> SampledInputs:
        sampler, row = self._sampler, self._sampler.split_row(packed_row)
        inputs = StepInput(unpack_schedule(row.schedule, self.state.metric_sums), *sampler.sample_labeled(row))
        if flags.auxiliary:
            inputs = inputs._replace(auxiliary=sampler.sample_rotated(row))
        if not flags.unlabeled:
            return inputs, None
        batch, indices = sampler.sample_unlabeled(row, self.pool_state.sampling_cdf)
        unlabeled = self.pool_state.attach_targets(batch, self.distributed.shard_batch(indices))
        weight_inputs = self.pool_state.gather_weight_inputs(indices)
        outer = sampler.sample_outer(row) if flags.meta else None
        return inputs._replace(unlabeled=unlabeled, weight_inputs=weight_inputs, outer=outer), indices


def _compute_graph_refresh_steps(settings: Settings, is_backbone_frozen: bool) -> set[int]:
    """Return the evenly spaced steps before which the neighbor graph is rebuilt."""
    if not (settings.graph_targets or (settings.learns_weights and settings.gate_input not in STEP_INPUTS)):
        return set()
    refresh_count, first_step = 1 if is_backbone_frozen else settings.graph_refreshes, settings.first_pool_step
    return {first_step + (settings.steps - first_step) * index // refresh_count for index in range(refresh_count)}
