"""Rung 4: the codes stay integers. One instruction, `dp2a`, multiplies two of them by two 16-bit activations and adds.

Rung 3 spends about six instructions on each weight, and they take longer than reading it does. Since

    sum((scale * code + offset) * x) = scale * sum(code * x) + offset * sum(x),

scales and offsets are needed only once for 16 weights, and the sums of x once for all rows. The price is that x is
rounded. llama.cpp rounds it to 8 bits, for `dp4a`; 16 bits are 256 times as precise.
"""

from functools import cache

from cuda_kernels.dialect import (
    ZERO,
    DeviceFunction,
    Kernel,
    block_index,
    cuda,
    device_function,
    float32,
    specialised,
    thread_index,
    uint32,
)
from cuda_kernels.ops.quantised.activations import INTEGER_WORDS, Integers, as_integers, load_integers
from cuda_kernels.ops.quantised.formats import GPU_FORMATS
from cuda_kernels.ops.quantised.packing import PackedMatrix
from cuda_kernels.ops.quantised.pieces import MOST_WORDS, make_load
from cuda_kernels.ops.quantised.shares import Share, make_add_up, share_out
from cuda_kernels.primitives import dot_high_pair, dot_low_pair, float_from_signed
from cuda_kernels.runtime import empty, launch
from refimpl.ops.types import Array

ROWS = 2  # x has half the bytes now, and with fewer registers each, more threads fit on a multiprocessor


@cache
def make_dot(format: str) -> DeviceFunction:
    """The product of one piece and its activations, in units of their step."""
    _, codes, scales, zero, _ = GPU_FORMATS[format]
    zero_code = float32(zero)

    @device_function
    def half_dot(planes: tuple, words: Array, own_x: Array, x_sum: float, half: int) -> float:
        total = uint32(0)
        for turn in range(4):
            four = 4 * half + turn
            own_codes = codes(planes, words, four)
            total = dot_low_pair(own_x[2 * four], own_codes, total)
            total = dot_high_pair(own_x[2 * four + 1], own_codes, total)
        return float_from_signed(total) - zero_code * x_sum if zero else float_from_signed(total)

    @device_function
    def dot(planes: tuple, piece: int, words: Array, own_x: Array, sums: tuple[float, float]) -> float:
        first_scale, second_scale, first_offset, second_offset = scales(words, piece & 7)
        first, second = half_dot(planes, words, own_x, sums[0], 0), half_dot(planes, words, own_x, sums[1], 1)
        return first_scale * first + second_scale * second + first_offset * sums[0] + second_offset * sums[1]

    return dot


@specialised
def make_kernel(share: Share) -> Kernel:
    format, pieces, rows, threads = share
    load, dot, add_up = make_load(format, pieces), make_dot(format), make_add_up(rows, threads)

    @cuda.jit
    def integer_dots_kernel(x: Integers, planes: tuple, out: Array) -> None:
        words, totals = cuda.local.array((rows, MOST_WORDS), uint32), cuda.local.array(rows, float32)
        own_x = cuda.local.array(INTEGER_WORDS, uint32)
        first = block_index()[0] * rows
        for row in range(rows):
            totals[row] = ZERO
        for start in range(0, pieces, threads):
            piece = start + thread_index()
            if piece < pieces:
                for row in range(rows):
                    load(planes, first + row, piece, words[row])
                step, sums = load_integers(x, piece, pieces, own_x)
                for row in range(rows):
                    totals[row] += step * dot(planes, piece, words[row], own_x, sums)
        add_up(totals, out[first:])

    return integer_dots_kernel


def run(x: Array, weight: PackedMatrix) -> Array:
    """x [in] -> [out]."""
    out, share = empty(len(weight)), share_out([weight], ROWS)
    launch(make_kernel(share), (len(out) // share.rows,), share.threads, as_integers(x), weight.planes, out)
    return out
