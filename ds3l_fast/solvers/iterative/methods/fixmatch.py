"""FixMatch (Sohn et al., 2020): a confident prediction on a weak view labels a strong view."""

from torch import Tensor

from ds3l_fast.core.settings import SettingOverrides
from ds3l_fast.solvers.iterative.methods.protocol import MethodContext

LOSS = "masked"


def defaults(recipe: SettingOverrides) -> SettingOverrides:
    return {}  # the presets are tuned for FixMatch


def pair(batch: MethodContext) -> tuple[Tensor, Tensor]:
    return batch.make_view(batch.settings.student_strength or 1.0), batch.predict_student(batch.make_view(0))
