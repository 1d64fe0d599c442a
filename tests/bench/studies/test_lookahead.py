"""The lookahead study's tasks and weighting variants."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ds3l_fast.bench.studies.lookahead import pools, variants
from ds3l_fast.core.settings import Settings
from ds3l_fast.solvers.iterative.weight_net import WeightNet

CLASSES = np.arange(1500) % 5
CENTERS = torch.tensor([[0.0, 0], [9, 0], [0, 9], [9, 1], [1, 9]])  # classes 1 and 3 are similar, as are 2 and 4
FEATURES = CENTERS[np.r_[CLASSES, CLASSES[: pools.CORRUPTED_COUNT]]].repeat(1, 4)
NOISE = torch.randn(FEATURES.shape, generator=torch.Generator().manual_seed(0))
SOURCE = pools.FeatureSource(CLASSES, FEATURES + NOISE, np.arange(pools.CORRUPTED_COUNT))
KINDS, SEEDS = st.sampled_from(pools.POOL_KINDS), st.integers(0, 1000)


@given(KINDS, SEEDS)
def test_task_subsets_share_no_source_image(kind, seed):
    split, extra_labeled, test = pools.sample_task(SOURCE, kind, seed)
    originals = torch.cat([subset.rows for subset in (split.labeled, split.pool, extra_labeled, test)]) % len(CLASSES)
    assert len(originals.unique()) == len(originals)


@given(KINDS, SEEDS)
def test_pool_has_requested_unseen_ratio(kind, seed):
    split = pools.sample_task(SOURCE, kind, seed).split
    assert 1 - split.seen.float().mean() == pytest.approx(pools.RATIOS.get(kind, 0.6), abs=0.01)


@given(SEEDS)
def test_similar_pool_labels_one_class_of_each_similar_pair(seed):
    classes = set(pools.sample_task(SOURCE, "similar", seed).split.classes)
    assert len({"1", "3"} & classes) == len({"2", "4"} & classes) == 1


@pytest.mark.parametrize("name", [name for name in variants.VARIANTS if name != "Supervised"])
def test_only_learned_variants_update_weight_net(name):
    variant = variants.VARIANTS[name]
    short_variant = replace(variant, options=variant.options | {"steps": 10})
    trainer = variants.train_variant(short_variant, pools.sample_task(SOURCE, "0.6", 0), seed=0)
    changed_count = (trainer.state.weight_net.theta != trainer.objective.weight_net.initial_parameters).sum()
    if variant.uses_all_signals:
        assert changed_count > variants.SIGNAL_COUNT
    else:
        assert changed_count == (2 if name.startswith("Learned") else 0)


def test_multi_signal_weight_net_starts_equal_to_weight_net():
    settings, signals = Settings(gate_slope=2.0, gate_bias=-3.0), torch.randn(9, variants.SIGNAL_COUNT)
    single = WeightNet(settings, 3)
    multiple = variants.MultiSignalWeightNet(settings, variants.WeightingVariant(uses_all_signals=True))
    expected = (2 * signals[:, 0] - 3).sigmoid()
    torch.testing.assert_close(single(single.initial_parameters, signals, signals[:, 0]), expected)
    torch.testing.assert_close(multiple(multiple.initial_parameters, signals, signals), expected)


def test_extra_labels_affect_weight_net():
    task = pools.sample_task(SOURCE, "0.6", 0)
    mislabeled = task._replace(extra_labeled=replace(task.extra_labeled, labels=task.extra_labeled.targets.flip(0)))
    variant = variants.WeightingVariant({"steps": 10}, uses_extra_labels=True)
    first, second = (variants.train_variant(variant, case, 0).state.weight_net.theta for case in (task, mislabeled))
    assert not first.allclose(second)
