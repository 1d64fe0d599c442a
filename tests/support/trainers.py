"""Small float64 trainers on synthetic images, for comparing the engines."""

import copy
from dataclasses import replace

import torch
from torch import nn

from ds3l_fast.bench import workload
from ds3l_fast.core.distributed import SINGLE_PROCESS
from ds3l_fast.core.settings import BASE_METHODS, Settings
from ds3l_fast.solvers.iterative.parity import compare_trajectories

SEMI_SUPERVISED_METHODS = [base for base in BASE_METHODS if base != "supervised"]
CPU = torch.device("cpu")
SPLIT = workload.make_synthetic_split((3, 8, 8), 4, 24)


def make_small_network(batch_norm=False, dropout=False, num_outputs=4):
    torch.manual_seed(1)
    norm = [nn.BatchNorm2d(6)] if batch_norm else []
    flatten = [nn.Dropout2d(0.2), nn.Flatten(), nn.Dropout(0.3)] if dropout else [nn.Flatten()]
    return nn.Sequential(
        nn.Conv2d(3, 6, 3, padding=1), *norm, nn.MaxPool2d(3, 2, 1), nn.ELU(), *flatten, nn.Linear(96, num_outputs)
    )


def make_small_trainer(module, split=SPLIT, distributed=SINGLE_PROCESS, device=CPU, fallbacks=None, **options):
    defaults = {"source": "tensors", "model": "module", "precision": "float64", "compile": "off", "steps": 1000}
    defaults |= {"start": 0.0, "labeled_batch": 8, "unlabeled_batch": 8, "lr_schedule": "constant", "threshold": 0.0}
    return workload.make_trainer(Settings(**defaults | options), split, device, module, distributed, fallbacks)


def make_trainer_pair(module, split=SPLIT, **options):
    """Return a fused and a reference trainer. A confidence threshold is set so that it masks about half of the pool."""
    if options.get("base") in ("fixmatch", "pseudo-label"):
        probabilities = copy.deepcopy(module)(split.pool.read_batch() / 255).detach().softmax(1)
        options["threshold"] = float(probabilities.amax(1).median())
    fused = make_small_trainer(module, split, **options)
    return fused, workload.make_trainer(replace(fused.settings, engine="reference"), split, CPU, module)


def assert_trainers_match(fused, reference, steps, tolerance=1e-8):
    """Take `steps` steps with both trainers, and return the reference's concatenated meta-gradients."""
    comparison = compare_trajectories(fused, reference, steps)
    assert all(error <= tolerance for error in comparison.errors.values()), comparison.errors
    assert fused.state.model.step_count == steps
    return comparison.reference_meta_gradients
