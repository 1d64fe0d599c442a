"""The fused engine against the reference engine."""

import pytest
import timm
import torch
from torch import nn
from torch.utils import _pytree as pytree

from ds3l_fast.bench import workload
from ds3l_fast.meta.inputs import StepFlags
from tests.support.trainers import (
    SEMI_SUPERVISED_METHODS,
    assert_trainers_match,
    make_small_network,
    make_small_trainer,
    make_trainer_pair,
)


@pytest.mark.parametrize("has_stateful_layers", [False, True], ids=["stateless", "batchnorm-dropout"])
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize("base", SEMI_SUPERVISED_METHODS)
def test_twenty_steps_match_reference(base, optimizer, has_stateful_layers):
    module = make_small_network(batch_norm=has_stateful_layers, dropout=has_stateful_layers)
    meta_grads = assert_trainers_match(*make_trainer_pair(module, base=base, optimizer=optimizer, lr=1e-4), steps=20)
    if base in ("fixmatch", "pseudo-label"):  # the threshold must mask some examples, but not all
        assert 0.05 < (meta_grads == 0).double().mean() < 0.95


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "muon", "rotation": 0.5, "meta_every": 3, "start": 0.003, "labeled_batch": 6},
        {"graph_targets": 1.0, "augment": "digits", "gate_slope": 1.0},
        {"graph_targets": 0.5, "gate_input": "softmax", "gate_hidden": 5, "gate_normalise": False, "noise": 0.1},
    ],
)
def test_recipe_options_match_reference(options):
    module = make_small_network(batch_norm=True, num_outputs=8 if "rotation" in options else 4)
    assert_trainers_match(*make_trainer_pair(module, base="pi", **options), steps=20)


@pytest.mark.parametrize(
    ("name", "size_options"),
    [
        ("resnet10t", {"channels": (4, 4, 8, 8)}),
        ("vit_tiny_patch16_224", {"img_size": 32, "depth": 2, "embed_dim": 24}),
    ],
)
def test_fine_tuned_backbone_matches_reference(name, size_options):
    torch.manual_seed(0)
    module = timm.create_model(name, num_classes=4, drop_rate=0.1, **size_options)
    split = workload.make_synthetic_split((3, 32, 32), 4, 24)
    fused, reference = make_trainer_pair(module, split, base="pi", optimizer="sgd")
    assert fused.settings.engine == "fused"
    assert_trainers_match(fused, reference, steps=3)


def test_module_with_eval_mode_child_matches_reference():
    module = nn.Sequential(make_small_network(batch_norm=True).eval())
    assert_trainers_match(*make_trainer_pair(module, base="pi"), steps=2)


def test_only_labeled_images_update_running_stats():
    fused, reference = make_trainer_pair(make_small_network(batch_norm=True), base="vat")
    assert_trainers_match(fused, reference, steps=3)
    reference.train_step()  # the fused engine has already run the next labeled batch
    torch.testing.assert_close(fused.state.running_stats, reference.state.running_stats)


def test_compiled_step_matches_reference_without_graph_breaks_or_recompiles():
    from torch._dynamo.utils import counters

    counters.clear()
    options = {"precision": "float32", "compile": "on", "optimizer": "sgd", "lr_schedule": "trapezoid", "ramp": 0.01}
    fused, reference = make_trainer_pair(make_small_network(batch_norm=True, dropout=True), base="pi", **options)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_trainers_match(fused, reference, steps=1, tolerance=1e-3)
        graph_count = counters["stats"]["unique_graphs"]
        other_seed = make_small_trainer(make_small_network(batch_norm=True, dropout=True), base="pi", seed=1, **options)
        for _ in range(5):
            fused.train_step()
            other_seed.train_step()
    assert graph_count == counters["stats"]["unique_graphs"] > 0
    assert not counters["graph_break"]


@pytest.mark.parametrize("base", SEMI_SUPERVISED_METHODS)
def test_step_has_no_host_sync(base):
    """The meta device raises on `.item()` and on any operation with a CPU tensor."""
    module = make_small_network(batch_norm=True, dropout=True, num_outputs=8)
    trainer = make_small_trainer(module, base=base, rotation=1.0, optimizer="muon", precision="bfloat16")
    flags = StepFlags(auxiliary=True, unlabeled=True, meta=True)
    cpu_tensors = trainer.state, trainer.sample_step_inputs(0, flags)[0]
    state, inputs = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), cpu_tensors)
    trainer.classifier.to("meta")
    assert trainer.engine.train_step(state, inputs, flags).meta_grad.is_meta
