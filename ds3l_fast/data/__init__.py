"""Datasets and splits: built-in datasets, image directories, preprocessing and leakage checks."""
