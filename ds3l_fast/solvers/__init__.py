"""The two DS3L solvers, `closed_form` and `iterative`, behind the `Solver` protocol of `base.py`."""
