"""ggml's quantised weight formats, as GGUF files hold them. This is their definition; the kernels are twins.

A row is cut into *weight blocks* of 32 or 256, which have nothing to do with the pool's blocks. Each weight is a small
integer *code* times a scale, in some formats plus an offset. The K-quants (256) quantise the scales too: each group of
16 or 32 has an integer scale, times the weight block's float16 `d`. In the IQ formats and MXFP4, a code indexes a
codebook.

Fields have ggml's names. Each decoder takes weight blocks [N] and returns float32 weights [N, groups, group].
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from refimpl.ops.formats import weight_tables as tables

Decode = Callable[[np.ndarray], np.ndarray]
HALF = "<f2"


@dataclass(frozen=True)
class WeightFormat:
    """One of ggml's quantised types."""

    name: str
    ggml_type: int  # its number in a GGUF file
    block_weights: int
    layout: np.dtype  # a weight block's fields
    decode: Decode

    @property
    def block_bytes(self) -> int:
        return self.layout.itemsize

    def row_bytes(self, weights: int) -> int:
        return weights // self.block_weights * self.block_bytes

    def dequantise(self, blocks: np.ndarray) -> np.ndarray:
        """uint8 [..., row bytes] -> float32 [..., in]."""
        weights = self.decode(np.ascontiguousarray(blocks).reshape(-1).view(self.layout))
        return weights.reshape(*blocks.shape[:-1], blocks.shape[-1] // self.block_bytes * self.block_weights)

    def __str__(self) -> str:
        return self.name


WEIGHT_FORMATS: dict[str, WeightFormat] = {}


def _format(ggml_type: int, weights: int, **fields: str | int) -> Callable[[Decode], Decode]:
    """A decorator that registers a decoder in WEIGHT_FORMATS by its name. A field is HALF, or a number of bytes."""
    layout = np.dtype([(name, HALF, (1,)) if size == HALF else (name, "u1", (size,)) for name, size in fields.items()])

    def enter(decode: Decode) -> Decode:
        WEIGHT_FORMATS[decode.__name__] = WeightFormat(decode.__name__, ggml_type, weights, layout, decode)
        return decode

    return enter


def unpack(packed: np.ndarray, bits: int, stripe: int) -> np.ndarray:
    """Unpack numbers of `bits` bits each: uint8 [N, bytes] -> int8 [N, bytes * 8 / bits].

    ggml packs in stripes: the lowest bits of `stripe` bytes hold the first `stripe` numbers, the bits above them the
    next, and so on. So one shift and one mask of a SIMD register give consecutive numbers.
    """
    count, size = packed.shape
    stripes = packed.reshape(count, size // stripe, 1, stripe)
    numbers = stripes >> np.arange(0, 8, bits, dtype=np.uint8)[:, None] & (1 << bits) - 1
    return numbers.reshape(count, size * 8 // bits).view(np.int8)


def _scaled(codes: np.ndarray, d: np.ndarray, scales: np.ndarray | None = None) -> np.ndarray:
    """codes [N, weights] times d [N, 1], and times any scales [N, groups] -> float32 [N, groups, group]."""
    steps = d.astype(np.float32) if scales is None else d.astype(np.float32) * scales
    return steps[:, :, None] * codes.reshape(*steps.shape, codes.shape[1] // steps.shape[1])


# Weight blocks of 32.


@_format(2, 32, d=HALF, qs=16)
def q4_0(block: np.ndarray) -> np.ndarray:
    return _scaled(unpack(block["qs"], 4, 16) - 8, block["d"])


@_format(3, 32, d=HALF, m=HALF, qs=16)
def q4_1(block: np.ndarray) -> np.ndarray:
    return _scaled(unpack(block["qs"], 4, 16), block["d"]) + block["m"][:, None]


@_format(6, 32, d=HALF, qh=4, qs=16)
def q5_0(block: np.ndarray) -> np.ndarray:
    codes = unpack(block["qs"], 4, 16) | unpack(block["qh"], 1, 1) << 4
    return _scaled(codes - 16, block["d"])


@_format(7, 32, d=HALF, m=HALF, qh=4, qs=16)
def q5_1(block: np.ndarray) -> np.ndarray:
    codes = unpack(block["qs"], 4, 16) | unpack(block["qh"], 1, 1) << 4
    return _scaled(codes, block["d"]) + block["m"][:, None]


@_format(8, 32, d=HALF, qs=32)
def q8_0(block: np.ndarray) -> np.ndarray:
    return _scaled(block["qs"].view(np.int8), block["d"])


# The K-quants.


def _less_minimums(weights: np.ndarray, dmin: np.ndarray, minimums: np.ndarray) -> np.ndarray:
    return weights - (dmin.astype(np.float32) * minimums)[:, :, None]


def _scales_and_minimums(packed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """12 bytes -> 8 scales and 8 minimums of 6 bits. The last four keep their top 2 bits in the first four's bytes."""
    scales, minimums, nibbles = np.split(packed, 3, axis=1)
    return (
        np.hstack([scales & 63, nibbles & 15 | scales >> 6 << 4]),
        np.hstack([minimums & 63, nibbles >> 4 | minimums >> 6 << 4]),
    )


@_format(10, 256, scales=16, qs=64, d=HALF, dmin=HALF)
def q2_k(block: np.ndarray) -> np.ndarray:
    weights = _scaled(unpack(block["qs"], 2, 32), block["d"], block["scales"] & 15)
    return _less_minimums(weights, block["dmin"], block["scales"] >> 4)


@_format(11, 256, hmask=32, qs=64, scales=12, d=HALF)
def q3_k(block: np.ndarray) -> np.ndarray:
    codes = unpack(block["qs"], 2, 32) | unpack(block["hmask"], 1, 32) << 2
    scales = unpack(block["scales"][:, :8], 4, 8) | unpack(block["scales"][:, 8:], 2, 4) << 4
    return _scaled(codes - 4, block["d"], scales - 32)


@_format(12, 256, d=HALF, dmin=HALF, scales=12, qs=128)
def q4_k(block: np.ndarray) -> np.ndarray:
    scales, minimums = _scales_and_minimums(block["scales"])
    return _less_minimums(_scaled(unpack(block["qs"], 4, 32), block["d"], scales), block["dmin"], minimums)


@_format(13, 256, d=HALF, dmin=HALF, scales=12, qh=32, qs=128)
def q5_k(block: np.ndarray) -> np.ndarray:
    codes = unpack(block["qs"], 4, 32) | unpack(block["qh"], 1, 32) << 4
    scales, minimums = _scales_and_minimums(block["scales"])
    return _less_minimums(_scaled(codes, block["d"], scales), block["dmin"], minimums)


@_format(14, 256, ql=128, qh=64, scales=16, d=HALF)
def q6_k(block: np.ndarray) -> np.ndarray:
    codes = unpack(block["ql"], 4, 64) | unpack(block["qh"], 2, 32) << 4
    return _scaled(codes - 32, block["d"], block["scales"].view(np.int8))


# Codebooks.


@_format(20, 32, d=HALF, qs=16)
def iq4_nl(block: np.ndarray) -> np.ndarray:
    return _scaled(tables.IQ4_LEVELS[unpack(block["qs"], 4, 16)], block["d"])


@_format(23, 256, d=HALF, scales_h=2, scales_l=4, qs=128)
def iq4_xs(block: np.ndarray) -> np.ndarray:
    scales = unpack(block["scales_l"], 4, 1) | unpack(block["scales_h"], 2, 1) << 4
    return _scaled(tables.IQ4_LEVELS[unpack(block["qs"], 4, 16)], block["d"], scales - 32)


@_format(39, 32, e=1, qs=16)
def mxfp4(block: np.ndarray) -> np.ndarray:
    """4-bit floats that share a power of two, 2 ** (e - 127). The levels are doubled, so it is halved."""
    return _scaled(tables.MXFP4_LEVELS[unpack(block["qs"], 4, 16)], np.ldexp(np.float32(1), block["e"] - np.int32(128)))


def _fields(words: np.ndarray, bits: int) -> np.ndarray:
    """The lowest four numbers of `bits` bits in each word: [N, words] -> [N, 4 * words]."""
    numbers = words[:, :, None] >> np.arange(0, 4 * bits, bits, dtype=words.dtype) & (1 << bits) - 1
    return numbers.reshape(len(words), 4 * words.shape[1])


def _even_signs(sevens: np.ndarray) -> np.ndarray:
    """7 sign bits for each 8 weights [N, 32] -> 1 or -1 [N, 256]. The eighth makes the number of negatives even."""
    seven = unpack(sevens.astype(np.uint8), 1, 1).reshape(-1, 32, 8)[:, :, :7]
    return 1 - 2 * np.dstack([seven, np.bitwise_xor.reduce(seven, axis=2)]).reshape(-1, 256)


def _odd_eighths(scales: np.ndarray) -> np.ndarray:
    return (2 * scales + 1).astype(np.float32) / 8


@_format(18, 256, d=HALF, qs=64, scales_and_signs=32)
def iq3_xxs(block: np.ndarray) -> np.ndarray:
    """Each 32 weights share a word: 7 sign bits for each 8 weights, then a 4-bit scale."""
    words = block["scales_and_signs"].view("<u4")
    codes = tables.IQ3_XXS_GRID[block["qs"]].reshape(-1, 256) * _even_signs(_fields(words, 7))
    return _scaled(codes, block["d"], 2 * _odd_eighths(words >> 28))


@_format(21, 256, d=HALF, qs=64, qh=8, signs=32, scales=4)
def iq3_s(block: np.ndarray) -> np.ndarray:
    points = block["qs"] | unpack(block["qh"], 1, 1).astype(np.int16) << 8
    codes = tables.IQ3_S_GRID[points].reshape(-1, 256) * (1 - 2 * unpack(block["signs"], 1, 1))
    return _scaled(codes, block["d"], 2 * unpack(block["scales"], 4, 1) + 1)


@_format(16, 256, d=HALF, qs=64)
def iq2_xxs(block: np.ndarray) -> np.ndarray:
    """A point is now eight magnitudes. Each 32 weights have a word of four points, and then a word like IQ3_XXS's."""
    points, words = block["qs"].view("<u4")[:, 0::2], block["qs"].view("<u4")[:, 1::2]
    codes = tables.IQ2_XXS_GRID[_fields(points, 8)].reshape(-1, 256) * _even_signs(_fields(words, 7))
    return _scaled(codes, block["d"], _odd_eighths(words >> 28))


@_format(17, 256, d=HALF, qs=64, scales=8)
def iq2_xs(block: np.ndarray) -> np.ndarray:
    """Each 8 weights have 9 bits for their point, and then 7 sign bits."""
    both = block["qs"].view("<u2")
    codes = tables.IQ2_XS_GRID[both & 511].reshape(-1, 256) * _even_signs(both >> 9)
    return _scaled(codes, block["d"], _odd_eighths(unpack(block["scales"], 4, 1)))


@_format(22, 256, d=HALF, qs=32, signs=32, qh=8, scales=8)
def iq2_s(block: np.ndarray) -> np.ndarray:
    points = block["qs"] | unpack(block["qh"], 2, 1).astype(np.int16) << 8
    codes = tables.IQ2_S_GRID[points].reshape(-1, 256) * (1 - 2 * unpack(block["signs"], 1, 1))
    return _scaled(codes, block["d"], _odd_eighths(unpack(block["scales"], 4, 1)))


def _shifted_points(low: np.ndarray, high: np.ndarray, down: np.ndarray) -> np.ndarray:
    """An IQ1 point is eight of -1, 0 and 1, all moved up or `down` by 1/8. Each [N, 32] -> eighths [N, 256]."""
    points = tables.IQ1_GRID[low | high.astype(np.int16) << 8]
    return (8 * points + 1 - 2 * down.astype(np.int8)[:, :, None]).reshape(-1, 256)


@_format(19, 256, d=HALF, qs=32, qh=16)
def iq1_s(block: np.ndarray) -> np.ndarray:
    """Each 32 weights share 16 bits: the top 3 bits of each of four points, a 3-bit scale, and which way they move."""
    shared = block["qh"].view("<u2")
    codes = _shifted_points(block["qs"], _fields(shared, 3), np.repeat(shared >> 15, 4, axis=1))
    return _scaled(codes, block["d"], _odd_eighths(shared >> 12 & 7))


@_format(29, 256, qs=32, qh=16, scales=8)
def iq1_m(block: np.ndarray) -> np.ndarray:
    """`scales` is four 16-bit words. Each has four 3-bit scales, and then a quarter of the bits of `d`."""
    nibbles, scales = unpack(block["qh"], 4, 1), block["scales"].view("<u2")
    quarters = scales >> 12 << np.arange(0, 16, 4, dtype=np.uint16)
    d = np.bitwise_or.reduce(quarters, axis=1)[:, None].view(np.float16)
    return _scaled(_shifted_points(block["qs"], nibbles & 7, nibbles >> 3), d, _odd_eighths(_fields(scales, 3)))
