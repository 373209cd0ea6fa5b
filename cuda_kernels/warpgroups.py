"""`wgmma`, the matrix product of sm_90 alone. Each instruction has a Python twin, as in `primitives.py`.

Four neighbouring warps, a *warpgroup*, multiply 64 rows by up to 256 columns. Each warp gets 16 rows of the sums, as
`mma`'s C fragments side by side. The tensor cores read the operands from shared memory themselves, and the warps only
start a product and later wait for it.

A float16 matrix lies there in *atoms* of 8 rows by 128 bytes. An atom's 16-byte pieces are *swizzled*: piece p of row r
is in place p xor r. So a row has all 32 banks to itself, and so has a column of pieces, with no padding.
"""

from functools import cache
from typing import Any

import numpy as np

from cuda_kernels.backends.simulator import meet_warp
from cuda_kernels.dialect import WARP, Address, DeviceFunction, Word, cuda, device_function, thread_index
from cuda_kernels.inline_ptx import accumulating, instruction
from refimpl.ops.types import Array

WARPS = 4
ATOM_ROWS, ATOM_WIDTH, ATOM_BYTES = 8, 128, 1024


def _swizzled(row: Any, byte: Any, pitch: int) -> Any:
    """The offset of a row's byte, in a matrix with `pitch` bytes to a row. Its atoms lie row after row."""
    atom = row // ATOM_ROWS * ATOM_ROWS * pitch + byte // ATOM_WIDTH * ATOM_BYTES
    return atom + row % ATOM_ROWS * ATOM_WIDTH + (byte % ATOM_WIDTH ^ row % ATOM_ROWS * 16)


swizzled = device_function(_swizzled)

# The tensor cores read shared memory by a path of their own. This makes a thread's earlier writes visible on it.
publish = instruction("fence.proxy.async.shared::cta;", "->", lambda: None, pure=False)
# A run of products comes between these two. The registers that they take must be ready before it.
arrive = instruction("wgmma.fence.sync.aligned;", "->", lambda: None, pure=False)
commit = instruction("wgmma.commit_group.sync.aligned;", "->", lambda: None, pure=False)


# `cuda.syncthreads` for two warpgroups that need not be at the same line: this barrier only counts arrivals.
meet = instruction("bar.sync 1, 256;", "->", lambda: cuda.syncthreads(), pure=False)


@cache
def make_await(count: int) -> DeviceFunction:
    """(sums, `count` in all): wait for the products that have been committed. Until then, leave their sums alone."""
    return accumulating("wgmma.wait_group.sync.aligned 0;", count, "", lambda sums: None)


def _describe(name: str, operand: int, pitch: int) -> str:
    """PTX for a *descriptor*: the address, the steps to the next atom across and down, all in 16s, and the swizzle.

    The address is two operands, a start and a constant offset, so that a run of products costs one addition each.
    """
    across, down_and_swizzle = ATOM_BYTES // 16 << 16, ATOM_ROWS * pitch // 16 | 1 << 30
    return (
        f".reg .b64 {name}; {{.reg .b32 start, offset; cvt.u32.u64 start, ${operand}; bfe.u32 start, start, 4, 14; "
        f"shr.u32 offset, ${operand + 1}, 4; add.u32 offset, offset, {across}; add.u32 start, start, offset; "
        f"mov.b64 {name}, {{start, {down_and_swizzle}}};}}"
    )


def _product(columns: int) -> str:
    sums = ",".join(f"${index}" for index in range(columns // 2))
    return f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.f16.f16 {{{sums}}}"


def _read(corner: Address, rows: int, columns: int, pitch: int) -> np.ndarray:
    """float32 [rows, columns]. `corner` is where its first element lies, which is in an atom's first row."""
    skipped = corner.offset % ATOM_WIDTH
    offsets = _swizzled(np.arange(rows)[:, None], skipped + 2 * np.arange(columns), pitch)
    return corner.array.view(np.float16)[(corner.offset - skipped + offsets) // 2].astype(np.float32)


def _add_own_share(sums: Array, a: np.ndarray, b: np.ndarray) -> None:
    """Of a warp's a [16, 16] @ b [16, columns], onto sums [columns / 8, 2, 2]."""
    quad, member = divmod(thread_index() % WARP, 4)
    sums += (a[[quad, quad + 8]] @ b).reshape(2, -1, 4, 2)[:, :, member].swapaxes(0, 1)


@cache
def make_times_rows(columns: int, pitch: int, apart: int) -> DeviceFunction:
    """(sums, A, offset, B, offset): start sums += A [64, 16] @ B [columns, 16].T, given where their corners lie.

    A is made of every `apart`th eight of the rows there.
    """
    first = columns // 2

    def twin(sums: Array, a: Address, a_offset: int, b: Address, b_offset: int) -> None:
        own_rows = a + a_offset + thread_index() // WARP % WARPS * 16 * apart * pitch
        _add_own_share(sums, _read(own_rows, 16, 16, apart * pitch), _read(b + b_offset, columns, 16, pitch).T)

    described = _describe("a", first, apart * pitch) + _describe("b", first + 2, pitch)
    return accumulating(f"{{{described} {_product(columns)}, a, b, 1, 1, 1, 0, 0;}}", first, "lrlr", twin)


@cache
def make_times_columns(columns: int, pitch: int) -> DeviceFunction:
    """(sums, a0, a1, a2, a3, B, offset): start sums += A [64, 16] @ B [16, columns], with A in fragments."""
    first = columns // 2

    def twin(sums: Array, a0: Word, a1: Word, a2: Word, a3: Word, b: Address, offset: int) -> None:
        fragments, _ = meet_warp(np.array([a0, a1, a2, a3], np.uint32).view(np.float16).astype(np.float32))
        a = np.reshape(fragments, (8, 4, 2, 2, 2)).transpose(3, 0, 2, 1, 4).reshape(16, 16)
        _add_own_share(sums, a, _read(b + offset, 16, columns, pitch))

    a = ",".join(f"${first + word}" for word in range(4))
    ptx = f"{{{_describe('b', first + 4, pitch)} {_product(columns)}, {{{a}}}, b, 1, 1, 1, 1;}}"
    return accumulating(ptx, first, "rrrrlr", twin)
