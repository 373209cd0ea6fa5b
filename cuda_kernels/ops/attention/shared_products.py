"""One warp, its queries and a tile of 64 or 32 keys, all of them float16 rows in shared memory.

Queries come in *stacks* of 16, the height of an `mma`. Both results stay in registers, as C fragments:

    scores[stack, eighth, half, side]    query 8 * (half * stacks + stack) + quad, key 8 * eighth + 2 * member + side
    mixed[stack, eighth, half, side]     the same query, dimension 8 * eighth + 2 * member + side of the warp's slice

Two such fragments side by side are laid out just like an A fragment. So the scores go into the second product
without leaving their lanes.
"""

from functools import cache
from typing import NamedTuple

from cuda_kernels.dialect import (
    INFINITY,
    WARP,
    ZERO,
    Address,
    DeviceFunction,
    cuda,
    device_function,
    do_nothing,
    float32,
    int32,
    thread_index,
    uint32,
)
from cuda_kernels.ops.attention.tiles import WIDEST
from cuda_kernels.primitives import (
    any_lane,
    fast_exp2,
    keep,
    larger,
    load_matrices,
    load_transposed,
    mma,
    pack_halves,
    quad_and_member,
)
from cuda_kernels.reductions import quad_max
from cuda_kernels.runtime import ceil_div
from refimpl.ops.types import Array

STACK = 16
SLACK = float32(8)  # a top may lag this far behind the highest score: float16 has room for weights of 2 ** 8


def stacks_for(size: int) -> int:
    """A second stack shares each read of shared memory, if there are registers for its output."""
    return 1 if size > 128 else 2


def slices_for(size: int) -> int:
    """So many warps share a stack. Each works out all of its scores, and has registers for a slice of its output."""
    return ceil_div(size, WIDEST)


def pitch_of(size: int) -> int:
    """Bytes from one row to the next. With 16 to spare, 8 rows start in different banks and are read at once."""
    return 2 * size + 16


@device_function
def _accumulate(a: Array, b0: int, b1: int, c: Array) -> None:
    c[0, 0], c[0, 1], c[1, 0], c[1, 1] = mma(a[0], a[1], a[2], a[3], b0, b1, c[0, 0], c[0, 1], c[1, 0], c[1, 1])


class ProductCode(NamedTuple):
    pitch: int
    offset_of: DeviceFunction  # (row, byte) -> where that byte of a row lies in shared memory
    multiply_keys: DeviceFunction
    hide: DeviceFunction
    softmax_step: DeviceFunction
    multiply_values: DeviceFunction


class Background(NamedTuple):
    """What products need if they go on in the background, as rung 10's do. These ones are done when they return."""

    all_warps: bool  # must take part, even those that have no queries
    publish: DeviceFunction  # (): between writing a tile and the barrier
    await_scores: DeviceFunction  # (scores)
    await_mixed: DeviceFunction  # (mixed)


NO_BACKGROUND = Background(False, do_nothing, do_nothing, do_nothing)


@cache
def product_code(size: int, stacks: int, tile_keys: int) -> ProductCode:
    steps, dims, pitch = size // 16, size // slices_for(size), pitch_of(size)

    @device_function
    def offset_of(row: int, byte: int) -> int:
        return row * pitch + byte

    @device_function
    def down_then_across(square: Address, down: int) -> Address:
        """Where this lane points, for four 8 x 8 corners to come in that order. The lower two are `down` rows below."""
        lane = thread_index() % WARP
        return square + (lane // 8 % 2 * down + lane % 8) * pitch + lane // 16 * 16

    @device_function
    def across_then_down(square: Address) -> Address:
        """`mma` wants a B fragment's two words in neighbouring registers, and for keys this order puts them there."""
        lane = thread_index() % WARP
        return square + (lane // 16 * 8 + lane % 8) * pitch + lane // 8 % 2 * 16

    @device_function
    def multiply_keys(queries: Address, keys: Address, scores: Array) -> None:
        a = cuda.local.array((steps, stacks, 4), uint32)  # indexing it by step makes the compiler unroll that loop
        for stack in range(stacks):
            for eighth in range(tile_keys // 8):
                c = scores[stack, eighth]
                c[0, 0] = c[0, 1] = c[1, 0] = c[1, 1] = ZERO
        own_query, own_key = down_then_across(queries, 8 * stacks), across_then_down(keys)
        for step in range(steps):
            for stack in range(stacks):
                keep(load_matrices(own_query + 8 * stack * pitch + 32 * step), a[step, stack])
            for sixteen in range(tile_keys // 16):
                upper0, upper1, lower0, lower1 = load_matrices(own_key + 16 * sixteen * pitch + 32 * step)
                for stack in range(stacks):
                    _accumulate(a[step, stack], upper0, upper1, scores[stack, 2 * sixteen])
                    _accumulate(a[step, stack], lower0, lower1, scores[stack, 2 * sixteen + 1])

    @device_function
    def hide(scores: Array, half: int, first: int, last: int) -> None:
        """For one query of a stack, the keys outside first to last get a weight of 0."""
        own = 2 * quad_and_member()[1]
        own_first, own_last = int32(first - own), int32(last - own)  # so that each comparison is with a constant
        for eighth in range(tile_keys // 8):
            for side in range(2):
                seen = (own_first <= 8 * eighth + side) & (8 * eighth + side <= own_last)
                scores[eighth, half, side] = scores[eighth, half, side] if seen else -INFINITY

    @device_function
    def raise_tops(scores: Array, stats: Array, mixed: Array) -> None:
        """Where a score beats the top, the sums so far shrink to match. After the first few tiles that is rare."""
        tops, risen = cuda.local.array(2, float32), False
        for half in range(2):
            top = stats[half, 0]
            for eighth in range(tile_keys // 8):
                top = larger(top, larger(scores[eighth, half, 0], scores[eighth, half, 1]))
            tops[half] = top
            risen |= top > stats[half, 0] + SLACK
        if any_lane(risen):
            for half in range(2):
                top = quad_max(tops[half])
                top = top if top > stats[half, 0] + SLACK else stats[half, 0]  # whatever the other queries did
                shrink = fast_exp2(stats[half, 0] - top)
                stats[half, 0], stats[half, 1] = top, stats[half, 1] * shrink
                for eighth in range(dims // 8):
                    for side in range(2):
                        mixed[eighth, half, side] *= shrink

    @device_function
    def softmax_step(scores: Array, stats: Array, mixed: Array) -> None:
        """Scores, which are in powers of 2, become weights."""
        for stack in range(stacks):
            raise_tops(scores[stack], stats[stack], mixed[stack])
        for stack in range(stacks):
            for eighth in range(tile_keys // 8):
                for half in range(2):
                    for side in range(2):
                        weight = fast_exp2(scores[stack, eighth, half, side] - stats[stack, half, 0])
                        scores[stack, eighth, half, side] = weight
                        stats[stack, half, 1] += weight

    @device_function
    def multiply_values(weights: Array, values: Address, mixed: Array) -> None:
        a, own_value = cuda.local.array((stacks, 4), uint32), down_then_across(values, 8)
        for sixteen in range(tile_keys // 16):
            for stack in range(stacks):
                for word in range(4):
                    two = weights[stack, 2 * sixteen + word // 2, word % 2]
                    a[stack, word] = pack_halves(two[0], two[1])
            for step in range(dims // 16):
                left0, left1, right0, right1 = load_transposed(own_value + 16 * sixteen * pitch + 32 * step)
                for stack in range(stacks):
                    _accumulate(a[stack], left0, left1, mixed[stack, 2 * step])
                    _accumulate(a[stack], right0, right1, mixed[stack, 2 * step + 1])

    return ProductCode(pitch, offset_of, multiply_keys, hide, softmax_step, multiply_values)
