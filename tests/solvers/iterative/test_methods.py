"""The base methods against their papers' formulas. Both engines share them, so engine parity cannot validate them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ds3l_fast.bench import workload
from ds3l_fast.meta.inputs import StepFlags
from ds3l_fast.meta.state import METRIC_SUM_NAMES
from ds3l_fast.solvers.iterative import augmentation
from ds3l_fast.solvers.iterative.objective import compute_kl_hvp
from tests.support.trainers import CPU, SEMI_SUPERVISED_METHODS, make_small_network, make_small_trainer

UNLABELED_STEP = StepFlags(unlabeled=True)


@pytest.fixture
def additive_augmentation(monkeypatch):
    """Make a view equal the image plus the strength, so that the views are distinguishable."""
    monkeypatch.setattr(augmentation, "augment_batch", lambda images, strength, *_: images.double() / 255 + strength)


def compute_autograd_kl_hvp(model, x, vector):
    probabilities = model(x).softmax(1).detach()
    return torch.autograd.functional.hvp(lambda x: -(probabilities * model(x).log_softmax(1)).sum(), x, vector)[1]


@pytest.mark.parametrize("base", SEMI_SUPERVISED_METHODS)
def test_view_target_and_loss_match_paper(base, additive_augmentation):
    student, teacher = make_small_network().double(), make_small_network().double()
    nn.init.normal_(teacher[-1].weight, std=0.1)
    options = {"student_strength": 0.5, "vat_epsilon": 0.7, "label_smoothing": 0.0, "threshold": 0.26}
    trainer = make_small_trainer(student, base=base, engine="reference", weights="uniform", coefficient=3.0, **options)
    trainer.state.ema_parameters.copy_(nn.utils.parameters_to_vector(teacher.parameters()).detach())
    trainer.pool_state.ensemble *= 0.4  # the row sum after one update
    trainer.initialize_engine()
    inputs = trainer.sample_step_inputs(0, UNLABELED_STEP)[0]
    x, _, target = trainer.engine.train_step(trainer.state, inputs, UNLABELED_STEP).unlabeled_input

    weak_view = inputs.unlabeled.batch.images.double() / 255
    expected_target = {
        "mean-teacher": teacher(weak_view).softmax(1),
        "temporal-ensembling": inputs.unlabeled.ensemble / 0.4,
    }.get(base, student(weak_view).softmax(1))
    torch.testing.assert_close(target, expected_target)

    if base == "vat":
        direction = compute_autograd_kl_hvp(student, weak_view, inputs.unlabeled.batch.normal.view(weak_view.shape))
        torch.testing.assert_close((x - weak_view).flatten(1), 0.7 * F.normalize(direction.flatten(1)))
    else:
        torch.testing.assert_close(x, weak_view if base == "pseudo-label" else weak_view + 0.5)

    prediction = student(x).softmax(1)
    if base == "vat":
        losses = (expected_target * (expected_target / prediction).log()).sum(1)
    elif base in ("pseudo-label", "fixmatch"):
        losses = -prediction[range(8), expected_target.argmax(1)].log() * (expected_target.amax(1) >= 0.26)
    else:
        losses = (prediction - expected_target).square().mean(1)
    assert losses.sum() > 0
    torch.testing.assert_close(trainer.state.metric_sums[METRIC_SUM_NAMES.index("unlabeled_loss")], 3 * losses.mean())


def test_graph_targets_of_one_replace_method_target():
    trainer = make_small_trainer(make_small_network(), base="pi", graph_targets=1.0, engine="reference")
    expected = trainer.sample_step_inputs(0, UNLABELED_STEP)[0].unlabeled.graph_target
    trainer.pool_state.update_sampling_weights = lambda alpha: None  # so that the step samples the same images
    assert trainer.train_step().unlabeled_input.target.equal(expected)


def test_sharpened_vat_perturbs_strong_view_and_targets_weak_view(additive_augmentation):
    student = make_small_network().double()
    options = {"vat_sharpening": 2.0, "vat_epsilon": 0.7, "student_strength": 0.5}
    trainer = make_small_trainer(student, base="vat", engine="reference", **options)
    unlabeled, theta = trainer.sample_step_inputs(0, UNLABELED_STEP)[0].unlabeled, trainer.state.model.theta
    x, _, target = trainer.objective.prepare_unlabeled(theta, theta, unlabeled)
    weak_view = unlabeled.batch.images.double() / 255
    torch.testing.assert_close(target, (2 * student(weak_view)).softmax(1))
    assert (x - weak_view - 0.5).flatten(1).norm(dim=1).tolist() == pytest.approx([0.7] * 8)


@pytest.mark.parametrize("use_forward_mode", [True, False])
def test_kl_hvp_matches_autograd(use_forward_mode):
    torch.manual_seed(0)
    layer, (x, vector) = nn.Linear(5, 3).double(), torch.randn(2, 4, 5, dtype=torch.float64)
    actual = compute_kl_hvp(layer, x, vector, use_forward_mode)[1]
    torch.testing.assert_close(actual, compute_autograd_kl_hvp(layer, x, vector))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_vat_direction_is_accurate_in_low_precision(precision):
    def compute_direction(precision):
        settings = workload.make_paper_settings("wrn-10-1", "vat", precision=precision, compile="off")
        trainer = workload.make_trainer(settings, workload.make_synthetic_split((3, 16, 16), 6, 16), CPU)
        network, theta = trainer.objective.network, trainer.state.model.theta
        x, vector = torch.randn(2, 16, 3, 16, 16, generator=torch.Generator().manual_seed(0)).to(theta)
        parameters = network.parameter_layout.unflatten(theta)
        return compute_kl_hvp(lambda x: network(parameters, x, x), x, vector)[1].flatten(1).double()

    assert F.cosine_similarity(compute_direction(precision), compute_direction("float64"), eps=1e-30).mean() >= 0.9
