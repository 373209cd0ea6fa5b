"""Patches for the versions of our dependencies that do not fit together. They apply on import."""

import numpy as np

if not hasattr(np, "row_stack"):  # NumPy 2.5 dropped this alias, and numba-cuda 0.30 still looks it up
    vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
