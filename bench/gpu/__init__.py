"""The jobs of `bench/gpu_check.py`, and the scheduler that runs them."""
