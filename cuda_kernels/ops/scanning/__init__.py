"""`chunk_masses`, and `scan_chunks`, which turns the keys back first.

`portable.py` works in float32, and `tensor_cores.py` in float16, for keys that hold no more.
A chunk's result has the same bits wherever it stands in the batch.
"""

from cuda_kernels.checks import INT32, expect, expect_groups, expect_rows, require
from cuda_kernels.ops.scanning import portable, tensor_cores
from refimpl.ops.types import Array, Rows


def scan_chunks(q: Array, keys: Rows, starts: Array, frequencies: Array, scale: float) -> Array:
    """q [W, H, D], the keys of N whole chunks, their first positions [N], frequencies [P] -> [N, W, H]."""
    chunks, kv_heads, _, size = expect_rows("keys", keys)
    _, heads, _ = expect("q", q, (None, None, size))
    expect_groups(heads, kv_heads)
    expect("starts", starts, (chunks,), INT32)
    (pairs,) = expect("frequencies", frequencies, (None,))
    require(2 * pairs <= size, f"{pairs} frequencies are too many for a head of {size}")
    method = tensor_cores if tensor_cores.serves(keys.format, size) else portable
    return method.run(q, keys, starts, frequencies, float(scale))


def chunk_masses(q: Array, keys: Rows, scale: float) -> Array:
    """q [T, H, D], the keys of N blocks -> [N, T, H]."""
    _, kv_heads, _, size = expect_rows("keys", keys)
    expect_groups(expect("q", q, (None, None, size))[1], kv_heads)
    if tensor_cores.reads_in_place(keys, size):
        return tensor_cores.masses(q, keys.format, keys.codes, keys.scales, float(scale))
    return portable.masses(q, portable.decoded(keys), float(scale))
