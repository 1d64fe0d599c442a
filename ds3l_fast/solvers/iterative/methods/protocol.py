"""The interface of a base method: the semi-supervised loss that DS3L weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from ds3l_fast.core.settings import SettingOverrides, Settings


@dataclass(frozen=True)
class MethodContext:
    """The argument of a base method's `pair`: operations on one batch of N unlabeled inputs.

    Each call uses new random numbers, and no result requires a gradient.

    Attributes:
        settings: The run's settings.
        make_view: Returns the batch augmented at a strength, where 0 is the weak view and 1 the strong one.
        predict_student: Returns the class probabilities [N, C] of a view under the current parameters.
        predict_teacher: The same under the parameters' exponential moving average.
        compute_kl_hvp: Returns a view's probabilities, and VAT's Hessian-vector product for a random vector.
        ensemble: [N, C], decayed sums of past predictions. Zero unless the method sets `KEEPS_ENSEMBLE = True`.
        draw_uniform: `draw_uniform(*shape)` returns uniform random numbers [N, *shape] in [0, 1).
        draw_normal: The same from the standard normal distribution.
    """

    settings: Settings
    make_view: Callable[[float], Tensor]
    predict_student: Callable[[Tensor], Tensor]
    predict_teacher: Callable[[Tensor], Tensor]
    compute_kl_hvp: Callable[[Tensor], tuple[Tensor, Tensor]]
    ensemble: Tensor
    draw_uniform: Callable[..., Tensor]
    draw_normal: Callable[..., Tensor]


class BaseMethod(Protocol):
    """The attributes of a base method. An optional `defaults(recipe)` returns overrides of the preset's `recipe`."""

    LOSS: str  # one of `kernels.reference.LOSS_KINDS`

    def pair(self, batch: MethodContext) -> tuple[Tensor, Tensor]:
        """Return the view of `batch` to train on and its target [N, C]. A zero row means the view's own prediction."""


def get_default_graph_targets(recipe: SettingOverrides) -> float:
    """Return the `graph_targets` setting under `recipe` for a method whose soft targets come from the model.

    Without graph targets, the model and its targets drift together on `digits`, and end below the supervised model.
    """
    return 0.3 if recipe["source"] == "digits" and recipe["preset"] != "paper" else 0.0
