"""Writing keys or values into their slots, and reading blocks of them back."""

from cuda_kernels.checks import INT32, expect, expect_rows
from cuda_kernels.dialect import NAN, Kernel, cuda, specialised
from cuda_kernels.ops.formats import READERS, WRITERS, Stored, stored
from cuda_kernels.runtime import element, empty, launch_per_element
from refimpl.ops.formats import FORMATS
from refimpl.ops.types import Array, Rows


@specialised
def make_set_rows_kernel(kv: str) -> Kernel:
    write = WRITERS[kv]

    @cuda.jit
    def set_rows_kernel(rows: Stored, x: Array, slots: Array, units: int) -> None:
        blocks, heads, chunk, _ = rows.codes.shape
        token, column = element()
        head, unit = divmod(column, units)
        slot = slots[token]
        if head < heads and 0 <= slot < blocks * chunk:  # an index of -1 would wrap around to the last block
            write(rows, (slot // chunk, head, slot % chunk), x[token, head], unit)

    return set_rows_kernel


def set_rows(rows: Rows, x: Array, slots: Array) -> None:
    """Store x [T, G, D] at slots [T]. A slot outside the pool is left unwritten."""
    _, heads, _, size = expect_rows("rows", rows)
    tokens, _, _ = expect("x", x, (None, heads, size))
    expect("slots", slots, (tokens,), INT32)
    units = FORMATS[rows.format].scales_per_row(size) or size  # a thread writes a whole group, or one float
    launch_per_element(make_set_rows_kernel(rows.format), tokens, heads * units, stored(rows), x, slots, units)


@specialised
def make_get_rows_kernel(kv: str) -> Kernel:
    read = READERS[kv]

    @cuda.jit
    def get_rows_kernel(rows: Stored, blocks: Array, out: Array) -> None:
        capacity, heads, chunk, _ = rows.codes.shape
        key, column = element()
        head, dim = divmod(column, out.shape[2])
        block = blocks[key // chunk]
        if head < heads:
            out[key, head, dim] = read(rows, (block, head, key % chunk), dim) if 0 <= block < capacity else NAN

    return get_rows_kernel


def get_rows(rows: Rows, blocks: Array) -> Array:
    """The rows of blocks [N] as float32 [N * C, G, D]."""
    _, heads, chunk, size = expect_rows("rows", rows)
    (count,) = expect("blocks", blocks, (None,), INT32)
    out = empty(count * chunk, heads, size)
    launch_per_element(make_get_rows_kernel(rows.format), len(out), heads * size, stored(rows), blocks, out)
    return out
