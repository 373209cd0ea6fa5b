"""The scan in float32: a matrix product, tiled twice.

A thread block stages 32 queries and 64 keys in shared memory, 32 dimensions at a time. Each thread then works on
4 queries and 4 keys in registers: 16 products for 8 reads.
"""

import math

import numpy as np

from cuda_kernels.dialect import LOWEST, ZERO, cuda, device_function, float32, thread_index
from cuda_kernels.ops.rope import rope
from cuda_kernels.ops.rotation import rotate
from cuda_kernels.ops.rows import get_rows
from cuda_kernels.runtime import backend, ceil_div, empty, launch
from refimpl.ops.formats.kv import FORMATS
from refimpl.ops.types import Array, Rows

EACH, QUERY_THREADS, KEY_THREADS, DEPTH = 4, 8, 16, 32
QUERY_TILE, KEY_TILE, SCAN_THREADS = EACH * QUERY_THREADS, EACH * KEY_THREADS, QUERY_THREADS * KEY_THREADS
# Rows of an odd length start in different banks of shared memory, so that reads down a column do not queue.
PADDED_DEPTH, PADDED_KEYS = DEPTH + 1, KEY_TILE + 1


@device_function
def _stage(matrix: Array, first_row: int, first_dim: int, tile: Array) -> None:
    """Copy a corner of `matrix` to `tile`, with zeros for what lies outside."""
    for index in range(thread_index(), len(tile) * DEPTH, SCAN_THREADS):
        row, dim = first_row + index // DEPTH, first_dim + index % DEPTH
        inside = row < matrix.shape[0] and dim < matrix.shape[1]
        tile[index // DEPTH, index % DEPTH] = matrix[row, dim] if inside else ZERO


@device_function
def _tile_scores(queries: Array, first_query: int, keys: Array, first_key: int, scores: Array) -> None:
    """Fill scores [4, 4] with this thread's part of queries @ keys.T."""
    query_tile = cuda.shared.array((QUERY_TILE, PADDED_DEPTH), float32)
    key_tile = cuda.shared.array((KEY_TILE, PADDED_DEPTH), float32)
    query_thread, key_thread = divmod(thread_index(), KEY_THREADS)
    for i in range(EACH):
        for j in range(EACH):
            scores[i, j] = ZERO
    for first_dim in range(0, keys.shape[1], DEPTH):
        _stage(queries, first_query, first_dim, query_tile)
        _stage(keys, first_key, first_dim, key_tile)
        cuda.syncthreads()
        for dim in range(DEPTH):
            for i in range(EACH):
                query = query_tile[query_thread * EACH + i, dim]
                for j in range(EACH):
                    scores[i, j] += query * key_tile[j * KEY_THREADS + key_thread, dim]
        cuda.syncthreads()


@cuda.jit
def scan_kernel(grouped: Array, k: Array, scale: float, out: Array) -> None:
    """grouped [G, queries, D], k [N, C, G, D] -> out [N, G, queries]."""
    scores = cuda.local.array((EACH, EACH), float32)
    gathered = cuda.shared.array((QUERY_TILE, PADDED_KEYS), float32)
    index, kv_head, first_query = cuda.blockIdx.x, cuda.blockIdx.y, cuda.blockIdx.z * QUERY_TILE
    thread, chunk = thread_index(), k.shape[1]
    query_thread, key_thread = divmod(thread, KEY_THREADS)

    top, total = LOWEST, ZERO  # of the query that this thread sums up, if it has one
    for first_key in range(0, chunk, KEY_TILE):
        _tile_scores(grouped[kv_head], first_query, k[index, :, kv_head], first_key, scores)
        for i in range(EACH):
            for j in range(EACH):
                gathered[query_thread * EACH + i, j * KEY_THREADS + key_thread] = scores[i, j] * scale
        cuda.syncthreads()
        if thread < QUERY_TILE:
            for key in range(min(KEY_TILE, chunk - first_key)):
                score = gathered[thread, key]
                old_top, top = top, max(top, score)
                total = total * math.exp(old_top - top) + math.exp(score - top)
    if thread < QUERY_TILE and first_query + thread < out.shape[2]:
        out[index, kv_head, first_query + thread] = top + math.log(total)


def decoded(keys: Rows) -> Array:
    """-> float32 [N, C, G, D]."""
    chunks, kv_heads, chunk, _ = keys.codes.shape
    return get_rows(keys, backend().arrays.arange(chunks, dtype=np.int32)).reshape(chunks, chunk, kv_heads, -1)


def run(q: Array, keys: Rows, starts: Array, frequencies: Array, scale: float) -> Array:
    shape = (k := decoded(keys)).shape
    k = rotate(k.reshape(-1, *shape[2:]), FORMATS[keys.format].key_rotation, inverse=True)
    return masses(q, rope(k.reshape(shape[0], -1, shape[3]), -starts, frequencies).reshape(shape), scale)


def masses(q: Array, k: Array, scale: float) -> Array:
    """q [W, H, D], k [N, C, G, D] -> [N, W, H]."""
    (recent, heads, size), (chunks, _, kv_heads, _) = q.shape, k.shape
    queries = heads // kv_heads * recent
    grouped, out = q.swapaxes(0, 1).reshape(kv_heads, queries, size), empty(chunks, kv_heads, queries)
    launch(scan_kernel, (chunks, kv_heads, ceil_div(queries, QUERY_TILE)), SCAN_THREADS, grouped, k, scale, out)
    return out.reshape(chunks, heads, recent).swapaxes(1, 2)
