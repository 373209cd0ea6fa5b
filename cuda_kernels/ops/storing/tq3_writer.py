"""Rung 3's writer for tq3_0, which rotates a group of 128 as it stores it. Its four warps meet in shared memory."""

import math

from cuda_kernels.checks import MAX_HEAD_SIZE
from cuda_kernels.dialect import ONE, WARP, ZERO, cuda, device_function, float32, int32
from cuda_kernels.ops.formats import Place, Stored
from cuda_kernels.ops.tq3 import centroid, code_of, high_place, low_place, make_rotation
from cuda_kernels.primitives import rounded_product, shuffle_xor
from refimpl.ops.formats.tq3 import GROUP, SHORTEST
from refimpl.ops.types import Array

_rotate = make_rotation(inverse=False)


@device_function
def _length(value: float, dim: int, shared: Array) -> float:
    """Of this thread's group. Each thread adds all the squares in order, which gives NumPy's bits."""
    shared[dim] = rounded_product(value, value)
    cuda.syncthreads()
    total = ZERO
    for offset in range(GROUP):
        total += shared[dim // GROUP * GROUP + offset]
    cuda.syncthreads()
    return float32(math.sqrt(total))


@device_function
def _add_partner(bits: int, distance: int) -> int:
    """Shuffles carry floats, which hold a byte exactly."""
    return bits + int32(shuffle_xor(float32(bits), distance))


@device_function
def write_tq3_0(rows: Stored, place: Place, dim: int, value: float) -> None:
    """Every thread of the thread block must call it."""
    shared, row = cuda.shared.array(MAX_HEAD_SIZE, float32), rows.codes[place]
    length = _length(value, dim, shared)
    code = code_of(_rotate(rounded_product(value, ONE / length if length > SHORTEST else ZERO), dim, shared))
    scale = length / _length(centroid(code), dim, shared)

    (low, low_bit), (high, high_bit) = low_place(dim), high_place(row, dim)
    low_byte = _add_partner(_add_partner(code % 4 << low_bit, 1), 8)
    high_byte = _add_partner(_add_partner(_add_partner(code // 4 << high_bit, 1), 8), 16)
    if low_bit == 0:
        row[low] = low_byte
    if high_bit == 0:
        row[high] = high_byte
    if dim % WARP == 0:
        rows.scales[place][dim // WARP] = scale
