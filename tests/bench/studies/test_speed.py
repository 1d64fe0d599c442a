"""The FLOP counts of the speed studies."""

import pytest
import torch

from ds3l_fast.bench.studies.speed import components, flops


def test_supervised_step_costs_one_forward_and_one_backward_pass():
    """The backward pass costs twice the forward pass, except that the first layer has no input gradient."""
    options = {"model": "cnn", "base": "supervised", "optimizer": "sgd", "labeled_batch": 4}
    first_layer_flops, other_flops = 2 * 32 * 32 * 16 * 27, 2 * (16 * 16 * 32 * 144 + 32 * 8 * 8 * 6)
    long_run, short_run = (flops.count_run_teraflops(options | {"steps": steps}) for steps in (30, 20))
    assert (long_run - short_run) * 1e12 == pytest.approx(10 * 4 * (2 * first_layer_flops + 3 * other_flops))


def test_peak_baseline_matches_flops_of_component():
    x = torch.ones(256, 256)
    convolution, repeats = components.make_peak_flops_baseline(lambda: x @ x, torch.float32)
    assert repeats * convolution().numel() * 256 * 9 == pytest.approx(256**3)
