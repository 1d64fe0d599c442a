"""Pseudo-Label (Lee, 2013): take a confident prediction as the image's label."""

import torch
from torch import Tensor

from ds3l_fast.core.settings import SettingOverrides
from ds3l_fast.solvers.iterative.methods.protocol import MethodContext

LOSS = "masked"


def defaults(recipe: SettingOverrides) -> SettingOverrides:
    return {"graph_targets": 0.0}


def pair(batch: MethodContext) -> tuple[Tensor, Tensor]:
    return batch.make_view(0), torch.zeros_like(batch.ensemble)
