"""RMS normalisation."""

import numpy as np


def rms_norm(x: np.ndarray, weight: np.ndarray | None, eps: float) -> np.ndarray:
    """x / sqrt(mean(x^2) + eps) * weight, over the last axis. [..., E], float32 [E] or None -> [..., E]."""
    mean_square = np.einsum("...i,...i->...", x, x)[..., None] / np.float32(x.shape[-1])
    normed = x / np.sqrt(mean_square + np.float32(eps))
    return normed if weight is None else normed * weight
