"""Keeping a batch's activations within float16's range, for weights of that type.

Float16 ends at 65,504, which some models' activations pass, and it loses bits near 0. So a token whose largest
activation is near either end is divided by a power of two, which changes no digit, and its products are multiplied
back. bfloat16 has float32's range, and needs none of this.
"""

from collections.abc import Callable, Iterable

import numpy as np

from cuda_kernels.dialect import ONE, ZERO, block_index, cuda, int32, thread_index
from cuda_kernels.primitives import bits_of_float, float_from_bits, larger
from cuda_kernels.reductions import block_max
from cuda_kernels.runtime import empty, launch, threads_for
from refimpl.ops.types import Array

BIAS = 127  # of a float32's exponent
LEAST, MOST = -8, 14  # the exponents of a largest activation that is left as it is


@cuda.jit
def scale_down_kernel(x: Array, scaled: Array, scales: Array) -> None:
    """A thread block for each token."""
    token, peak = block_index()[0], ZERO
    for column in range(thread_index(), x.shape[1], cuda.blockDim.x):
        peak = larger(peak, abs(x[token, column]))
    exponent = int32(bits_of_float(block_max(peak)) >> 23) - BIAS
    shift = 0 if LEAST <= exponent <= MOST else max(exponent - MOST, 1 - BIAS)
    for column in range(thread_index(), x.shape[1], cuda.blockDim.x):
        scaled[token, column] = x[token, column] * float_from_bits((BIAS - shift) << 23)
    if thread_index() == 0:
        scales[token] = float_from_bits((BIAS + shift) << 23)


@cuda.jit
def scale_back_kernel(product: Array, scales: Array, sharing: int) -> None:
    """A thread block for each row, which seldom has anything to do. Each token has `sharing` rows."""
    row = block_index()[0]
    scale = scales[row // sharing]
    if scale != ONE:
        for column in range(thread_index(), product.shape[1], cuda.blockDim.x):
            product[row, column] *= scale


def overflows(weight: Array) -> bool:
    """Can activations be too large for this weight's type?"""
    return weight.dtype == np.float16


def within_range(multiply: Callable[[Array], Iterable[Array]], x: Array, weight: Array) -> tuple[Array, ...]:
    """`multiply(x)`, which rounds x [T, in] to the weight's type, and gives products [T or T * K, out]."""
    if not (overflows(weight) and len(x)):
        return tuple(multiply(x))
    scaled, scales = empty(*x.shape), empty(len(x))
    launch(scale_down_kernel, (len(x),), threads_for(x.shape[1], 1024), x, scaled, scales)
    products = tuple(multiply(scaled))
    for product in products:
        rows, columns = product.shape
        launch(scale_back_kernel, (rows,), threads_for(columns), product, scales, rows // len(x))
    return products
