"""The supervised head: kernel ridge regression onto one-hot labels."""

import torch
from torch import Tensor

from ds3l_fast.data.sampling import interleave_classes
from ds3l_fast.solvers.closed_form.model import compute_kernel

RIDGE = 0.1
MAX_CENTERS = 768  # beyond this many labels, the solution is restricted to a class-balanced subset (Nystrom)


class KernelRidge:
    """Solves the regression for any sample weights, so that all folds share the kernel matrix.

    Args:
        principal: [labels, principal] coordinates.
        columns: [labels] class indices.
        column_count: The number of outputs.
    """

    def __init__(self, principal: Tensor, columns: Tensor, column_count: int) -> None:
        self.centers = principal[interleave_classes(columns)[:MAX_CENTERS]]
        self._columns, self._column_count = columns, column_count
        gram = compute_kernel(self.centers.double(), self.centers.double()) + 1e-4 * torch.eye(len(self.centers))
        factor, identity = torch.linalg.cholesky(gram), torch.eye(len(gram), dtype=gram.dtype)
        self._whitening = torch.linalg.solve_triangular(factor.T, identity, upper=True).float()
        self._features = compute_kernel(principal, self.centers) @ self._whitening

    def solve(self, weights: Tensor) -> Tensor:
        """Return [centers, columns] coefficients for the sample `weights` [labels]. A weight of 0 holds a label out."""
        counts = torch.zeros(self._column_count).index_add(0, self._columns, weights)
        weights = weights * counts[counts > 0].median() / counts[self._columns].clamp(min=1e-6)  # balanced classes
        weighted = self._features * weights[:, None]
        targets = torch.zeros(self._column_count, len(self.centers)).index_add(0, self._columns, weighted)
        gram = weighted.T @ self._features + RIDGE * torch.eye(len(self.centers))
        return self._whitening @ torch.cholesky_solve(targets.T, torch.linalg.cholesky(gram))
