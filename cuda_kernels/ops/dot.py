"""A thread block multiplies one token's activations by two rows of weights.

With one token, each weight is used once, so the speed is that of reading the weights. Two rows at a time halve
the reads of x, which would otherwise be twice the bytes of 16-bit weights.
"""

from functools import cache
from typing import NamedTuple

from cuda_kernels.dialect import ZERO, DeviceFunction, cuda, device_function, uint32
from cuda_kernels.primitives import WIDEN, address, float_from_bits, load_words, unpack_bfloats, unpack_halves
from cuda_kernels.reductions import block_sum
from cuda_kernels.runtime import allows_wide_loads, ceil_div, threads_for
from refimpl.ops.types import Array

PIECE = 8  # 16-bit weights in a 16-byte load
AHEAD = 4  # pieces of each row that a thread asks for before it uses the first

load_weights, load_activations = load_words(4, once=True), load_words(4)


class DotPlan(NamedTuple):
    dtype: str
    wide: bool
    threads: int


def plan_dot(x: Array, *weights: Array) -> DotPlan:
    """How to multiply x [..., in] by weights [..., in] of one type."""
    wide = weights[0].itemsize == 2 and all(map(allows_wide_loads, (x, *weights)))
    per_thread = AHEAD * PIECE if wide else AHEAD
    return DotPlan(weights[0].dtype.name, wide, threads_for(ceil_div(x.shape[-1], per_thread), most=1024))


@cache
def make_dot(dtype: str, wide: bool) -> DeviceFunction:
    """(x [in], first [in], second [in]) -> (x @ first, x @ second), which every thread of the block must call."""
    return _wide_dot(dtype) if wide else _plain_dot(dtype)


def _plain_dot(dtype: str) -> DeviceFunction:
    widen = WIDEN[dtype]

    @device_function
    def dot(x: Array, first: Array, second: Array) -> tuple[float, float]:
        first_sum = second_sum = ZERO
        for column in range(cuda.threadIdx.x, len(x), cuda.blockDim.x):
            first_sum += x[column] * widen(first[column])
            second_sum += x[column] * widen(second[column])
        return block_sum(first_sum), block_sum(second_sum)

    return dot


def _wide_dot(dtype: str) -> DeviceFunction:
    """Memory is slow to answer but takes many questions at once, so each thread starts eight wide loads together."""
    unpack = unpack_bfloats if dtype == "bfloat16" else unpack_halves

    @device_function
    def fetch(row: Array, start: int, words: Array) -> None:
        for turn in range(AHEAD):
            piece = min(start + turn * cuda.blockDim.x, len(row) // PIECE - 1)  # a branch would hold up the loads
            words[turn, 0], words[turn, 1], words[turn, 2], words[turn, 3] = load_weights(address(row) + 16 * piece)

    @device_function
    def add_piece(total: float, x_words: tuple, weight_words: Array) -> float:
        for pair in range(PIECE // 2):
            even, odd = unpack(weight_words[pair])
            total += even * float_from_bits(x_words[2 * pair])
            total += odd * float_from_bits(x_words[2 * pair + 1])
        return total

    @device_function
    def dot(x: Array, first: Array, second: Array) -> tuple[float, float]:
        first_words = cuda.local.array((AHEAD, 4), uint32)
        second_words = cuda.local.array((AHEAD, 4), uint32)
        first_sum = second_sum = ZERO
        start, pieces = cuda.threadIdx.x, len(x) // PIECE
        while start < pieces:
            fetch(first, start, first_words)
            fetch(second, start, second_words)
            for turn in range(AHEAD):
                piece = start + turn * cuda.blockDim.x
                if piece < pieces:
                    at = address(x) + 32 * piece
                    x_words = load_activations(at) + load_activations(at + 16)
                    first_sum = add_piece(first_sum, x_words, first_words[turn])
                    second_sum = add_piece(second_sum, x_words, second_words[turn])
            start += AHEAD * cuda.blockDim.x
        return block_sum(first_sum), block_sum(second_sum)

    return dot
