"""The closed-form solver's model as an `nn.Module`: a frozen backbone, and the parameters fitted to its features."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ds3l_fast.core.settings import Settings
from ds3l_fast.models.classifier import BufferDict, OpenSetClassifier
from ds3l_fast.models.frozen_backbone import FrozenBackbone
from ds3l_fast.solvers.closed_form.model import predict_with_embeddings


class ClosedFormClassifier(OpenSetClassifier):
    """If `frozen` is None, it takes only features, which is all that fitting needs."""

    def __init__(
        self,
        settings: Settings,
        classes: Sequence[str],
        shape: Sequence[int],
        frozen: FrozenBackbone | None,
        tensors: dict[str, Tensor],
    ) -> None:
        super().__init__(settings, classes, shape, frozen)
        self.solution = BufferDict(tensors)

    @property
    def device(self) -> torch.device:
        return next(self.solution.buffers()).device

    def compute_outputs(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return `probabilities`, `seen_score`, `confidence` and `embedding` of `inputs` [N, layers, width]."""
        return predict_with_embeddings(self.solution.to_dict(), inputs)
