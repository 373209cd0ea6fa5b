"""Matrix products and table look-ups, on weights that may still be in their stored type."""

import numpy as np

WIDEN_AT_ONCE = 1 << 20  # elements: a few MiB, so that a widened slice is still in the processor's cache when used


def linear(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """x [T, in] times weight [out, in], transposed -> [T, out].

    A 16-bit weight is widened a slice at a time, so a memory-mapped model never needs its float32 size in memory.
    """
    if weight.dtype == np.float32:
        return (weight @ x.T).T  # x @ weight.T, but BLAS is quicker with the large operand first
    step = max(1, WIDEN_AT_ONCE // weight.shape[1])
    slices = (weight[row : row + step].astype(np.float32) for row in range(0, len(weight), step))
    return np.concatenate([rows @ x.T for rows in slices]).T


def embed(table: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """table [V, E], ids [T] -> float32 [T, E]. Only the rows asked for are read."""
    return table[ids].astype(np.float32, copy=False)
