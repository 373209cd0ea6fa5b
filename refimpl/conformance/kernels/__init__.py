"""Checks of another engine's kernels against the NumPy ops."""
