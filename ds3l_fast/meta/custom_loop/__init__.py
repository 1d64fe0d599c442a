"""`MetaStep`: the meta-step on the caller's module, losses and `torch.optim` optimizer."""
