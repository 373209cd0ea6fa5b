"""How a kernel reads one piece of 32 weights, in any format.

Loading and decoding are separate, so that a thread can start several loads before it needs the first.
"""

from functools import cache

from cuda_kernels.dialect import ONE, DeviceFunction, device_function, do_nothing, float32
from cuda_kernels.ops.quantised.formats import GPU_FORMATS, PIECE, Plane
from cuda_kernels.ops.quantised.packing import byte_numbers
from cuda_kernels.primitives import (
    address,
    float_from_bits,
    keep,
    load_bytes,
    multiply_add_halves,
    pack_halves,
    permute_bytes,
    prefetch_bytes,
)
from refimpl.ops.formats.weights import WEIGHT_FORMATS
from refimpl.ops.types import Array

MOST_WORDS = 9  # that a piece's loads fill; those that a format leaves unused take no registers
FLOAT_BITS, HALF_BITS = 0x4B000000, 0x6400  # 2**23 as a float32 and 2**10 as a float16: their last bits are worth 1


@cache
def make_load(format: str, pieces: int, number: int = 0, filled: int = 0) -> DeviceFunction:
    """(planes, row, piece, words [MOST_WORDS]), for rows of so many `pieces`. A stack's rows are numbered through.

    It loads plane `number`, and leaves the later planes to the next such function.
    """
    if number == len(GPU_FORMATS[format].planes):
        return do_nothing
    size, sharers = _share(format, GPU_FORMATS[format].planes[number])
    load_own, load_others = load_bytes(size), make_load(format, pieces, number + 1, filled + max(1, size // 4))
    row_bytes, shift = size * pieces // sharers, sharers.bit_length() - 1

    @device_function
    def load(planes: tuple, row: int, piece: int, words: Array) -> None:
        keep(load_own(address(planes[number]) + size * (piece >> shift) + row * row_bytes), words[filled:])
        load_others(planes, row, piece, words)

    return load


@cache
def make_prefetch(format: str, pieces: int, number: int = 0) -> DeviceFunction:
    """(planes, first, stop): one thread starts these whole rows on their way to the L2 cache. It needs sm_90."""
    if number == len(GPU_FORMATS[format].planes):
        return do_nothing
    size, sharers = _share(format, GPU_FORMATS[format].planes[number])
    row_bytes, prefetch_others = size * pieces // sharers, make_prefetch(format, pieces, number + 1)

    @device_function
    def prefetch(planes: tuple, first: int, stop: int) -> None:
        start, end = first * row_bytes & -16, stop * row_bytes & -16
        if start < end:
            prefetch_bytes(address(planes[number]) + start, end - start)
        prefetch_others(planes, first, stop)

    return prefetch


def _share(format: str, plane: Plane) -> tuple[int, int]:
    """The bytes that a piece reads of a plane, and how many pieces read the same ones."""
    size, pieces = len(byte_numbers(format, plane)), WEIGHT_FORMATS[format].block_weights // PIECE
    return (size, pieces) if plane.shared else (size // pieces, 1)


@cache
def make_decode(format: str) -> DeviceFunction:
    """(planes, piece, words, weights [32]). The weights are exactly those of the definition."""
    _, codes, scales, zero, _ = GPU_FORMATS[format]
    planted_zero = float32(2**23 + zero)

    @device_function
    def decode(planes: tuple, piece: int, words: Array, weights: Array) -> None:
        first_scale, second_scale, first_offset, second_offset = scales(words, piece & 7)
        for four in range(PIECE // 4):
            scale, offset = (first_scale, first_offset) if four < 4 else (second_scale, second_offset)
            own_codes = codes(planes, words, four)
            for byte in range(4):  # planting a byte in a float is quicker than converting it
                code = float_from_bits(permute_bytes(own_codes, FLOAT_BITS, 0x7650 + byte)) - planted_zero
                weights[4 * four + byte] = scale * code + offset

    return decode


@cache
def make_decode_halves(format: str) -> DeviceFunction:
    """(planes, piece, words, pairs [16]). The same in float16, where each instruction makes two weights."""
    _, codes, scales, zero, _ = GPU_FORMATS[format]
    less_zero = float32(-(2**10) - zero)

    @device_function
    def decode(planes: tuple, piece: int, words: Array, pairs: Array) -> None:
        first_scale, second_scale, first_offset, second_offset = scales(words, piece & 7)
        for four in range(PIECE // 4):
            scale, offset = (first_scale, first_offset) if four < 4 else (second_scale, second_offset)
            own_codes = codes(planes, words, four)
            for pair in range(2):
                planted = permute_bytes(own_codes, HALF_BITS, 0x5150 + 0x202 * pair)
                code = multiply_add_halves(planted, _twice(ONE), _twice(less_zero))
                pairs[2 * four + pair] = multiply_add_halves(code, _twice(scale), _twice(offset))

    return decode


@device_function
def _twice(x: float) -> int:
    return pack_halves(x, x)
