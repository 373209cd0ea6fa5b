"""Rotary position embedding: a thread for each element."""

import math

from cuda_kernels.checks import INT32, expect, require
from cuda_kernels.dialect import cuda, float32
from cuda_kernels.primitives import rounded_product
from cuda_kernels.runtime import element, empty, launch_per_element
from refimpl.ops.types import Array


@cuda.jit
def rope_kernel(x: Array, positions: Array, frequencies: Array, gain: float, out: Array) -> None:
    _, heads, size = x.shape
    token, column = element()
    head, dim = divmod(column, size)
    pairs = len(frequencies)
    if head >= heads:
        return
    if dim >= 2 * pairs:
        out[token, head, dim] = x[token, head, dim]
        return
    pair = dim if dim < pairs else dim - pairs
    # The GPU's fast sine is useless at angles of thousands of radians. These calls are the exact ones.
    angle = rounded_product(float32(positions[token]), frequencies[pair])
    cos, sin = math.cos(angle) * gain, math.sin(angle) * gain
    a, b = x[token, head, pair], x[token, head, pair + pairs]
    out[token, head, dim] = a * cos - b * sin if dim < pairs else b * cos + a * sin


def rope(x: Array, positions: Array, frequencies: Array, gain: float = 1.0) -> Array:
    """x [T, H, D], positions [T], float32 frequencies [P] -> [T, H, D]."""
    tokens, heads, size = expect("x", x, (None, None, None))
    expect("positions", positions, (tokens,), INT32)
    (pairs,) = expect("frequencies", frequencies, (None,))
    require(2 * pairs <= size, f"{pairs} frequencies are too many for a head of {size}")
    out = empty(tokens, heads, size)
    launch_per_element(rope_kernel, tokens, heads * size, x, positions, frequencies, float(gain), out)
    return out
