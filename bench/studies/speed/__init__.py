"""The time and memory measurements of docs/benchmarks/performance.md."""
