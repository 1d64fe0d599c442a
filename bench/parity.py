"""Checks that the fused engine's meta-gradient matches the reference's, up to rounding error."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ds3l_fast.bench.workload import make_trainer
from ds3l_fast.core.device import configure_cuda_math
from ds3l_fast.data.split import Split
from ds3l_fast.solvers.iterative.parity import compare_engines, measure_meta_gradient_error
from ds3l_fast.solvers.iterative.trainer import Trainer
from ds3l_fast.standalone.errors import Ds3lError

TOLERANCES = {"float64": 1e-8, "float32": 1e-3}  # of the meta-gradient's relative error
# A single bfloat16 step is too noisy, so the mean of this many is compared. See `solvers.iterative.parity`.
BFLOAT16_TRIAL_COUNT = 32
# A deep network has so many ReLU inputs near zero that perturbing its parameters by machine epsilon changes the
# reference's own meta-gradient by more than TOLERANCES["float32"]. The limit is then this multiple of that change.
ROUNDING_ERROR_FACTOR = 5
# In a small batch, one ReLU input that changes sign can cause an error up to this. The check is repeated in float64.
MAX_RELU_FLIP_ERROR = 0.1


def measure_parity_errors(fused: Trainer, reference: Trainer, split: Split) -> dict[str, float | None]:
    """Return the relative errors of the meta-gradient of `fused` and their limits, by the keys of a benchmark row.

    A bfloat16 trainer is checked twice: as it is, and in float32. Both trainers take further steps on `split`.
    """

    def clone_trainer(trainer: Trainer, **changes: Any) -> Trainer:
        return make_trainer(replace(trainer.settings, **changes), split, trainer.classifier.device)

    error = limit = float64_error = None
    if fused.objective.network.precision == torch.bfloat16:
        # Under the timed step's TF32 flags: other flags would make cuDNN autotune during a graph capture.
        results = compare_engines(fused, BFLOAT16_TRIAL_COUNT)
        comparisons = [result for result in results if result.quantity == "meta-gradient"]
        error, limit = comparisons[0].error, comparisons[0].limit
        fused.reset(fused.labeled, uses_pool=True)
        fused = clone_trainer(fused, precision="float32", compile="off", cuda_graph=False)
    with configure_cuda_math():
        full_precision_error = measure_meta_gradient_error(fused, reference)
        rounding_error = measure_meta_gradient_error(
            clone_trainer(reference), reference, perturbation=torch.finfo(reference.classifier.dtype).eps
        )
        if _compute_error_limit("float32", rounding_error) < full_precision_error <= MAX_RELU_FLIP_ERROR:
            float64_error = measure_meta_gradient_error(
                clone_trainer(fused, precision="float64"), clone_trainer(reference, precision="float64")
            )
    matches_in_float64 = float64_error is not None and float64_error <= TOLERANCES["float64"]
    full_precision_limit = max(
        _compute_error_limit(str(reference.classifier.dtype).removeprefix("torch."), rounding_error),
        MAX_RELU_FLIP_ERROR * matches_in_float64,
    )
    return {
        "meta_grad_error": full_precision_error if error is None else error,
        "meta_grad_limit": full_precision_limit if limit is None else limit,
        "full_precision_error": full_precision_error,
        "full_precision_limit": full_precision_limit,
        "rounding_error": rounding_error,
        "float64_error": float64_error,
    }


def check_parity(rows: Sequence[Mapping[str, Any]]) -> None:
    """Raise Ds3lError if a parity error in the benchmark `rows` exceeds its limit or is NaN."""
    for row in (row for row in rows if row["engine"] == "fused"):
        for name, precision in ("meta_grad", row["precision"]), ("full_precision", "full precision"):
            if not (error := row[f"{name}_error"]) <= (limit := row[f"{name}_limit"]):
                raise Ds3lError(
                    f"The engines disagree on {row['model']} with {row['base']}: in {precision} the meta-gradient's "
                    f"relative error is {error:.1e}, over the limit of {limit:.1e}."
                )


def _compute_error_limit(precision: str, rounding_error: float) -> float:
    return max(TOLERANCES[precision], ROUNDING_ERROR_FACTOR * rounding_error)
