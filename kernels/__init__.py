"""Triton kernels, and in `reference` their PyTorch equivalents, which run on a CPU."""
