"""Analyses of a fitted pool, from arrays to arrays: clusters, label issues, active learning, calibration and drift."""
