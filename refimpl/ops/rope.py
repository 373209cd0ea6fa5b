"""Rotary position embedding (RoPE)."""

import numpy as np


def rope(x: np.ndarray, positions: np.ndarray, frequencies: np.ndarray, gain: float = 1.0) -> np.ndarray:
    """Rotate each pair of dimensions (i, i + P) by position * frequency, and scale it by YaRN's `gain`.

    x [T, H, D], positions [T], float32 frequencies [P] -> [T, H, D]. Dimensions from 2P on pass through.
    Rotations add up, so a negative position undoes RoPE.
    """
    pairs = len(frequencies)
    angles = positions.astype(np.float32)[:, None, None] * frequencies  # rounded to float32, as in training
    cos, sin = np.cos(angles) * np.float32(gain), np.sin(angles) * np.float32(gain)
    a, b, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)
