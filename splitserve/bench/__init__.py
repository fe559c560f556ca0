"""Benchmarks. Each figure is taken beside its ceiling or baseline, in the same run."""
