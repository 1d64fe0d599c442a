"""The iterative solver (`solver=steps`): DS3L by stochastic gradient descent, on the engines of `meta`."""
