"""Quantised weights on a GPU: ggml's blocks, taken apart into the planes that `formats.py` describes."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import cast

import numpy as np

from cuda_kernels.checks import Shape, expect_shape, require
from cuda_kernels.ops.quantised.formats import GPU_FORMATS, Plane
from cuda_kernels.runtime import backend, empty
from refimpl.ops.formats.stack_bytes import Apart, array_apart
from refimpl.ops.formats.weights import WEIGHT_FORMATS, QuantisedMatrix, WeightFormat, random_matrix, stored_shape
from refimpl.ops.types import Array

PART_BYTES = 16 << 20  # packed at a time, so that loading needs little memory beyond the weights
RANDOM_BLOCKS = 8191  # how many different ones a random matrix has at most


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    """A `QuantisedMatrix` on a GPU: the same bits in another order."""

    format: str
    planes: tuple[Array, ...]  # flat uint8, row after row
    shape: tuple[int, ...]  # [..., out, in]
    unrounded: bool

    @property
    def dtype(self) -> WeightFormat:
        return WEIGHT_FORMATS[self.format]

    @property
    def nbytes(self) -> int:
        return sum(plane.nbytes for plane in self.planes)

    def __len__(self) -> int:
        return self.shape[0]


def expect_packed(name: str, weight: PackedMatrix, shape: Shape) -> tuple[int, ...]:
    """Return the shape of `weight`, or refuse it by name."""
    require(isinstance(weight, PackedMatrix), f"{name} must come from upload_quantised, and not be a {type(weight)}")
    expect_shape(name, weight.shape, shape)
    require(0 not in weight.shape, f"{name} must not be empty")
    return weight.shape


def byte_numbers(format: str, plane: Plane) -> list[int]:
    """Which bytes of a block go to this plane."""
    fields = cast(dict, WEIGHT_FORMATS[format].layout.fields)  # name -> type, offset
    return [fields[name][1] + byte for name in plane.fields.split() for byte in range(fields[name][0].itemsize)]


def pack(matrix: QuantisedMatrix) -> PackedMatrix:
    """Copy a matrix from the host, and reorder it on the device."""
    arrays, layout, block_bytes = backend().arrays, GPU_FORMATS[matrix.format], matrix.dtype.block_bytes
    sources = [arrays.asarray(byte_numbers(matrix.format, plane)) for plane in layout.planes]
    targets = [empty(matrix.nbytes // block_bytes, len(source), dtype=np.uint8) for source in sources]
    done = 0
    for part in np.array_split(matrix.blocks, min(len(matrix), 1 + matrix.nbytes // PART_BYTES) or 1):
        blocks = arrays.asarray(part).reshape(part.size // block_bytes, block_bytes)
        for plane, source, target in zip(layout.planes, sources, targets, strict=True):
            target[done : done + len(blocks)] = _in_words(blocks[:, source], plane)
        done += len(blocks)
    grid = [] if layout.grid is None else [arrays.asarray(layout.grid.view(np.uint8))]
    return PackedMatrix(matrix.format, tuple(part.ravel() for part in targets + grid), matrix.shape, matrix.unrounded)


def _in_words(packed: Array, plane: Plane) -> Array:
    """uint8 [N, bytes], from the file's stripes to the GPU's."""
    if plane.bits == 8:
        return packed
    shifts = backend().arrays.arange(0, 8, plane.bits, dtype=np.uint8)[:, None]
    numbers = packed.reshape(-1, 1, plane.stripe) >> shifts & np.uint8(2**plane.bits - 1)
    shifted = numbers.reshape(-1, len(shifts), plane.new_stripe) << shifts
    return reduce(operator.or_, shifted.swapaxes(0, 1)).reshape(packed.shape)


def take_apart(stack: Array) -> Apart:
    """Of any stack that the GPU's `mix_experts` takes. A format's grid of values belongs to no one expert."""
    if not isinstance(stack, PackedMatrix):
        return array_apart(stack)
    count = len(GPU_FORMATS[stack.format].planes)
    format, grid, matrix, unrounded = stack.format, stack.planes[count:], stack.shape[1:], stack.unrounded

    def put_together(parts: Sequence[Array]) -> PackedMatrix:
        return PackedMatrix(format, (*(part.ravel() for part in parts), *grid), (len(parts[0]), *matrix), unrounded)

    return [plane.reshape(len(stack), -1) for plane in stack.planes[:count]], put_together


def random_packed(format: str, shape: tuple[int, ...], deviation: float, seed: int, unrounded: bool) -> PackedMatrix:
    """The host draws a few thousand blocks. A larger matrix repeats them in a random order, on the device."""
    count = math.prod(stored_shape(format, shape)) // WEIGHT_FORMATS[format].block_bytes
    few, planes = min(count, RANDOM_BLOCKS), len(GPU_FORMATS[format].planes)
    drawn = pack(random_matrix(format, (few, WEIGHT_FORMATS[format].block_weights), deviation, seed)).planes
    if count > few:
        order = backend().arrays.asarray(np.random.default_rng(seed).integers(few, size=count, dtype=np.int32))
        drawn = (*(plane.reshape(few, -1).take(order, axis=0).ravel() for plane in drawn[:planes]), *drawn[planes:])
    return PackedMatrix(format, drawn, tuple(shape), unrounded)
