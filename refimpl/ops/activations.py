"""Activation functions, gating and soft capping. All are elementwise."""

import math

import numpy as np

from refimpl.ops.types import Activation


def sigmoid(x: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):  # 1 / infinity is the right answer
        return 1 / (1 + np.exp(-x))


def silu(x: np.ndarray) -> np.ndarray:
    return x * sigmoid(x)


def gelu(x: np.ndarray) -> np.ndarray:
    """GELU, in its tanh approximation."""
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def softplus(x: np.ndarray) -> np.ndarray:
    return np.logaddexp(x, 0)


ACTIVATIONS = {"silu": silu, "gelu": gelu, "sigmoid": sigmoid, "softplus": softplus}


def gate(x: np.ndarray, gates: np.ndarray, activation: Activation) -> np.ndarray:
    """Gating, as in SwiGLU: x * activation(gates). x [..., F], gates [..., F] or [..., 1] -> [..., F]."""
    return x * ACTIVATIONS[activation](gates)


def soft_cap(x: np.ndarray, cap: float) -> np.ndarray:
    """Soft capping: squeeze x, of any shape, smoothly into (-cap, cap)."""
    return np.tanh(x / np.float32(cap)) * np.float32(cap)
