"""The per-image tables of the unlabeled pool that change during training."""

import torch
from torch import Tensor

from ds3l_fast.solvers.iterative.batches import RawBatch, UnlabeledBatch, WeightInputs
from ds3l_fast.solvers.iterative.objective import SemiSupervisedObjective
from ds3l_fast.solvers.iterative.weight_net import STEP_INPUTS


class PoolState:
    """Tables with one row per pool image. A table that the base method does not read has no rows.

    Args:
        objective: Provides the settings, the base method and the weight net.
        pool_size: The number of pool images.
        like: Has the device and dtype of the tables.
        seen_mask: [pool_size], the true seen-class mask. It is required only with weights="oracle".
        index_device: The device on which pool indices are sampled.
    """

    def __init__(
        self,
        objective: SemiSupervisedObjective,
        pool_size: int,
        like: Tensor,
        seen_mask: Tensor | None,
        index_device: torch.device,
    ) -> None:
        self._objective, settings = objective, objective.settings
        self.keeps_ensemble = settings.uses_pool and getattr(objective.method, "KEEPS_ENSEMBLE", False)
        self.fixed_weight = like.new_ones(pool_size)
        if settings.weights == "oracle":
            assert seen_mask is not None
            self.fixed_weight = seen_mask.to(like)
        self.seen_score, self.importance = like.new_zeros(pool_size), like.new_ones(pool_size)
        self.graph_target = like.new_zeros(pool_size if settings.graph_targets else 0, objective.num_classes)
        self.ensemble = like.new_zeros(pool_size if self.keeps_ensemble else 0, objective.num_classes)
        self.embedding = like.new_zeros(pool_size, objective.weight_net.embedding_size)
        self.sampling_cdf = torch.arange(1, pool_size + 1, dtype=torch.float64, device=index_device)  # unnormalized

    def state_dict(self) -> dict[str, Tensor]:
        """Return the tables, not copies, by checkpoint key. Changing a key requires a migration."""
        return {
            "seen_score": self.seen_score,
            "importance": self.importance,
            "graph_target": self.graph_target,
            "ensemble": self.ensemble,
        } | ({"embedding": self.embedding} if self.embedding.numel() else {})

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        """Copy every table from `tensors`, which must have all keys of `state_dict`."""
        self.update_tables({key: tensors[key] for key in self.state_dict()})

    def update_tables(self, values: dict[str, Tensor]) -> None:
        """Overwrite the tables that `values` names by checkpoint key. Tables with no rows stay empty."""
        tables = self.state_dict()
        for key, value in values.items():
            if tables[key].numel():
                tables[key].copy_(value)
        inverse_importance = self.importance.to(self.sampling_cdf).reciprocal()
        torch.cumsum(inverse_importance, 0, out=self.sampling_cdf)

    def update_sampling_weights(self, alpha: Tensor) -> None:
        """Sample images roughly in proportion to their weights under `alpha`, to avoid passes on near-zero weights."""
        settings, weights = self._objective.settings, self.fixed_weight
        if settings.weights == "uniform" or not settings.focus:
            return
        if settings.weights == "learned":
            if settings.gate_input in STEP_INPUTS:
                return
            weights = self._objective.weight_net(alpha, self.graph_target, self.seen_score, self.embedding)
        weights = weights + 1e-12
        self.update_tables({"importance": 1 / (1 - settings.focus + settings.focus * weights / weights.mean())})

    def gather_weight_inputs(self, indices: Tensor) -> WeightInputs:
        return WeightInputs(
            self.seen_score[indices], self.importance[indices], self.fixed_weight[indices], self.embedding[indices]
        )

    def attach_targets(self, batch: RawBatch, indices: Tensor) -> UnlabeledBatch:
        """Return `batch` with the stored targets at its pool `indices` [N], or zeros for a table with no rows."""

        def gather_rows(table: Tensor) -> Tensor:
            return table[indices] if len(table) else table.new_zeros(len(indices), table.shape[1])

        return UnlabeledBatch(batch, gather_rows(self.graph_target), gather_rows(self.ensemble))

    def update_ensemble_targets(self, indices: Tensor, probabilities: Tensor) -> None:
        """Accumulate the finite `probabilities` [N, C] into `ensemble` at the sorted pool `indices` [N]."""
        previous, decay = self.ensemble[indices], self._objective.settings.ensemble_decay
        updated = torch.where(probabilities.isfinite(), probabilities.lerp(previous, decay), previous)
        # A repeated index writes its first row each time, so the result does not depend on the order of the writes.
        self.ensemble[indices] = updated[torch.searchsorted(indices, indices)]
