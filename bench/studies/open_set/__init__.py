"""The open-set accuracy measurements of docs/benchmarks/open-set.md."""
