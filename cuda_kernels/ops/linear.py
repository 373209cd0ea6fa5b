"""Matrix products and table look-ups. One token has a kernel of its own, and a batch goes to cuBLAS."""

import numpy as np

from cuda_kernels.checks import INT32, WEIGHT_TYPES, expect, require
from cuda_kernels.dialect import NAN, Kernel, block_index, cuda, device_function, specialised
from cuda_kernels.ops.dot import make_dot, plan_dot
from cuda_kernels.primitives import WIDEN, to_bfloat
from cuda_kernels.runtime import backend, ceil_div, element, empty, launch, launch_per_element
from refimpl.ops.types import Array


@specialised
def make_matvec_kernel(dtype: str, wide: bool, threads: int) -> Kernel:
    dot = make_dot(dtype, wide, threads)

    @cuda.jit
    def matvec_kernel(x: Array, weight: Array, out: Array) -> None:
        first = 2 * block_index()[0]
        second = min(first + 1, len(weight) - 1)
        sums = dot(x[0], weight[first], weight[second])
        if cuda.threadIdx.x == 0:
            out[0, first], out[0, second] = sums

    return matvec_kernel


@device_function
def _unchanged(x: float) -> float:
    return x


@specialised
def make_split_kernel(dtype: str) -> Kernel:
    narrow = to_bfloat if dtype == "bfloat16" else _unchanged  # storing rounds to float16
    widen = WIDEN[dtype]

    @cuda.jit
    def split_kernel(x: Array, parts: Array) -> None:
        token, column = element()
        if column < x.shape[1]:
            parts[0, token, column] = narrow(x[token, column])
            parts[1, token, column] = narrow(x[token, column] - widen(parts[0, token, column]))

    return split_kernel


def _batch_product(x: Array, weight: Array) -> Array:
    """cuBLAS wants x in the weights' type, and bfloat16 would keep just 8 of its 24 bits.

    So x becomes two rows: its rounded value, and what the rounding lost. For a batch of one chunk the time goes to
    reading the weights, and that is still done once.
    """
    if weight.dtype == np.float32:
        return backend().matmul(backend().arrays.ascontiguousarray(x), weight)
    tokens, inputs = x.shape
    parts = empty(2, tokens, inputs, dtype=weight.dtype)
    launch_per_element(make_split_kernel(weight.dtype.name), tokens, inputs, x, parts)
    products = backend().matmul(parts.reshape(2 * tokens, inputs), weight)
    return products[:tokens] + products[tokens:]


def linear(x: Array, weight: Array) -> Array:
    """x [T, in] times weight [out, in], transposed -> [T, out]."""
    outputs, inputs = expect("weight", weight, (None, None), WEIGHT_TYPES)
    tokens, _ = expect("x", x, (None, inputs))
    require(weight.size > 0 and weight.flags.c_contiguous, "weight must be contiguous and not empty")
    if tokens > 1:
        return _batch_product(x, weight)
    out = empty(tokens, outputs)
    plan = plan_dot(x, weight)
    launch(make_matvec_kernel(*plan), (ceil_div(outputs, 2), tokens), plan.threads, x, weight, out)
    return out


@specialised
def make_embed_kernel(dtype: str) -> Kernel:
    widen = WIDEN[dtype]

    @cuda.jit
    def embed_kernel(table: Array, ids: Array, out: Array) -> None:
        token, column = element()
        if column < out.shape[1]:
            out[token, column] = widen(table[ids[token], column]) if 0 <= ids[token] < len(table) else NAN

    return embed_kernel


def embed(table: Array, ids: Array) -> Array:
    """table [V, E], ids [T] -> float32 [T, E]."""
    _, width = expect("table", table, (None, None), WEIGHT_TYPES)
    (tokens,) = expect("ids", ids, (None,), INT32)
    out = empty(tokens, width)
    launch_per_element(make_embed_kernel(table.dtype.name), tokens, width, table, ids, out)
    return out
