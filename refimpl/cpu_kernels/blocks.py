"""The twins of `ops/formats/weight_blocks.py`, in vectors. Each function unpacks one `Run` of a block.

The kernels go through all the runs of a block in turn. Whatever two of them both compute, LLVM computes once.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from refimpl.cpu_kernels.vectors import LANES, Address, Vector, constant, half_from_bits, look_up
from refimpl.ops.formats import weight_tables as tables
from refimpl.ops.formats.weights import WEIGHT_FORMATS

FLOAT_BYTES = {"f32": 4, "f16": 2, "bf16": 2}  # these count as formats too, with blocks of 16
EVEN_PARITY = np.array([seven | seven.bit_count() % 2 << 7 for seven in range(128)], np.uint8)
POWERS_OF_TWO = np.ldexp(np.float32(1), np.arange(-128, 128, dtype=np.int32))


class Run(NamedTuple):
    """As many codes as fill a vector. A weight is code * step + offset, and each group of the block has its own two."""

    codes: Vector
    steps: Vector
    offsets: Vector | None = None


class Block:
    """A block in memory, read by the names of its fields, and which of its runs is wanted."""

    def __init__(self, format: str, address: Address, first: int, dtype: DTypeLike) -> None:
        """The run starts at weight `first`. Its codes are 16 of int32, or 32 of int16."""
        self.fields = {name: address + field[1] for name, field in (WEIGHT_FORMATS[format].layout.fields or {}).items()}
        self.first, self.count, self.dtype = first, 4 * LANES // np.dtype(dtype).itemsize, dtype

    def half(self, name: str) -> Vector:
        return self.fields[name].load_half()

    def codes(self, name: str, bits: int, stripe: int) -> Vector:
        """This run of what NumPy's `unpack` gives."""
        return _unpack(self.fields[name], bits, stripe, self.first + np.arange(self.count), self.dtype)

    def flags(self, name: str) -> Vector:
        """A boolean for each weight of the run, from a field with one bit for each."""
        return (self.fields[name] + self.first // 8).load(np.uint8, self.count // 8).view(bool)

    def scales(self, name: str, bits: int, stripe: int, count: int, first: int = 0, skip: int = 0) -> Vector:
        return _unpack(self.fields[name] + skip, bits, stripe, first + np.arange(count), np.int32)

    def of_each_eight(self, name: str, bits: int) -> Vector:
        """For each 8 weights of the run, their number in a field that has one of so many bits for each 8."""
        return self.scales(name, bits, 1, self.count // 8, self.first // 8)

    @property
    def eights(self) -> np.ndarray:
        """Which of the block's groups of 8 weights the run has."""
        return np.arange(self.first, self.first + self.count, 8) // 8

    def either(self, flags: Vector, if_set: int, if_clear: int) -> Vector:
        return flags.choose(*(constant([value] * self.count, self.dtype) for value in (if_set, if_clear)))


def _unpack(field: Address, bits: int, stripe: int, numbers: np.ndarray, dtype: DTypeLike) -> Vector:
    in_a_byte = 8 // bits
    places = numbers // (stripe * in_a_byte) * stripe + numbers % stripe
    packed = (field + int(places.min())).load(np.uint8, int(np.ptp(places)) + 1)
    return packed[places - places.min()].astype(dtype) >> numbers // stripe % in_a_byte * bits & 2**bits - 1


def floats(numbers: Vector) -> Vector:
    return numbers.astype(np.float32)


# Blocks of 32.


def q4_0(block: Block) -> Run:
    return Run(block.codes("qs", 4, 16) - 8, block.half("d"))


def q4_1(block: Block) -> Run:
    return Run(block.codes("qs", 4, 16), block.half("d"), block.half("m"))


def q5_0(block: Block) -> Run:
    return Run(block.codes("qs", 4, 16) | block.either(block.flags("qh"), 0, -16), block.half("d"))


def q5_1(block: Block) -> Run:
    return Run(block.codes("qs", 4, 16) | block.either(block.flags("qh"), 16, 0), block.half("d"), block.half("m"))


def q8_0(block: Block) -> Run:
    return Run((block.fields["qs"] + block.first).load(np.int8, block.count).astype(block.dtype), block.half("d"))


# The K-quants.


def _steps_and_offsets(block: Block) -> tuple[Vector, Vector]:
    """The 12 bytes are taken as three words, so that one instruction unpacks four 6-bit numbers."""
    scales, minimums, nibbles = ((block.fields["scales"] + 4 * word).load(np.int32, 1) for word in range(3))

    def eight(first: Vector, low_bits: Vector) -> Vector:
        last = low_bits & 0x0F0F0F0F | first >> 2 & 0x30303030
        return floats((first & 0x3F3F3F3F).join(last, [0, 1]).view(np.uint8))

    return eight(scales, nibbles) * block.half("d"), eight(minimums, nibbles >> 4) * (block.half("dmin") * -1)


def q2_k(block: Block) -> Run:
    scales, minimums = (floats(block.scales("scales", 4, 16, 16, first)) for first in (0, 16))
    return Run(block.codes("qs", 2, 32), scales * block.half("d"), minimums * (block.half("dmin") * -1))


def q3_k(block: Block) -> Run:
    scales = block.scales("scales", 4, 8, 16) | block.scales("scales", 2, 4, 16, skip=8) << 4
    codes = block.codes("qs", 2, 32) | block.codes("hmask", 1, 32) << 2
    return Run(codes - 4, floats(scales - 32) * block.half("d"))


def q4_k(block: Block) -> Run:
    return Run(block.codes("qs", 4, 32), *_steps_and_offsets(block))


def q5_k(block: Block) -> Run:
    return Run(block.codes("qs", 4, 32) | block.codes("qh", 1, 32) << 4, *_steps_and_offsets(block))


def q6_k(block: Block) -> Run:
    codes = block.codes("ql", 4, 64) | block.codes("qh", 2, 32) << 4
    return Run(codes - 32, floats(block.fields["scales"].load(np.int8)) * block.half("d"))


# Codebooks.


def _levels(block: Block, levels: np.ndarray) -> Vector:
    places = _unpack(block.fields["qs"], 4, 16, block.first + np.arange(block.count), np.uint8)
    return look_up(levels, places).astype(block.dtype)


def _points(block: Block, grid: np.ndarray, points: Vector) -> Vector:
    """A point of the grid is four or eight bytes, which are fetched as one integer."""
    return look_up(grid.view(f"i{grid.shape[1]}").ravel(), points).view(np.int8).astype(block.dtype)


def _signed_points(block: Block, grid: np.ndarray, points: Vector, negative: Vector) -> Vector:
    magnitudes = _points(block, grid, points)
    return negative.choose(magnitudes * -1, magnitudes)


def _even_signs(sevens: Vector) -> Vector:
    return look_up(EVEN_PARITY, sevens & 127).view(bool)


def _odd_eighths(scales: Vector) -> Vector:
    return floats(scales).times_plus(0.25, 0.125)


def iq4_nl(block: Block) -> Run:
    return Run(_levels(block, tables.IQ4_LEVELS), block.half("d"))


def iq4_xs(block: Block) -> Run:
    scales = block.scales("scales_l", 4, 1, 8) | block.scales("scales_h", 2, 1, 8) << 4
    return Run(_levels(block, tables.IQ4_LEVELS), floats(scales - 32) * block.half("d"))


def mxfp4(block: Block) -> Run:
    return Run(_levels(block, tables.MXFP4_LEVELS), look_up(POWERS_OF_TWO, block.scales("e", 8, 1, 1)))


def iq3_xxs(block: Block) -> Run:
    words, eights = block.fields["scales_and_signs"].load(np.int32, 8), block.eights
    points = block.scales("qs", 8, 1, block.count // 4, block.first // 4)
    codes = _signed_points(block, tables.IQ3_XXS_GRID, points, _even_signs(words[eights // 4] >> eights % 4 * 7))
    return Run(codes, floats(words >> 28).times_plus(0.5, 0.25) * block.half("d"))


def iq3_s(block: Block) -> Run:
    fours = block.count // 4, block.first // 4
    points = block.scales("qs", 8, 1, *fours) | block.scales("qh", 1, 1, *fours) << 8
    steps = floats(block.scales("scales", 4, 1, 8) * 2 + 1) * block.half("d")
    return Run(_signed_points(block, tables.IQ3_S_GRID, points, block.flags("signs")), steps)


def iq2_xxs(block: Block) -> Run:
    words, eights = block.fields["qs"].load(np.int32, 16), block.eights
    points, signs = words[eights // 4 * 2] >> eights % 4 * 8 & 255, words[eights // 4 * 2 + 1] >> eights % 4 * 7
    codes = _signed_points(block, tables.IQ2_XXS_GRID, points, _even_signs(signs))
    return Run(codes, _odd_eighths(words[1::2] >> 28) * block.half("d"))


def iq2_xs(block: Block) -> Run:
    both = (block.fields["qs"] + block.first // 4).load(np.uint16, block.count // 8).astype(np.int32)
    codes = _signed_points(block, tables.IQ2_XS_GRID, both & 511, _even_signs(both >> 9))
    return Run(codes, _odd_eighths(block.scales("scales", 4, 1, 16)) * block.half("d"))


def iq2_s(block: Block) -> Run:
    points = block.of_each_eight("qs", 8) | block.of_each_eight("qh", 2) << 8
    codes = _signed_points(block, tables.IQ2_S_GRID, points, block.flags("signs"))
    return Run(codes, _odd_eighths(block.scales("scales", 4, 1, 16)) * block.half("d"))


def _shifted_points(block: Block, high: Vector, down: Vector) -> Vector:
    """The move is folded into the look-up, whose table has each point moved up, and then each moved down."""
    moved = np.concatenate([8 * tables.IQ1_GRID + 1, 8 * tables.IQ1_GRID - 1])
    return _points(block, moved, block.of_each_eight("qs", 8) | (high & 7) << 8 | down << 11)


def iq1_s(block: Block) -> Run:
    shared, eights = block.fields["qh"].load(np.uint16, 8).astype(np.int32), block.eights
    codes = _shifted_points(block, shared[eights // 4] >> eights % 4 * 3, shared[eights // 4] >> 15)
    return Run(codes, _odd_eighths(shared >> 12 & 7) * block.half("d"))


def iq1_m(block: Block) -> Run:
    nibbles, words = block.of_each_eight("qh", 4), block.fields["scales"].load(np.uint16, 4).astype(np.int32)
    quarters, groups = words >> 12 << np.arange(0, 16, 4), np.arange(16)
    d = half_from_bits(quarters[0] | quarters[1] | quarters[2] | quarters[3])
    return Run(
        _shifted_points(block, nibbles, nibbles >> 3), _odd_eighths(words[groups // 4] >> groups % 4 * 3 & 7) * d
    )


UNPACKERS: dict[str, Callable[[Block], Run]] = {name: globals()[name] for name in WEIGHT_FORMATS}


def block_size(format: str) -> tuple[int, int]:
    """In weights, and in bytes."""
    if format in FLOAT_BYTES:
        return LANES, LANES * FLOAT_BYTES[format]
    return WEIGHT_FORMATS[format].block_weights, WEIGHT_FORMATS[format].block_bytes


def runs(format: str, address: Address, dtype: DTypeLike) -> Iterator[Run]:
    """The runs of a block, with a step and an offset for each of 16 lanes: for each int32 code, or pair of int16."""
    weights, count = block_size(format)[0], 4 * LANES // np.dtype(dtype).itemsize
    for first in range(0, weights, count):
        codes, steps, offsets = UNPACKERS[format](Block(format, address, first, dtype))
        groups = np.arange(first, first + count, count // LANES) // (weights // len(steps))
        yield Run(codes, steps[groups], None if offsets is None else offsets[groups])


def decode(format: str, address: Address) -> Iterator[Vector]:
    """A block's weights in float32, 16 at a time, with the same bits as NumPy's."""
    if format == "bf16":  # the top half of a float32
        yield (address.load(np.uint16).astype(np.int32) << 16).view(np.float32)
    elif format in FLOAT_BYTES:
        yield address.load() if format == "f32" else address.load_halves()
    else:
        for codes, steps, offsets in runs(format, address, np.int32):
            yield floats(codes) * steps if offsets is None else floats(codes).times_plus(steps, offsets)
