"""What is done along one row of weights. This is all that is compiled for each format: the kernels call it by address.

`dot` and `dot_rounded` take two rows at once, as each addition to one sum has to wait some cycles for the last.
Their results go `gap` floats apart.
"""

import itertools
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from numba import cfunc, types

from refimpl.cpu_kernels.blocks import block_size, decode, floats, runs
from refimpl.cpu_kernels.compiling import kernel, named, reads
from refimpl.cpu_kernels.vectors import (
    LANES,
    ROUNDER,
    VECTOR,
    Address,
    Array,
    Index,
    Running,
    Vector,
    constant,
    loop,
    pair_products,
    totals,
    vectorised,
)

AHEAD = 2048  # bytes. The processor's own prefetching stops at the end of each page.


def _blocks(format: str, rows: list[Address], size: Index) -> Iterator[tuple[list[Address], Index]]:
    """A loop along rows of `size` weights. It gives a block of each, and the offset of the floats that go with it."""
    weights, block_bytes = block_size(format)
    with loop(size // weights) as number:
        blocks = [row + number * block_bytes for row in rows]
        for block, line in itertools.product(blocks, range(0, block_bytes, 64)):
            (block + AHEAD + line).prefetch()
        yield blocks, number * (4 * weights)


def _store_each(two: Vector, out: Address, gap: Index) -> None:
    out.store(two[0])
    (out + gap * 4).store(two[1])


@vectorised
def _widen(format: str, row: Address, out: Address, size: Index) -> None:
    for (block,), offset in _blocks(format, [row], size):
        for number, weights in enumerate(decode(format, block)):
            (out + offset + number * VECTOR).store(weights)


@vectorised
def _dot(format: str, one: Address, other: Address, x: Address, out: Address, gap: Index, size: Index) -> None:
    sums = Running(), Running()
    for blocks, offset in _blocks(format, [one, other], size):
        for number, both in enumerate(zip(*(decode(format, block) for block in blocks), strict=True)):
            for total, weights in zip(sums, both, strict=True):
                total.add(weights, (x + offset + number * VECTOR).load())
    _store_each(totals([total.lanes for total in sums]), out, gap)


@vectorised
def _dot_rounded(format: str, one: Address, other: Address, x: Address, out: Address, gap: Index, size: Index) -> None:
    """x comes from `rounded`. One instruction multiplies 32 codes by its integers, and only the sums become floats."""
    sums = [(Running(), Running()) for _ in range(2)]
    for blocks, offset in _blocks(format, [one, other], size):
        for number, both in enumerate(zip(*(runs(format, block, np.int16) for block in blocks), strict=True)):
            inputs = x + offset + 2 * number * VECTOR
            for (scaled, shifted), (codes, steps, offsets) in zip(sums, both, strict=True):
                scaled.add(floats(pair_products(codes, inputs.load(np.int16, 2 * LANES))), steps)
                if offsets is not None:
                    shifted.add((inputs + VECTOR).load(), offsets)
    unit = (x + size * 4).load(np.float32, 1)
    _store_each(totals([scaled.lanes + shifted.lanes for scaled, shifted in sums]) * unit, out, gap)


@vectorised
def _round(x: Array, out: Array) -> None:
    unit, ones = out[x.shape[0]].load(np.float32, 1), constant([1] * 2 * LANES, np.int16)
    per_unit = (unit < 1e-38).choose(constant([0]), constant([1]) / unit)
    with loop(x.shape[0] // (2 * LANES)) as run:
        first, second = ((x[run * 2 * LANES] + at).load().times_plus(per_unit, ROUNDER) for at in (0, VECTOR))
        whole = first.view(np.int16).join(second.view(np.int16), np.arange(0, 4 * LANES, 2))
        out[run * 2 * LANES].store(whole)
        out[run * 2 * LANES + LANES].store(floats(pair_products(whole, ones)))


@kernel(reads(np.float32, 1))
def rounded(x: np.ndarray) -> np.ndarray:
    """A token's activations [in] as 16-bit multiples of one unit, each off by at most 1/65,534 of the largest.

    The result is [1, in]. Each 32 of its floats hold 32 int16, then the 16 sums of their pairs. The unit follows it.
    """
    size, largest = len(x), 0
    for bits in x.view(np.int32):  # floats' bits sort as their magnitudes do, with NaN on top
        largest = max(largest, bits & 0x7FFFFFFF)
    unit = np.int32(largest).view(np.float32) / np.float32(32767)

    memory = np.empty(size + LANES + 1, np.float32)
    out = memory[-np.int64(memory.ctypes.data) % VECTOR // 4 :]
    out[size] = unit
    _round(x, out)
    return out[:size].reshape(1, size)


@cache
def row_function(name: str, format: str) -> Any:
    """Compiled, with its `address`: widen(row, out, size), or dot or dot_rounded(row, row, x, out, gap, size)."""

    def widen(row: Any, out: Any, size: int) -> None:
        _widen(format, row, out, size)

    def dot(one: Any, other: Any, x: Any, out: Any, gap: int, size: int) -> None:
        _dot(format, one, other, x, out, gap, size)

    def dot_rounded(one: Any, other: Any, x: Any, out: Any, gap: int, size: int) -> None:
        _dot_rounded(format, one, other, x, out, gap, size)

    pointer, integer = types.voidptr, types.int64
    of_dot = types.void(pointer, pointer, pointer, pointer, integer, integer)
    function, signature = {
        "widen": (widen, types.void(pointer, pointer, integer)),
        "dot": (dot, of_dot),
        "dot_rounded": (dot_rounded, of_dot),
    }[name]
    return cfunc(signature, cache=True)(named(function, format))
