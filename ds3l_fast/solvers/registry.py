"""Maps the `solver` setting to its implementation, which is imported on first use."""

from importlib import import_module

from ds3l_fast.core.settings import Settings
from ds3l_fast.solvers.base import Solver

SOLVER_MODULES = {"exact": "ds3l_fast.solvers.closed_form.solver", "steps": "ds3l_fast.solvers.iterative.solver"}


def get_solver(settings: Settings) -> Solver:
    """Return the solver that `settings.solver` names."""
    return import_module(SOLVER_MODULES[settings.solver]).SOLVER
