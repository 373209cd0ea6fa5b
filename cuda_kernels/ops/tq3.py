"""tq3_0's rotation, codebook and layout for one element, as `refimpl.ops.formats.tq3` defines them."""

import numpy as np

from cuda_kernels.dialect import WARP, DeviceFunction, cuda, device_function, float32
from refimpl.ops.formats import tq3
from refimpl.ops.formats.tq3 import GROUP, ROUNDS
from refimpl.ops.types import Array

CENTROIDS, THRESHOLDS, GAIN = tuple(tq3.CENTROIDS), tuple(tq3.THRESHOLDS), float32(GROUP**-0.5)


def _make_flip(signs: np.ndarray) -> DeviceFunction:
    """The 128 signs are compiled in, as the bits of four words."""
    words = tuple(np.packbits(signs < 0, bitorder="little").view("<u4").tolist())

    @device_function
    def flip(value: float, dim: int) -> float:
        word = 0
        for index in range(len(words)):
            word = words[index] if dim % GROUP // WARP == index else word
        return -value if word >> dim % WARP & 1 else value

    return flip


FLIPS = tuple(map(_make_flip, tq3.SIGNS))  # (value, dim) -> the value times that dimension's first sign; its second


def make_rotation(inverse: bool) -> DeviceFunction:
    """The rounds of `hadamard.py`, between the signs. Every thread of the thread block brings one element."""
    flip_before, flip_after = FLIPS[::-1] if inverse else FLIPS

    @device_function
    def rotate(value: float, dim: int, shared: Array) -> float:
        value = flip_before(value, dim)
        for step in range(ROUNDS):
            shared[dim] = value
            cuda.syncthreads()
            partner = shared[dim ^ 1 << step]
            value = partner - value if dim & 1 << step else partner + value
            cuda.syncthreads()
        return flip_after(value * GAIN, dim)

    return rotate


@device_function
def code_of(unit: float) -> int:
    """For an element of a rotated group of length 1."""
    code = 0
    for index in range(len(THRESHOLDS)):
        code += 1 if unit >= THRESHOLDS[index] else 0
    return code


@device_function
def centroid(code: int) -> float:
    """By comparisons, as a table with an index that is known only at run time would have to lie in memory."""
    value = CENTROIDS[0]
    for index in range(1, len(CENTROIDS)):
        value = CENTROIDS[index] if code == index else value
    return value


@device_function
def low_place(dim: int) -> tuple[int, int]:
    """Where a row keeps the low two bits of a code: the byte, and the first bit."""
    return dim // 16 * 4 + dim % 8 // 2, dim % 2 * 4 + dim // 8 % 2 * 2


@device_function
def high_place(row: Array, dim: int) -> tuple[int, int]:
    """The same for its high bit. That plane is the last third of the row."""
    return len(row) // 3 * 2 + dim // 32 * 4 + dim % 8 // 2, dim % 2 * 4 + dim // 8 % 4
