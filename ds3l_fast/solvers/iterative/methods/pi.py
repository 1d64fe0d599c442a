"""Π-model (Laine and Aila, 2017): two views of an image should get the same prediction."""

from torch import Tensor

from ds3l_fast.core.settings import SettingOverrides
from ds3l_fast.solvers.iterative.methods.protocol import MethodContext, get_default_graph_targets

LOSS = "squared"


def defaults(recipe: SettingOverrides) -> SettingOverrides:
    # The mean squared error is small, so its coefficient is large.
    return {"graph_targets": get_default_graph_targets(recipe), "coefficient": 10.0}


def pair(batch: MethodContext) -> tuple[Tensor, Tensor]:
    return batch.make_view(batch.settings.student_strength), batch.predict_student(batch.make_view(0))
