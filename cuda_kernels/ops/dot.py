"""A thread block multiplies one token's activations by two rows of weights.

With one token, each weight is used once, so the speed is that of reading the weights. Two rows at a time halve
the reads of x, which would otherwise be twice the bytes of 16-bit weights.
"""

from functools import cache
from typing import NamedTuple

from cuda_kernels.dialect import WARP, ZERO, DeviceFunction, cuda, device_function, float32, thread_index, uint32
from cuda_kernels.primitives import (
    WIDEN,
    address,
    float_from_bits,
    issue_loads,
    load_words,
    unpack_bfloats,
    unpack_halves,
)
from cuda_kernels.reductions import warp_sum
from cuda_kernels.runtime import allows_wide_loads, backend, ceil_div, threads_for
from refimpl.ops.types import Array

PIECE = 8  # 16-bit weights in a 16-byte load
AHEAD = 4  # pieces of each row that a thread asks for before it uses the first
MOST_WARPS = 4  # small thread blocks drift apart, so that some read while others add

load_weights, load_activations = load_words(4, once=True), load_words(4)


class DotPlan(NamedTuple):
    dtype: str
    wide: bool
    threads: int


def plan_dot(x: Array, *weights: Array) -> DotPlan:
    """How to multiply x [..., in] by weights [..., in] of one type."""
    aligned = all(map(allows_wide_loads, (x, *weights)))
    wide = aligned and weights[0].itemsize == 2 and backend().capability >= (8, 0)
    per_thread = AHEAD * PIECE if wide else AHEAD
    return DotPlan(weights[0].dtype.name, wide, threads_for(ceil_div(x.shape[-1], per_thread), most=MOST_WARPS * WARP))


@cache
def make_dot(dtype: str, wide: bool, threads: int) -> DeviceFunction:
    """(x [in], first [in], second [in]) -> (x @ first, x @ second), which each of the block's threads calls once."""
    return _wide_dot(dtype, threads) if wide else _plain_dot(dtype, threads)


@device_function
def _sum_both(first: float, second: float, warps: int) -> tuple[float, float]:
    """Like two calls of `block_sum`, with one barrier in place of four."""
    of_warp = cuda.shared.array((MOST_WARPS, 2), float32)
    own_warp = thread_index() // WARP
    of_warp[own_warp, 0], of_warp[own_warp, 1] = warp_sum(first), warp_sum(second)
    cuda.syncthreads()
    first = second = ZERO
    for warp in range(warps):
        first += of_warp[warp, 0]
        second += of_warp[warp, 1]
    return first, second


@device_function
def _keep(words: tuple, target: Array) -> None:
    for index in range(len(words)):
        target[index] = words[index]


def _plain_dot(dtype: str, threads: int) -> DeviceFunction:
    widen = WIDEN[dtype]

    @device_function
    def dot(x: Array, first: Array, second: Array) -> tuple[float, float]:
        first_sum = second_sum = ZERO
        for column in range(thread_index(), len(x), threads):
            first_sum += x[column] * widen(first[column])
            second_sum += x[column] * widen(second[column])
        return _sum_both(first_sum, second_sum, threads // WARP)

    return dot


def _wide_dot(dtype: str, threads: int) -> DeviceFunction:
    """Memory is slow to answer but takes many questions at once, so each thread starts several wide loads together."""
    unpack = unpack_bfloats if dtype == "bfloat16" else unpack_halves

    @device_function
    def add_piece(total: float, x_words: Array, weight_words: Array) -> float:
        for pair in range(PIECE // 2):
            even, odd = unpack(weight_words[pair])
            total += even * float_from_bits(x_words[2 * pair])
            total += odd * float_from_bits(x_words[2 * pair + 1])
        return total

    @device_function
    def dot(x: Array, first: Array, second: Array) -> tuple[float, float]:
        weights = cuda.local.array((AHEAD, 2, 4), uint32)
        x_words = cuda.local.array((AHEAD, PIECE), uint32)
        first_sum = second_sum = ZERO
        pieces = len(x) // PIECE
        for start in range(0, pieces, AHEAD * threads):
            for turn in range(AHEAD):
                piece = min(start + turn * threads + thread_index(), pieces - 1)  # a branch would hold up the loads
                _keep(load_weights(address(first) + 16 * piece), weights[turn, 0])
                _keep(load_weights(address(second) + 16 * piece), weights[turn, 1])
                x_piece = address(x) + 32 * piece
                _keep(load_activations(x_piece) + load_activations(x_piece + 16), x_words[turn])
            issue_loads()
            for turn in range(AHEAD):
                if start + turn * threads + thread_index() < pieces:
                    first_sum = add_piece(first_sum, x_words[turn], weights[turn, 0])
                    second_sum = add_piece(second_sum, x_words[turn], weights[turn, 1])
        return _sum_both(first_sum, second_sum, threads // WARP)

    return dot
