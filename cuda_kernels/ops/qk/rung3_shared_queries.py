"""Rung 3: nothing is read, or measured, twice.

A thread block takes one KV head of one layer, and many chunks. It puts that head's queries in shared memory, at
length 1. A warp then holds a summary in registers while all of them meet it.

Saves a factor of 2 * H / G in reads of global memory, 12 in Qwen3.6-27B, and over half of the sums over a warp.
"""

import math

from cuda_kernels.dialect import (
    FLOATS,
    INFINITY,
    ONE,
    WARP,
    ZERO,
    Kernel,
    block_index,
    cuda,
    device_function,
    float32,
    specialised,
    thread_index,
)
from cuda_kernels.reductions import warp_sum
from cuda_kernels.runtime import ceil_div, empty, launch
from refimpl.ops.types import Array

WARPS, CHUNKS = 4, 16  # in each thread block
SHORTEST = float32(1e-12)  # so that a vector of zeros has a cosine of 0


@device_function
def length_from(squares: float) -> float:
    return max(math.sqrt(squares), SHORTEST)


@device_function
def better(best: float, cosine: float) -> float:
    """`max` would drop a NaN, which means "no score"."""
    return cosine if cosine > best or cosine != cosine else best


@specialised
def make_kernel(each: int, group: int) -> Kernel:
    """A lane holds `each` elements of a head: every 32nd."""

    @device_function
    def load_direction(vector: Array, own: Array) -> None:
        squares = ZERO
        for index in range(each):
            dim = index * WARP + thread_index() % WARP
            own[index] = vector[dim] if dim < len(vector) else ZERO
        for index in range(each):
            squares += own[index] * own[index]
        gain = ONE / length_from(warp_sum(squares))
        for index in range(each):
            own[index] *= gain

    @cuda.jit
    def shared_queries_kernel(query: Array, summaries: Array, cosines: Array) -> None:
        directions, own = cuda.shared.array(0, FLOATS), cuda.local.array(each, float32)
        (part, layer, kv_head), (warp, lane) = block_index(), divmod(thread_index(), WARP)
        for head in range(warp, group, WARPS):
            load_direction(query[layer, kv_head * group + head], own)
            for index in range(each):
                directions[(head * each + index) * WARP + lane] = own[index]
        cuda.syncthreads()

        for chunk in range(part * CHUNKS + warp, min((part + 1) * CHUNKS, len(summaries)), WARPS):
            load_direction(summaries[chunk, layer, kv_head], own)
            best = -INFINITY
            for head in range(group):
                product = ZERO
                for index in range(each):
                    product += directions[(head * each + index) * WARP + lane] * own[index]
                best = better(best, warp_sum(product))
            if lane == 0:
                cosines[chunk, layer, kv_head] = best

    return shared_queries_kernel


@cuda.jit
def mean_of_best_kernel(cosines: Array, out: Array) -> None:
    """A warp for each chunk, and a lane for each layer."""
    (_, layers, heads), (index, _, _), total = cosines.shape, block_index(), ZERO
    for layer in range(thread_index(), layers, WARP):
        best = -INFINITY
        for head in range(heads):
            best = better(best, cosines[index, layer, head])
        total += best
    mean = warp_sum(total) / float32(layers)
    if thread_index() == 0:
        out[index] = mean


def run(query: Array, summaries: Array) -> Array:
    chunks, layers, kv_heads, size = summaries.shape
    each, group, cosines = ceil_div(size, WARP), query.shape[1] // kv_heads, empty(chunks, layers, kv_heads)
    grid, shared_bytes = (ceil_div(chunks, CHUNKS), layers, kv_heads), 4 * group * each * WARP
    launch(make_kernel(each, group), grid, WARPS * WARP, query, summaries, cosines, shared_bytes=shared_bytes)
    out = empty(len(summaries))
    launch(mean_of_best_kernel, out.shape, WARP, cosines, out)
    return out
