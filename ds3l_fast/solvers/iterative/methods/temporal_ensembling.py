"""Temporal Ensembling (Laine and Aila, 2017): the target is the moving average of an image's past predictions."""

from torch import Tensor

from ds3l_fast.core.settings import SettingOverrides
from ds3l_fast.solvers.iterative.methods.protocol import MethodContext

LOSS = "squared"
KEEPS_ENSEMBLE = True


def defaults(recipe: SettingOverrides) -> SettingOverrides:
    # The mean squared error is small, so its coefficient is large.
    return {"graph_targets": 0.0, "coefficient": 10.0}


def pair(batch: MethodContext) -> tuple[Tensor, Tensor]:
    # After t updates a row sums to 1 - decay^t, so this is the paper's bias correction, per image.
    target = batch.ensemble / batch.ensemble.sum(1, keepdim=True).clamp(min=1e-12)
    return batch.make_view(batch.settings.student_strength), target
