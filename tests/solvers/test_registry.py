"""Which solver the settings select, and what selecting it imports."""

import pytest

from ds3l_fast import InputError
from ds3l_fast.solvers.closed_form.solver import ClosedFormSolver
from ds3l_fast.solvers.iterative.solver import IterativeSolver
from ds3l_fast.solvers.presets import resolve_settings
from ds3l_fast.solvers.registry import get_solver
from tests.support.processes import run_python


@pytest.mark.parametrize(
    ("options", "expected_type"),
    [
        ({}, ClosedFormSolver),
        ({"base": "supervised", "seed": 3, "weights": "uniform", "compile": "off"}, ClosedFormSolver),
        ({"base": "vat"}, IterativeSolver),
        ({"steps": 50}, IterativeSolver),
        ({"finetune": True}, IterativeSolver),
        ({"model": "small"}, IterativeSolver),
    ],
)
def test_training_options_select_iterative_solver(options, expected_type):
    assert isinstance(get_solver(resolve_settings({"source": "/photos"} | options)), expected_type)


def test_closed_form_solver_requires_frozen_backbone():
    with pytest.raises(InputError, match="finetune=False"):
        resolve_settings({"source": "digits", "solver": "exact"})


def test_importing_train_and_solvers_does_not_import_meta_step():
    imports = "ds3l_fast.api.train, ds3l_fast.solvers.closed_form.solver, ds3l_fast.solvers.iterative.solver"
    process = run_python("-c", f"import sys, {imports}; print('ds3l_fast.meta.fused' in sys.modules)")
    assert process.stdout.strip() == "False", process.stderr
