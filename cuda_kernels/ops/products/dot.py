"""Some threads multiply one token's activations by two rows of weights.

With one token, each weight is used once, so the speed is that of reading the weights. Two rows at a time halve
the reads of x, which would otherwise be twice the bytes of 16-bit weights.
"""

from functools import cache
from typing import NamedTuple

from cuda_kernels.dialect import (
    WARP,
    ZERO,
    DeviceFunction,
    block_index,
    cuda,
    device_function,
    float32,
    thread_index,
    uint32,
)
from cuda_kernels.primitives import (
    WIDEN,
    address,
    await_earlier_kernels,
    float_from_bits,
    issue_loads,
    keep,
    load_words,
    prefetch_bytes,
    unpack_bfloats,
    unpack_halves,
)
from cuda_kernels.reductions import warp_sum
from cuda_kernels.runtime import allows_wide_loads, backend, ceil_div, threads_for
from refimpl.ops.types import Array

PIECE = 8  # weights: one 16-byte load of 16-bit ones, or two of float32
USUAL_AHEAD, MOST_AHEAD = 4, 6  # pieces of each row that a thread asks for before it uses the first
MOST_WARPS = 4  # small thread blocks drift apart, so that some read while others add
EARLY_BLOCKS = 6  # for each multiprocessor: about as many as can start before the last kernel has ended

load_weights, load_activations = load_words(4, once=True), load_words(4)


class DotPlan(NamedTuple):
    dtype: str
    threads: int
    ahead: int  # 0 for plain loads
    early: int  # how many thread blocks prefetch their rows


def plan_dot(x: Array, *weights: Array, most_warps: int = MOST_WARPS) -> DotPlan:
    """How to multiply x [..., in] by weights [..., in] of one type."""
    dtype, inputs, capability = weights[0].dtype.name, x.shape[-1], backend().capability
    if inputs % PIECE or not all(map(allows_wide_loads, (x, *weights))):
        return DotPlan(dtype, threads_for(ceil_div(inputs, USUAL_AHEAD), most_warps * WARP), ahead=0, early=0)
    pieces = inputs // PIECE
    threads = threads_for(ceil_div(pieces, USUAL_AHEAD), most_warps * WARP)
    rounds = ceil_div(pieces, threads * MOST_AHEAD)
    early = EARLY_BLOCKS * backend().multiprocessors if capability >= (9, 0) else 0
    return DotPlan(dtype, threads, ceil_div(pieces, threads * rounds), early)


@cache
def make_block_dot(plan: DotPlan) -> DeviceFunction:
    """(x [in], first [in], second [in]) -> (x @ first, x @ second), which each of the block's threads calls once."""
    parts, warps = make_dot_parts(plan), plan.threads // WARP

    @device_function
    def dot(x: Array, first: Array, second: Array) -> tuple[float, float]:
        of_warp = cuda.shared.array((warps, 2), float32)
        first_sum, second_sum = parts(x, first, second, thread_index())
        first_sum, second_sum = warp_sum(first_sum), warp_sum(second_sum)
        if thread_index() % WARP == 0:
            of_warp[thread_index() // WARP, 0], of_warp[thread_index() // WARP, 1] = first_sum, second_sum
        cuda.syncthreads()
        first_sum = second_sum = ZERO
        for warp in range(warps):
            first_sum += of_warp[warp, 0]
            second_sum += of_warp[warp, 1]
        return first_sum, second_sum

    return dot


def make_head_start(plan: DotPlan) -> DeviceFunction:
    """(first [in], second [in]), for a kernel to call first of all if it knows its rows without reading memory.

    The small kernels between two products leave the memory idle. A product that starts beside them may read nothing
    yet, but it can have its first weights brought to the L2 cache.
    """
    early, size = plan.early, 4 if plan.dtype == "float32" else 2

    @device_function
    def head_start(first: Array, second: Array) -> None:
        if early:
            if thread_index() == 0 and block_index()[0] < early:
                prefetch_bytes(address(first), size * len(first))
                prefetch_bytes(address(second), size * len(second))
            await_earlier_kernels()

    return head_start


def make_dot_parts(plan: DotPlan) -> DeviceFunction:
    """(x, first, second, thread) -> that thread's parts of the two sums. `plan.threads` threads call it."""
    return _wide_parts(plan) if plan.ahead else _plain_parts(plan)


def _plain_parts(plan: DotPlan) -> DeviceFunction:
    widen, threads = WIDEN[plan.dtype], plan.threads

    @device_function
    def parts(x: Array, first: Array, second: Array, thread: int) -> tuple[float, float]:
        first_sum = second_sum = ZERO
        for column in range(thread, len(x), threads):
            first_sum += x[column] * widen(first[column])
            second_sum += x[column] * widen(second[column])
        return first_sum, second_sum

    return parts


def _wide_parts(plan: DotPlan) -> DeviceFunction:
    """Memory is slow to answer but takes many questions at once, so each thread starts several wide loads together."""
    threads, ahead, loads = plan.threads, plan.ahead, 2 if plan.dtype == "float32" else 1
    unpack = unpack_bfloats if plan.dtype == "bfloat16" else unpack_halves

    @device_function
    def pair_of(words: Array, pair: int) -> tuple[float, float]:
        return (
            unpack(words[pair])
            if loads == 1
            else (float_from_bits(words[2 * pair]), float_from_bits(words[2 * pair + 1]))
        )

    @device_function
    def add_piece(total: float, x_words: Array, weight_words: Array) -> float:
        for pair in range(PIECE // 2):
            even, odd = pair_of(weight_words, pair)
            total += even * float_from_bits(x_words[2 * pair])
            total += odd * float_from_bits(x_words[2 * pair + 1])
        return total

    @device_function
    def parts(x: Array, first: Array, second: Array, thread: int) -> tuple[float, float]:
        weights, x_words = cuda.local.array((ahead, 2, PIECE), uint32), cuda.local.array((ahead, PIECE), uint32)
        first_sum = second_sum = ZERO
        pieces = len(x) // PIECE
        for start in range(0, pieces, ahead * threads):
            for turn in range(ahead):
                piece = min(start + turn * threads + thread, pieces - 1)  # a branch would hold up the loads
                for part in range(loads):
                    keep(load_weights(address(first) + 16 * (loads * piece + part)), weights[turn, 0, 4 * part :])
                    keep(load_weights(address(second) + 16 * (loads * piece + part)), weights[turn, 1, 4 * part :])
                x_piece = address(x) + 32 * piece
                keep(load_activations(x_piece) + load_activations(x_piece + 16), x_words[turn])
            issue_loads()
            for turn in range(ahead):
                if start + turn * threads + thread < pieces:
                    first_sum = add_piece(first_sum, x_words[turn], weights[turn, 0])
                    second_sum = add_piece(second_sum, x_words[turn], weights[turn, 1])
        return first_sum, second_sum

    return parts
