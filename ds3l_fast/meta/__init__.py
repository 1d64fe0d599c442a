"""The DS3L meta-step on any `nn.Module`, independent of settings and image handling.

`meta_gradient` defines the meta-gradient. `reference` and `fused` are two implementations of the step around it.
"""
