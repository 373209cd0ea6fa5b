"""Benchmarks of a whole model with its cache."""
