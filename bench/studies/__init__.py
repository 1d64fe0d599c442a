"""The measurements behind docs/benchmarks/. They run from a checkout, and are not in the wheel."""
