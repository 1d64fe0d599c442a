"""Tracing, graph rewrites and stream scheduling.

This package and `core.torch_compat` hold all use of torch's private API. Check them first after a torch upgrade.
"""
