"""The closed-form solver (`solver=exact`): DS3L on frozen features. Start at `fitting.py`.

`solver.py` adapts it to `train`, and `estimator.py` to scikit-learn's interface.
"""
