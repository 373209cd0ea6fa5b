"""The quantised weight formats, as a GPU holds and decodes them. `refimpl/ops/formats/weight_blocks.py` defines them.

A thread reads a *piece*: 32 neighbouring weights of a row. In every format, each half of a piece is
`scale * (code - zero) + offset`, with codes from 0 to 255. So a kernel need not know the formats.

ggml's blocks have sizes such as 18 and 210 bytes, which would leave no load aligned. So each field goes to an array
of its own, a *plane*. What a piece has in each plane is loaded into `words`, one plane after another.
"""

from typing import NamedTuple

import numpy as np

from cuda_kernels.dialect import DeviceFunction, device_function, float32, uint32
from cuda_kernels.primitives import (
    address,
    float_from_bits,
    float_from_unsigned,
    load_words,
    permute_bytes,
    unpack_halves,
)
from refimpl.ops.formats import weight_tables as tables
from refimpl.ops.types import Array

PIECE = 32  # weights
EACH_BYTE = 0x01010101  # times a byte, it gives a word that has that byte four times
NO_OFFSET = float32(-0.0)  # adding it changes no bit, so the compiler leaves it out

Scales = tuple[float, float, float, float]  # the two halves' scales, and then their offsets


class Plane(NamedTuple):
    fields: str  # their names in the block, with spaces between
    bits: int = 8  # narrower numbers are reordered, so that one shift and one mask of a word give four neighbours
    stripe: int = 4  # how the file orders them: see `unpack` in the definition
    shared: bool = False  # the 8 pieces of a block each read all of it; otherwise they take an eighth
    new_stripe: int = 4  # how the GPU orders them; with 1, neighbours share a byte


class GpuFormat(NamedTuple):
    planes: tuple[Plane, ...]
    codes: DeviceFunction  # (planes, words, four) -> codes 4 * four to 4 * four + 3, a byte each
    scales: DeviceFunction  # (words, the piece's place in its block) -> Scales
    zero: int = 0
    grid: np.ndarray | None = None  # a codebook, which follows the planes


# Codes.


def _bits(low: int, high: int = 0) -> DeviceFunction:
    """For codes with `low` bits in the first plane and `high` bits in the second."""
    low_mask, high_mask = EACH_BYTE * (2**low - 1), EACH_BYTE * (2**high - 1)

    @device_function
    def codes(planes: tuple, words: Array, four: int) -> int:
        below = words[four * low // 8] >> four * low % 8 & low_mask
        return below | (words[low + four * high // 8] >> four * high % 8 & high_mask) << low

    return codes


@device_function
def _signed_bytes(planes: tuple, words: Array, four: int) -> int:
    return words[four] ^ 128 * EACH_BYTE  # adds 128 to each


_nibbles = _bits(4)
_LEVELS = tuple((tables.IQ4_LEVELS.view(np.uint8) ^ 128).view(np.uint32))


@device_function
def _levels(planes: tuple, words: Array, four: int) -> int:
    """The 16 levels, plus 128, fit in four registers, and `permute_bytes` looks up four at once among 8 of them."""
    nibbles = _nibbles(planes, words, four)
    choice = permute_bytes(nibbles | nibbles >> 4, 0, 0x20)
    lower = permute_bytes(_LEVELS[0], _LEVELS[1], choice & 0x7777)
    upper = permute_bytes(_LEVELS[2], _LEVELS[3], choice & 0x7777)
    return permute_bytes(lower, upper, 0x3210 | (choice & 0x8888) >> 1)


_MXFP4_LEVELS = tuple((tables.MXFP4_LEVELS + 12).view(np.uint32))


@device_function
def _mxfp4_codes(planes: tuple, words: Array, four: int) -> int:
    """The same in half the instructions. The nibbles are stored in the order that `permute_bytes` reads them in, and
    it answers a nibble whose sign bit is set with 0. So one look-up finds the positives, and another the negatives.
    """
    word, shift = words[four // 2], 16 * (four % 2)
    positive = permute_bytes(_MXFP4_LEVELS[0], _MXFP4_LEVELS[1], word >> shift)
    return positive | permute_bytes(_MXFP4_LEVELS[2], _MXFP4_LEVELS[3], (word ^ 0x88888888) >> shift)


_load_word = load_words(1)


@device_function
def _signed_point(grid: Array, point: int, signs: int) -> int:
    """64 plus or minus each of a point's four magnitudes. The low four bits of `signs` say which are negative."""
    (magnitudes,) = _load_word(address(grid) + 4 * point)
    negative = ((signs & 15) * 0x204081 & EACH_BYTE) * 255  # the product moves bit i to byte i
    return 64 * EACH_BYTE + magnitudes - 2 * (magnitudes & negative)


@device_function
def _byte(words: Array, index: int) -> int:
    return words[index // 4] >> 8 * (index % 4) & 255


@device_function
def _even_signs(bits: int, four: int) -> int:
    """The low 7 `bits` and their parity are the signs of 8 weights. This four's come lowest."""
    seven = bits & 127
    parity = 0x6996 >> ((seven ^ seven >> 4) & 15) & 1  # that constant lists the parities of 0 to 15
    return (seven | parity << 7) >> 4 * (four % 2)


@device_function
def _iq3_xxs_codes(planes: tuple, words: Array, four: int) -> int:
    return _signed_point(planes[-1], _byte(words, four), _even_signs(words[2] >> 7 * (four // 2), four))


@device_function
def _iq3_s_codes(planes: tuple, words: Array, four: int) -> int:
    return _signed_point(planes[-1], _byte(words, four) | (words[3] >> four & 1) << 8, words[2] >> 4 * four)


# A point of the IQ2 and IQ1 grids has eight numbers. It is read as two points of four.


@device_function
def _iq2_xxs_codes(planes: tuple, words: Array, four: int) -> int:
    signs = _even_signs(words[1] >> 7 * (four // 2), four)
    return _signed_point(planes[-1], 2 * _byte(words, four // 2) + four % 2, signs)


@device_function
def _iq2_xs_codes(planes: tuple, words: Array, four: int) -> int:
    both = words[four // 4] >> 16 * (four // 2 % 2)
    return _signed_point(planes[-1], 2 * (both & 511) + four % 2, _even_signs(both >> 9, four))


@device_function
def _iq2_s_codes(planes: tuple, words: Array, four: int) -> int:
    point = _byte(words, four // 2) | (words[2] >> 2 * (four // 2) & 3) << 8
    return _signed_point(planes[-1], 2 * point + four % 2, words[1] >> 4 * four)


_IQ1_GRID = 8 * tables.IQ1_GRID + 10  # in eighths, moved up by one, and then by the zero of 9


@device_function
def _shifted_point(grid: Array, words: Array, four: int, high: int, down: int) -> int:
    point = _byte(words, four // 2) | (high & 7) << 8
    (moved_up,) = _load_word(address(grid) + 4 * (2 * point + four % 2))
    return moved_up - (down & 1) * (2 * EACH_BYTE)


@device_function
def _iq1_s_codes(planes: tuple, words: Array, four: int) -> int:
    return _shifted_point(planes[-1], words, four, words[1] >> 3 * (four // 2), words[1] >> 15)


@device_function
def _iq1_m_codes(planes: tuple, words: Array, four: int) -> int:
    nibble = words[1] >> 4 * (four // 2)
    return _shifted_point(planes[-1], words, four, nibble, nibble >> 3)


# Scales.


def _one_scale(word: int) -> DeviceFunction:
    @device_function
    def scales(words: Array, place: int) -> Scales:
        d, _ = unpack_halves(words[word])
        return d, d, NO_OFFSET, NO_OFFSET

    return scales


def _scale_and_offset(word: int) -> DeviceFunction:
    @device_function
    def scales(words: Array, place: int) -> Scales:
        d, m = unpack_halves(words[word])
        return d, d, m, m

    return scales


@device_function
def _q2_k_scales(words: Array, place: int) -> Scales:
    both, (d, dmin) = words[2], unpack_halves(words[3])
    first, second = float_from_unsigned(both & 15), float_from_unsigned(both >> 8 & 15)
    return d * first, d * second, -dmin * float_from_unsigned(both >> 4 & 15), -dmin * float_from_unsigned(both >> 12)


@device_function
def _less_32(low: int, high: int) -> float:
    """A scale from -32 to 31, out of its low four bits and its high two."""
    return float_from_unsigned(low & 15 | (high & 3) << 4) - float32(32)


@device_function
def _q3_k_scales(words: Array, place: int) -> Scales:
    low = (words[4] if place & 2 else words[3]) >> 16 * (place & 1) + (place & 4)
    high, (d, _) = words[5] >> 16 * (place & 1) + (place & 6), unpack_halves(words[6])
    return d * _less_32(low, high), d * _less_32(low >> 8, high >> 8), NO_OFFSET, NO_OFFSET


def _six_bit_scales(word: int) -> DeviceFunction:
    """Q4_K's and Q5_K's. The scale is worked out in byte 0 of a word and the minimum in byte 1, both at once."""

    @device_function
    def scales(words: Array, place: int) -> Scales:
        d, dmin = unpack_halves(words[word])
        own_bytes = 0x40 + 0x11 * (place & 3)
        early = permute_bytes(words[word + 1], words[word + 2], own_bytes)
        nibbles = permute_bytes(words[word + 3], words[word + 3] >> 4, own_bytes)
        both = nibbles & 0x0F0F | early >> 2 & 0x3030 if place & 4 else early
        scale, offset = d * float_from_unsigned(both & 63), -dmin * float_from_unsigned(both >> 8 & 63)
        return scale, scale, offset, offset

    return scales


@device_function
def _q6_k_scales(words: Array, place: int) -> Scales:
    both, (d, _), shift = words[6] ^ 0x8080, unpack_halves(words[7]), float32(128)
    first, second = float_from_unsigned(both & 255) - shift, float_from_unsigned(both >> 8) - shift
    return d * first, d * second, NO_OFFSET, NO_OFFSET


@device_function
def _iq4_xs_scales(words: Array, place: int) -> Scales:
    scale = unpack_halves(words[4])[0] * _less_32(words[5] >> 4 * place, words[4] >> 16 + 2 * place)
    return scale, scale, NO_OFFSET, NO_OFFSET


@device_function
def _iq3_xxs_scales(words: Array, place: int) -> Scales:
    scale = unpack_halves(words[3])[0] * float32(0.25) * float_from_unsigned(2 * (words[2] >> 28) + 1)
    return scale, scale, NO_OFFSET, NO_OFFSET


@device_function
def _iq3_s_scales(words: Array, place: int) -> Scales:
    scale = unpack_halves(words[5])[0] * float_from_unsigned(2 * (words[4] >> 4 * place & 15) + 1)
    return scale, scale, NO_OFFSET, NO_OFFSET


@device_function
def _mxfp4_scales(words: Array, place: int) -> Scales:
    """2 ** (e - 128), written straight into a float's bits. The two smallest are subnormal."""
    e = words[4]
    scale = float_from_bits(uint32((e - 1) << 23) if e > 1 else uint32((e + 1) << 21))
    return scale, scale, NO_OFFSET, NO_OFFSET


@device_function
def _odd_eighths(d: int, first: int, second: int) -> Scales:
    """From the bits of `d`, and each half's own scale."""
    eighth = unpack_halves(d)[0] * float32(0.125)
    return (
        eighth * float_from_unsigned(2 * first + 1),
        eighth * float_from_unsigned(2 * second + 1),
        NO_OFFSET,
        NO_OFFSET,
    )


@device_function
def _iq2_xxs_scales(words: Array, place: int) -> Scales:
    return _odd_eighths(words[2], words[1] >> 28, words[1] >> 28)


def _nibble_scales(word: int) -> DeviceFunction:
    @device_function
    def scales(words: Array, place: int) -> Scales:
        return _odd_eighths(words[word + 1], words[word] & 15, words[word] >> 4)

    return scales


@device_function
def _iq1_s_scales(words: Array, place: int) -> Scales:
    return _odd_eighths(words[2], words[1] >> 12 & 7, words[1] >> 12 & 7)


@device_function
def _iq1_m_scales(words: Array, place: int) -> Scales:
    d = words[2] >> 12 & 0xF | words[2] >> 24 & 0xF0 | words[3] >> 4 & 0xF00 | words[3] >> 16 & 0xF000
    own = (words[3] if place & 4 else words[2]) >> 8 * (place & 2) + 6 * (place & 1)
    return _odd_eighths(d, own & 7, own >> 3 & 7)


_QS, _FIFTH_BITS, _D = Plane("qs", 4, 16), Plane("qh", 1, 1), Plane("d", shared=True)
_K_QS, _K_HEADER = Plane("qs", 4, 32), Plane("d dmin scales", shared=True)

GPU_FORMATS = {
    "q4_0": GpuFormat((_QS, Plane("d")), _nibbles, _one_scale(word=4), zero=8),
    "q4_1": GpuFormat((_QS, Plane("d m")), _nibbles, _scale_and_offset(word=4)),
    "q5_0": GpuFormat((_QS, _FIFTH_BITS, Plane("d")), _bits(4, 1), _one_scale(word=5), zero=16),
    "q5_1": GpuFormat((_QS, _FIFTH_BITS, Plane("d m")), _bits(4, 1), _scale_and_offset(word=5)),
    "q8_0": GpuFormat((Plane("qs"), Plane("d")), _signed_bytes, _one_scale(word=8), zero=128),
    "q2_k": GpuFormat((Plane("qs", 2, 32), Plane("scales"), Plane("d dmin", shared=True)), _bits(2), _q2_k_scales),
    "q3_k": GpuFormat(
        (Plane("qs", 2, 32), Plane("hmask", 1, 32), Plane("scales", shared=True), _D), _bits(2, 1), _q3_k_scales, zero=4
    ),
    "q4_k": GpuFormat((_K_QS, _K_HEADER), _nibbles, _six_bit_scales(word=4)),
    "q5_k": GpuFormat((_K_QS, Plane("qh", 1, 32), _K_HEADER), _bits(4, 1), _six_bit_scales(word=5)),
    "q6_k": GpuFormat(
        (Plane("ql", 4, 64), Plane("qh", 2, 32), Plane("scales"), _D), _bits(4, 2), _q6_k_scales, zero=32
    ),
    "iq4_nl": GpuFormat((_QS, Plane("d")), _levels, _one_scale(word=4), zero=128),
    "iq4_xs": GpuFormat((_QS, Plane("d scales_h scales_l", shared=True)), _levels, _iq4_xs_scales, zero=128),
    "iq3_xxs": GpuFormat(
        (Plane("qs"), Plane("scales_and_signs"), _D), _iq3_xxs_codes, _iq3_xxs_scales, zero=64, grid=tables.IQ3_XXS_GRID
    ),
    "iq3_s": GpuFormat(
        (Plane("qs"), Plane("signs"), Plane("qh"), Plane("scales", shared=True), _D),
        _iq3_s_codes,
        _iq3_s_scales,
        zero=64,
        grid=tables.IQ3_S_GRID,
    ),
    "iq2_xxs": GpuFormat((Plane("qs"), _D), _iq2_xxs_codes, _iq2_xxs_scales, zero=64, grid=tables.IQ2_XXS_GRID),
    "iq2_xs": GpuFormat(
        (Plane("qs"), Plane("scales"), _D), _iq2_xs_codes, _nibble_scales(word=2), zero=64, grid=tables.IQ2_XS_GRID
    ),
    "iq2_s": GpuFormat(
        (Plane("qs"), Plane("signs"), Plane("qh"), Plane("scales"), _D),
        _iq2_s_codes,
        _nibble_scales(word=3),
        zero=64,
        grid=tables.IQ2_S_GRID,
    ),
    "iq1_s": GpuFormat((Plane("qs"), Plane("qh"), _D), _iq1_s_codes, _iq1_s_scales, zero=9, grid=_IQ1_GRID),
    "iq1_m": GpuFormat(
        (Plane("qs"), Plane("qh"), Plane("scales", shared=True)), _iq1_m_codes, _iq1_m_scales, zero=9, grid=_IQ1_GRID
    ),
    "mxfp4": GpuFormat((Plane("qs", 4, 16, new_stripe=1), Plane("e")), _mxfp4_codes, _mxfp4_scales, zero=12),
}
