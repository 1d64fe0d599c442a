"""The parity tolerances accept bfloat16 and float32 rounding, and reject injected errors in the meta-gradient."""

import pytest
import torch

from ds3l_fast.bench import parity, workload
from ds3l_fast.meta import optimizers
from ds3l_fast.meta.torch_internals.layers import BatchNormFunction
from ds3l_fast.solvers.iterative.parity import compare_engines
from ds3l_fast.standalone.errors import Ds3lError
from tests.support.fake_cuda import CudaDtypes
from tests.support.trainers import CPU, make_small_network, make_small_trainer


def drop_affine_tangents(monkeypatch):
    """Omit the terms of BatchNorm's JVP that come from its own weight and bias."""
    jvp = BatchNormFunction.jvp
    faulty_jvp = staticmethod(lambda ctx, dx, dw, db, *rest: jvp(ctx, dx, 0 * dw, 0 * db, *rest))
    monkeypatch.setattr(BatchNormFunction, "jvp", faulty_jvp)


def drop_input_tangent(monkeypatch):
    """Omit the term of BatchNorm's JVP that comes from the preceding layers."""
    jvp = BatchNormFunction.jvp
    monkeypatch.setattr(BatchNormFunction, "jvp", staticmethod(lambda ctx, dx, *rest: jvp(ctx, 0 * dx, *rest)))


def scale_optimizer_vjp(monkeypatch):
    vjp = optimizers.compute_optimizer_vjp
    monkeypatch.setattr(optimizers, "compute_optimizer_vjp", lambda *args, **kwargs: 1.25 * vjp(*args, **kwargs))


@pytest.mark.parametrize("inject_error", [None, drop_input_tangent, scale_optimizer_vjp])
def test_bfloat16_matches_float32_unless_error_is_injected(inject_error, monkeypatch):
    if inject_error:
        inject_error(monkeypatch)
    with CudaDtypes():
        trainer = make_small_trainer(make_small_network(True, True), base="pi", precision="bfloat16")
        differences = compare_engines(trainer, trials=4)
    failed_quantities = {difference.quantity for difference in differences if not difference.error <= difference.limit}
    assert failed_quantities == ({"meta-gradient"} if inject_error else set())
    assert len({difference.quantity for difference in differences}) == 6
    assert max(difference.limit for difference in differences) < 0.2


@pytest.mark.parametrize("inject_error", [None, drop_affine_tangents, scale_optimizer_vjp])
def test_float32_tolerance_of_deep_network_detects_injected_error(inject_error, monkeypatch):
    if inject_error:
        inject_error(monkeypatch)
    torch.manual_seed(0)
    split = workload.make_synthetic_split((3, 8, 8), 6, pool_size=32)
    options = {"compile": "off", "labeled_batch": 8, "unlabeled_batch": 8}
    fused, reference = (
        workload.make_trainer(workload.make_paper_settings("wrn-10-1", "pi", engine=engine, **options), split, CPU)
        for engine in ("fused", "reference")
    )
    reference.train_step()
    row = {"engine": "fused", "model": "wrn-10-1", "base": "pi", "precision": "float32"}
    row |= parity.measure_parity_errors(fused, reference, split)
    if inject_error:
        with pytest.raises(Ds3lError, match="disagree"):
            parity.check_parity([row])
    else:
        parity.check_parity([row])
        assert row["meta_grad_error"] > 0
