"""Random arguments for the ops, laid out as the engine lays them out."""

import numpy as np

from refimpl import ops
from refimpl.ops.formats.kv import FORMATS
from refimpl.ops.types import BlockTable, Rows


def normal(rng, *shape, dtype=np.float32, deviation=1.0):
    return (rng.standard_normal(shape, np.float32) * np.float32(deviation)).astype(dtype)


def strided(rng, *shape, deviation=1.0):
    """A view with gaps between its rows, which starts off any 16-byte boundary."""
    return normal(rng, *shape[:-1], shape[-1] + 3, deviation=deviation)[..., 1 : shape[-1] + 1]


def ints(*values):
    return np.array(values, np.int32)


def frequencies(pairs):
    return (10000.0 ** -(np.arange(pairs) / pairs)).astype(np.float32)


def poisoned_rows(kv, blocks, kv_heads, chunk, size, gap=48):
    """Views into one buffer, `gap` bytes into each block. Every byte is 0xFF, which is NaN in every format."""
    stored = FORMATS[kv]
    length = kv_heads * chunk * stored.row_bytes(size)
    memory = np.full((blocks, gap + length + -length % 16), 0xFF, np.uint8)
    codes_end = gap + kv_heads * chunk * stored.code_bytes(size)
    codes = memory[:, gap:codes_end].view(stored.code_dtype).reshape(blocks, kv_heads, chunk, -1)
    scales = memory[:, codes_end : gap + length].view(np.float16)
    return Rows(kv, codes, scales.reshape(blocks, kv_heads, chunk, stored.scales_per_row(size)))


def full_rows(rng, kv, blocks, kv_heads, chunk, size):
    rows = poisoned_rows(kv, blocks, kv_heads, chunk, size)
    ops.set_rows(rows, normal(rng, blocks * chunk, kv_heads, size), np.arange(blocks * chunk))
    return rows


def attention(
    rng, kv, heads, chunk, length, tokens=1, window=None, evicted=(), negative=False, spare=2, placement=0, gap=48
):
    """`attend`'s arguments for the last `tokens` of a text. Every slot that no query sees holds NaN.

    `placement` and `spare` (blocks, and table entries) change where the rows lie and nothing else.
    """
    query_heads, kv_heads, size = heads
    q = strided(rng, tokens, query_heads, size, deviation=2)  # so that a few keys take most of the weight
    k, v = normal(rng, 2, length, kv_heads, size)
    if negative:  # every score is far below that of a slot of zeros
        q[:], k = -np.abs(q), np.abs(k)

    chunks = np.setdiff1d(np.arange(-(-length // chunk)), evicted)
    table = np.full((2, len(chunks) + spare), -1, np.int32)
    table[0, : len(chunks)] = np.random.default_rng(placement).permutation(len(chunks) + spare)[: len(chunks)]
    table[1, : len(chunks)] = chunks * chunk

    seen = np.arange(max(length - tokens - window + 1, 0) if window else 0, length)
    seen = seen[np.isin(seen // chunk, chunks)]
    slots = table[0, np.searchsorted(chunks, seen // chunk)] * chunk + seen % chunk
    keys, values = (poisoned_rows(kv, len(chunks) + spare, kv_heads, chunk, size, gap) for _ in range(2))
    ops.set_rows(keys, k[seen], slots)
    ops.set_rows(values, v[seen], slots)
    return q, keys, values, BlockTable(*table), ints(*range(length - tokens, length)), size**-0.5, window


def awkward_rows(rng, tokens, kv_heads, size):
    """Rows [T, G, D] of every magnitude, with groups that sit on the edges of the quantisers' rounding."""
    x = strided(rng, tokens, kv_heads, size)
    x *= 10 ** rng.uniform(-9, 3.5, (tokens, kv_heads, 1)).astype(np.float32)
    x[0, 0] = 0
    x[1, 0] = normal(rng, size, deviation=1e-38)  # subnormal, and so is its scale
    x[2, 0] = np.resize([127, 0.5, -0.5, 1.5, -2.5, 0.49999997, -127, 126.5], size)  # halves, and tied peaks
    x[3, 0] = np.resize([-8, 8, 0.5, -0.5, 7.5, -7.5, 0.49999997, 6.5], size)
    for token in range(4, tokens, 2):  # within a bit of a half step, where a fused multiply-add gives another code
        peak = rng.choice([8, 127])
        steps = rng.integers(-peak, peak, size) + 0.5
        steps[::32] = peak
        x[token, 0] = steps * rng.uniform(0.1, 10)
    return x
