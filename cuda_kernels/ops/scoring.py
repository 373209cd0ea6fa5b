"""The arithmetic of the `qk` and `scan` policies. No thread block sees two chunks, so a chunk's result has the
same bits wherever it stands in the batch.
"""

import math

import numpy as np

from cuda_kernels.checks import INT32, expect, expect_groups, expect_rows
from cuda_kernels.dialect import INFINITY, LOWEST, WARP, ZERO, cuda, device_function, float32, thread_index
from cuda_kernels.ops.hadamard import hadamard
from cuda_kernels.ops.rope import rope
from cuda_kernels.ops.rows import get_rows
from cuda_kernels.reductions import warp_sum
from cuda_kernels.runtime import backend, ceil_div, element, empty, launch, launch_per_element
from refimpl.ops.formats import FORMATS
from refimpl.ops.types import Array, Rows

SHORTEST = float32(1e-12)  # a vector of zeros has a cosine of 0


def _plain_keys(keys: Rows) -> Array:
    """Stored keys as the model made them, after RoPE: float32 [N, C, G, D]."""
    chunks, kv_heads, chunk, size = expect_rows("keys", keys)
    k = get_rows(keys, backend().arrays.arange(chunks, dtype=np.int32))
    return (hadamard(k) if FORMATS[keys.format].quantised else k).reshape(chunks, chunk, kv_heads, size)


@cuda.jit
def key_means_kernel(k: Array, out: Array) -> None:
    _, chunk, kv_heads, size = k.shape
    index, column = element()
    head, dim = divmod(column, size)
    if head < kv_heads:
        total = ZERO
        for row in range(chunk):
            total += k[index, row, head, dim]
        out[index, head, dim] = total / float32(chunk)


def key_means(keys: Rows) -> Array:
    """The mean key of each of N whole chunks -> [N, G, D]."""
    k = _plain_keys(keys)
    chunks, _, kv_heads, size = k.shape
    out = empty(chunks, kv_heads, size)
    launch_per_element(key_means_kernel, chunks, kv_heads * size, k, out)
    return out


@cuda.jit
def cosines_kernel(query: Array, summaries: Array, cosines: Array) -> None:
    """A warp for each chunk, layer and query head."""
    index, layer, head = cuda.blockIdx.x, cuda.blockIdx.y, cuda.blockIdx.z
    kv_head = head // (query.shape[1] // summaries.shape[2])
    product = query_squares = key_squares = ZERO
    for dim in range(thread_index(), query.shape[2], WARP):
        q, k = query[layer, head, dim], summaries[index, layer, kv_head, dim]
        product += q * k
        query_squares += q * q
        key_squares += k * k
    query_length, key_length = math.sqrt(warp_sum(query_squares)), math.sqrt(warp_sum(key_squares))
    cosine = warp_sum(product) / max(query_length, SHORTEST) / max(key_length, SHORTEST)
    if thread_index() == 0:
        cosines[index, layer, head] = cosine


@cuda.jit
def best_cosines_kernel(cosines: Array, out: Array) -> None:
    chunks, layers, heads = cosines.shape
    _, index = element()
    if index < chunks:
        total = ZERO
        for layer in range(layers):
            best = -INFINITY
            for head in range(heads):
                cosine = cosines[index, layer, head]
                if cosine > best or cosine != cosine:  # `max` would drop a NaN, which means "no score"
                    best = cosine
            total += best
        out[index] = total / float32(layers)


def qk_scores(query: Array, summaries: Array) -> Array:
    """query [L, H, D], summaries [N, L, G, D] -> [N]."""
    layers, heads, size = expect("query", query, (None, None, None))
    chunks, _, kv_heads, _ = expect("summaries", summaries, (None, layers, None, size))
    expect_groups(heads, kv_heads)
    cosines, out = empty(chunks, layers, heads), empty(chunks)
    launch(cosines_kernel, cosines.shape, WARP, query, summaries, cosines)
    launch_per_element(best_cosines_kernel, 1, chunks, cosines, out)
    return out


# The scan is a matrix product, tiled twice. A thread block stages 32 queries and 64 keys in shared memory, 32
# dimensions at a time. Each thread then works on 4 queries and 4 keys in registers: 16 products for 8 reads.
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


def scan_chunks(q: Array, keys: Rows, starts: Array, frequencies: Array, scale: float) -> Array:
    """q [W, H, D], the keys of N whole chunks, their first positions [N], frequencies [P] -> [N, W, H]."""
    chunks, kv_heads, _, size = expect_rows("keys", keys)
    recent, heads, _ = expect("q", q, (None, None, size))
    queries = expect_groups(heads, kv_heads) * recent
    expect("starts", starts, (chunks,), INT32)
    k = _plain_keys(keys)
    k = rope(k.reshape(chunks, -1, size), -starts, frequencies).reshape(k.shape)

    grouped, out = q.swapaxes(0, 1).reshape(kv_heads, queries, size), empty(chunks, kv_heads, queries)
    grid = (chunks, kv_heads, ceil_div(queries, QUERY_TILE))
    launch(scan_kernel, grid, SCAN_THREADS, grouped, k, float(scale), out)
    return out.reshape(chunks, heads, recent).swapaxes(1, 2)
