"""A thread block rounds one token's activations to `Integers` for itself, in shared memory.

The layout is that of `activations.py`: the first 8 codes of every piece, then the second 8, and so on, and last each
piece's notes. All of them are 16 bytes.
"""

from functools import cache

from cuda_kernels.dialect import (
    ZERO,
    Address,
    DeviceFunction,
    cuda,
    device_function,
    float32,
    thread_index,
    uint32,
)
from cuda_kernels.ops.quantised.activations import PER_LARGEST, TINY, load_four
from cuda_kernels.primitives import (
    bits_of_float,
    fast_reciprocal,
    float_from_bits,
    keep,
    larger,
    load_shared,
    permute_bytes,
    shuffle_xor,
    store_shared,
)
from cuda_kernels.runtime import ceil_div
from refimpl.ops.types import Array

PIECE_BYTES = 5 * 16
MOST_AT_ONCE = 3  # quarters of a piece that a thread has on their way
ROUNDER = float32(1.5 * 2**23)  # adding it rounds to a whole number, and leaves that in the float's low 16 bits


@cache
def make_round(pieces: int, threads: int) -> DeviceFunction:
    """(the address of x, that of the shared memory). Every thread calls it. Four lanes take a piece, a quarter each."""
    quarters = 4 * pieces
    at_once = min(ceil_div(quarters, threads), MOST_AT_ONCE)

    @device_function
    def round_quarter(bits: Array, number: int, target: Address) -> None:
        codes, (piece, quarter), peak, total = cuda.local.array(8, uint32), divmod(number, 4), TINY, ZERO
        for index in range(8):
            peak = larger(peak, abs(float_from_bits(bits[index])))
        peak = larger(peak, shuffle_xor(peak, 1))
        step = larger(peak, shuffle_xor(peak, 2)) * PER_LARGEST
        for index in range(8):
            planted = float_from_bits(bits[index]) * fast_reciprocal(step) + ROUNDER
            codes[index] = bits_of_float(planted)
            total += planted - ROUNDER  # a NaN reaches the result by way of this sum
        total += shuffle_xor(total, 1)
        other_half = shuffle_xor(total, 2)
        if piece < pieces:
            pairs = _pair(codes, 0), _pair(codes, 2), _pair(codes, 4), _pair(codes, 6)
            store_shared(target + 16 * (quarter * pieces + piece), *pairs)
            if quarter == 0:
                notes = bits_of_float(total), bits_of_float(other_half), bits_of_float(step), 0
                store_shared(target + 16 * (quarters + piece), *notes)

    @device_function
    def round_all(x: Address, target: Address) -> None:
        bits = cuda.local.array((at_once, 8), uint32)
        for start in range(0, quarters, at_once * threads):
            for turn in range(at_once):
                own = x + 32 * min(start + turn * threads + thread_index(), quarters - 1)
                keep(load_four(own) + load_four(own + 16), bits[turn])
            for turn in range(at_once):
                round_quarter(bits[turn], start + turn * threads + thread_index(), target)

    return round_all


@device_function
def _pair(codes: Array, first: int) -> int:
    return permute_bytes(codes[first], codes[first + 1], 0x5410)


@device_function
def load_rounded(x: Address, piece: int, pieces: int, words: Array) -> tuple[float, tuple[float, float]]:
    """`load_integers`, from shared memory."""
    for quarter in range(4):
        keep(load_shared(x + 16 * (quarter * pieces + piece)), words[4 * quarter :])
    first, second, step, _ = load_shared(x + 16 * (4 * pieces + piece))
    return float_from_bits(step), (float_from_bits(first), float_from_bits(second))
