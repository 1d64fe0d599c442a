"""The DS3L objective on images: augmented views, their targets, and the supervised and rotation losses."""

import warnings
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from ds3l_fast.core.settings import Settings
from ds3l_fast.data.preprocess import Preprocessor
from ds3l_fast.kernels.reference import weighted_loss
from ds3l_fast.meta.functional_module import FunctionalModule
from ds3l_fast.meta.inputs import ModelInput
from ds3l_fast.meta.objective import EngineConfig
from ds3l_fast.meta.optimizers import OptimizerConfig
from ds3l_fast.solvers.iterative import augmentation, methods
from ds3l_fast.solvers.iterative.batches import CountingRandomBuffer, RandomBuffer, RawBatch, UnlabeledBatch
from ds3l_fast.solvers.iterative.methods.protocol import BaseMethod, MethodContext
from ds3l_fast.solvers.iterative.weight_net import WeightNet
from ds3l_fast.standalone.errors import InputError

ROTATION_CLASS_COUNT = 4  # the logits that the rotation loss adds after those of the classes


class SemiSupervisedObjective:
    """Implements `meta.objective.Objective` for a run's settings. The auxiliary loss is rotation prediction.

    Args:
        settings: The resolved settings.
        network: The module to train.
        preprocess: Scales and normalizes the stored images.
        num_classes: The number of labeled classes.
        weight_net: Weights the unlabeled images.
        supports_forward_mode: If false, VAT computes its JVP by double backward.
    """

    def __init__(
        self,
        settings: Settings,
        network: FunctionalModule,
        preprocess: Preprocessor,
        num_classes: int,
        weight_net: WeightNet,
        supports_forward_mode: bool = True,
    ) -> None:
        self.settings, self.network, self.preprocess, self.num_classes = settings, network, preprocess, num_classes
        self.weight_net = weight_net
        self.config = EngineConfig(
            optimizer=OptimizerConfig(settings.optimizer, settings.momentum, settings.weight_decay, settings.muon_pace),
            loss_kind=self.method.LOSS if settings.uses_pool else "",
            label_smoothing=settings.label_smoothing,
            meta_batch_size=settings.unlabeled_batch if settings.learns_weights else None,
            compile=settings.compile == "on",
            use_kernels=settings.kernels,
            weights_read_losses=settings.learns_weights and settings.gate_input == "loss",
        )
        self._supports_forward_mode = supports_forward_mode

    @property
    def method(self) -> BaseMethod:
        return methods.get_method(self.settings.base)

    def prepare_labeled(self, batch: RawBatch, labels: Tensor, random: RandomBuffer | None = None) -> ModelInput:
        """Return `batch` augmented at `labeled_strength`, with `labels` [N] as its target."""
        random = random or RandomBuffer(batch)
        x = self._augment_images(batch, self.settings.labeled_strength, random)
        return ModelInput(x, self._draw_dropout_noise(random), labels)

    def compute_labeled_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits[:, : self.num_classes], labels, label_smoothing=self.settings.label_smoothing)

    def prepare_auxiliary(self, batch: RawBatch, random: RandomBuffer | None = None) -> ModelInput:
        """Return weak views of `batch` rotated by random multiples of 90 degrees, with the multiples as targets."""
        random = random or RandomBuffer(batch)
        quarter_turns = (ROTATION_CLASS_COUNT * random.draw_uniform()).long()
        x = augmentation.rotate_batch(self._augment_images(batch, 0, random), quarter_turns)
        return ModelInput(x, self._draw_dropout_noise(random), quarter_turns)

    def compute_auxiliary_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self.settings.rotation * F.cross_entropy(logits[:, self.num_classes :], labels)

    def prepare_unlabeled(self, theta: Tensor, ema_parameters: Tensor, batch: UnlabeledBatch) -> ModelInput:
        """Return the base method's view of `batch` and its target [N, C], for the parameters `theta` [P]."""
        model_input = self._apply_base_method(theta, ema_parameters, batch, RandomBuffer(batch.batch), self.network)
        if self.settings.graph_targets == 1:  # tracing then eliminates the method's target as dead code
            return model_input._replace(target=batch.graph_target.clone())
        return model_input

    def finalize_target(self, target: Tensor, logits: Tensor, batch: UnlabeledBatch) -> Tensor:
        """Replace the zero rows of `target` [N, C] by the softmax of `logits`, and interpolate the graph's labels."""
        target = torch.where(target.sum(1, keepdim=True) > 0, target, logits.detach().softmax(1))
        return target.lerp(batch.graph_target, self.settings.graph_targets) if self.settings.graph_targets else target

    def compute_example_losses(
        self, logits: Tensor, target: Tensor, batch: UnlabeledBatch, threshold: Tensor
    ) -> Tensor:
        """Return the unweighted unsupervised losses [N], for `logits` and the provisional `target` [N, C]."""
        logits, config = logits[:, : self.num_classes], self.config
        target, weights = self.finalize_target(target, logits, batch), torch.ones_like(logits[:, 0])
        return weighted_loss(logits, target, weights, config.loss_kind, threshold, config.label_smoothing)[0]

    def count_random_numbers(self, images: Tensor) -> dict[str, dict[str, int]]:
        """Return the draws per image by batch kind and distribution, for inputs like `images`. No network is run."""

        def compute_dummy_logits(parameters: dict[str, Tensor], x: Tensor, noise: Tensor) -> Tensor:
            return x.flatten(1)[:, :1].repeat(1, self.num_classes)

        theta = self.network.read_flat_state()[0]
        zeros = theta.new_zeros(len(images), self.num_classes)
        batch = RawBatch(images, zeros, zeros)
        counters = {kind: CountingRandomBuffer(batch) for kind in ("labeled", "rotated", "unlabeled")}
        self.prepare_labeled(batch, zeros, counters["labeled"])
        if self.settings.uses_pool:
            unlabeled = UnlabeledBatch(batch, zeros, zeros)
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # on forward mode's first use
                self._check_base_method(theta, unlabeled, counters["unlabeled"], compute_dummy_logits)
        if self.settings.rotation:
            self.prepare_auxiliary(batch, counters["rotated"])
        return {kind: counter.draw_counts for kind, counter in counters.items()}

    def _check_base_method(self, theta: Tensor, batch: UnlabeledBatch, random: RandomBuffer, network: Callable) -> None:
        """Apply the base method once. Raise InputError if a shape is wrong, or it draws random numbers of its own."""
        name, random_module = f"pair(batch) of base={self.settings.base!r}", torch.cuda if theta.is_cuda else torch
        random_state = random_module.get_rng_state()
        x, _, target = self._apply_base_method(theta, theta, batch, random, network)
        expected = [list(batch.batch.images.shape), list(batch.ensemble.shape)]
        if (actual := [list(x.shape), list(target.shape)]) != expected:
            raise InputError(f"{name} must return inputs and targets of the shapes {expected}, got {actual}.")
        if not random_module.get_rng_state().equal(random_state):
            raise InputError(f"{name} must take its random numbers from batch.draw_uniform or batch.draw_normal.")

    @torch.no_grad()
    def _apply_base_method(
        self, theta: Tensor, ema_parameters: Tensor, batch: UnlabeledBatch, random: RandomBuffer, network: Callable
    ) -> ModelInput:
        def bind_parameters(flat: Tensor) -> Callable[[Tensor], Tensor]:
            parameters, noise = self.network.parameter_layout.unflatten(flat), self._draw_dropout_noise(random)
            return lambda x: network(parameters, x, noise)[:, : self.num_classes]

        context = MethodContext(
            self.settings,
            make_view=lambda strength: self._augment_images(batch.batch, strength, random),
            predict_student=lambda x: bind_parameters(theta)(x).softmax(1),
            predict_teacher=lambda x: bind_parameters(ema_parameters)(x).softmax(1),
            compute_kl_hvp=lambda x: compute_kl_hvp(
                bind_parameters(theta), x, random.draw_normal(*x.shape[1:]), self._supports_forward_mode
            ),
            ensemble=batch.ensemble,
            draw_uniform=random.draw_uniform,
            draw_normal=random.draw_normal,
        )
        x, target = self.method.pair(context)
        return ModelInput(x, self._draw_dropout_noise(random), target)

    def _augment_images(self, batch: RawBatch, strength: float, random: RandomBuffer) -> Tensor:
        return augmentation.augment_batch(batch.images, strength, random, self.preprocess, self.settings).contiguous()

    def _draw_dropout_noise(self, random: RandomBuffer) -> Tensor:
        return random.draw_uniform(self.network.dropout_draws).contiguous()


def compute_kl_hvp(
    compute_logits: Callable[[Tensor], Tensor], x: Tensor, vector: Tensor, use_forward_mode: bool = True
) -> tuple[Tensor, Tensor]:
    """Return p(x) [N, C], and the Hessian of KL(p(x) || p(x + r)) at r = 0 times `vector`.

    Args:
        compute_logits: Maps inputs to the logits of p.
        x: [N, ...].
        vector: Has the shape of `x`, as does the product.
        use_forward_mode: If false, the JVP is computed by double backward.
    """
    x = x.detach().requires_grad_()
    with torch.enable_grad():
        if use_forward_mode:
            with forward_ad.dual_level():
                logits, tangent = forward_ad.unpack_dual(compute_logits(forward_ad.make_dual(x, vector)))
        else:
            logits, tangent = torch.autograd.functional.jvp(compute_logits, x, vector, create_graph=True)
    probabilities = logits.detach().softmax(1)
    assert tangent is not None
    centered_tangent = tangent.detach() - (probabilities * tangent.detach()).sum(1, keepdim=True)
    return probabilities, torch.autograd.grad(logits, x, probabilities * centered_tangent)[0]
