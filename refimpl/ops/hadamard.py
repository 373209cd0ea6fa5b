"""The Walsh-Hadamard transform, which keys and queries go through in q8_0 and q4_0."""

from functools import cache

import numpy as np


@cache
def _matrix(size: int) -> np.ndarray:
    """The orthonormal Hadamard matrix [size, size], for a power of two."""
    signs = np.ones((1, 1))
    while len(signs) < size:
        signs = np.block([[signs, signs], [signs, -signs]])
    return (signs / np.sqrt(size)).astype(np.float32)


def hadamard(x: np.ndarray) -> np.ndarray:
    """Transform each head [..., D] -> [..., D]. It spreads outliers, keeps dot products, and is its own inverse.

    If D is no power of two, the head is transformed in equal spans: the largest power of two that divides D.
    """
    span = x.shape[-1] & -x.shape[-1]
    return (x.reshape(-1, span) @ _matrix(span)).reshape(x.shape)
