"""Compares learned weighting networks with fixed ones."""
