"""The commands that reproduce the figures in docs/benchmarks.md."""
