"""Reading blocks of stored rows back."""

from cuda_kernels.checks import INT32, expect, expect_rows
from cuda_kernels.dialect import NAN, Kernel, cuda, specialised
from cuda_kernels.ops.formats import READERS, Stored, stored
from cuda_kernels.runtime import element, empty, launch_per_element
from refimpl.ops.types import Array, Rows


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
