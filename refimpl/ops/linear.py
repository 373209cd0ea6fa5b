"""Matrix products and table look-ups, on weights that may still be in their stored type."""

from collections.abc import Iterator

import numpy as np

from refimpl.ops.activations import gate
from refimpl.ops.formats.weights import Matrix, widened
from refimpl.ops.types import Activation

SLICE = 1 << 20  # weights widened at a time: a few MiB, which stay in the processor's cache while they are used
FEW_TOKENS = 5  # up to here, matrix-vector products beat a matrix product, for which BLAS first repacks the weights


def linear(x: np.ndarray, weight: Matrix) -> np.ndarray:
    """x [T, in] times weight [out, in], transposed -> [T, out]."""
    if 1 < len(x) <= FEW_TOKENS:
        return token_by_token(x, weight)
    if isinstance(weight, np.ndarray) and weight.dtype == np.float32:
        return (weight @ x.T).T  # x @ weight.T, but BLAS is quicker with the large operand first
    return np.concatenate([rows @ x.T for rows in _slices(weight)]).T


def token_by_token(x: np.ndarray, weight: Matrix) -> np.ndarray:
    """`linear` as one matrix-vector product for each token, whose bits then do not depend on the other tokens."""
    columns = np.ascontiguousarray(x)[:, :, None]
    return np.concatenate([rows @ columns for rows in _slices(weight)], axis=1)[:, :, 0]


def _slices(weight: Matrix) -> Iterator[np.ndarray]:
    """The weight in float32, a few rows at a time, so that a memory-mapped model is never widened whole."""
    step = max(1, SLICE // weight.shape[1])
    for row in range(0, len(weight), step):
        yield widened(weight[row : row + step])


def linears(x: np.ndarray, *weights: Matrix) -> tuple[np.ndarray, ...]:
    """`linear` with each of several weights. It is an op of its own so that a GPU can do them in one launch."""
    return tuple(linear(x, weight) for weight in weights)


def gated_mlp(
    x: np.ndarray, gate_proj: Matrix, up_proj: Matrix, down_proj: Matrix, activation: Activation
) -> np.ndarray:
    """The MLP: SwiGLU, or GeGLU with "gelu". x [T, E], gate_proj and up_proj [F, E], down_proj [E, F] -> [T, E]."""
    return linear(gate(linear(x, up_proj), linear(x, gate_proj), activation), down_proj)


def embed(table: Matrix, ids: np.ndarray) -> np.ndarray:
    """Embedding look-up: table [V, E], ids [T] -> float32 [T, E]. Only the rows asked for are read."""
    return widened(table[ids])
