"""The open-set study, on synthetic features."""

from pathlib import Path

import numpy as np
import torch

from ds3l_fast.bench.studies.open_set import cold_start, pools, tasks
from ds3l_fast.core.labels import UNLABELED
from ds3l_fast.solvers.closed_form.fitting import fit
from tests.support.features import repeat_classes, sample_features


def test_every_ablation_runs_and_separates_synthetic_classes():
    """The ablations patch constants by name, which no type checker verifies."""
    generator, classes = torch.Generator().manual_seed(0), np.arange(200) % 5
    features = 3 * torch.randn(5, 3, 16, generator=generator)[classes] + torch.randn(200, 3, 16, generator=generator)
    collection = tasks.ImageCollection("synthetic", [Path()] * 200, classes, features.half(), None)
    task = tasks.sample_task(collection, 1, "balanced")
    metrics = pools.measure_task(task, task.fit(), ablate=True)
    assert all(metrics[name] > 80 for name in ("ds3l", *pools.ABLATIONS))


def test_cold_start_finds_every_synthetic_class():
    truth = repeat_classes(80, 40, 40, 10)
    features = sample_features(truth)
    result = fit(features, torch.full_like(truth, UNLABELED), 0)
    assert cold_start.compute_purity(result.cluster_ood_samples(), truth.numpy()) > 95
    assert min(cold_start.run_schedule(features, truth.numpy(), result, (6, 6))) > 95
