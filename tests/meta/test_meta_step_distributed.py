"""`MetaStep` under DistributedDataParallel. torchrun executes this file on each rank."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ds3l_fast import MetaStep
from tests.support.processes import run_torchrun

pytestmark = pytest.mark.slow


def train_modules(model, weight_net, batches):
    optimizer, weight_optimizer = torch.optim.Adam(model.parameters(), 0.1), torch.optim.SGD(weight_net.parameters(), 9)
    meta_step = MetaStep(model, optimizer, partial(F.cross_entropy, reduction="none"), F.cross_entropy)
    for inner, outer in batches:
        optimizer.zero_grad()
        weight_optimizer.zero_grad()
        F.cross_entropy(model(outer[0]), outer[1]).backward()
        meta_step(inner, outer, lambda outputs, _: weight_net(outputs)[:, 0].sigmoid())
        weight_optimizer.step()


def compare_with_single_process():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    expected = nn.ModuleList([nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)), nn.Linear(3, 1)])
    actual, rank = copy.deepcopy(expected), dist.get_rank()
    batches = [[(torch.randn(8, 4), torch.randint(3, (8,))) for _ in range(2)] for _ in range(3)]
    train_modules(*expected, batches)
    shards = [[(x[rank::2], labels[rank::2]) for x, labels in pair] for pair in batches]
    train_modules(*map(DistributedDataParallel, actual), shards)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=1e-8, atol=1e-10)
    dist.destroy_process_group()


def test_two_ranks_match_one_process_on_the_whole_batch():
    process = run_torchrun(__file__)
    assert process.returncode == 0, process.stderr


if __name__ == "__main__":
    compare_with_single_process()
