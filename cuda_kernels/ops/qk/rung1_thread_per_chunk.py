"""Rung 1: a thread for each chunk, which follows the definition.

Cost: a thread makes 2 * L * H * D loads one after another, about 200,000 in Qwen3.6-27B. Its neighbours' summaries
lie 64 KiB away, so no two lanes share a request.
"""

import math

from cuda_kernels.dialect import INFINITY, ZERO, block_index, cuda, device_function, float32, thread_index
from cuda_kernels.runtime import ceil_div, empty, launch, threads_for
from refimpl.ops.types import Array

SHORTEST = float32(1e-12)  # so that a vector of zeros has a cosine of 0


@device_function
def length_from(squares: float) -> float:
    return max(math.sqrt(squares), SHORTEST)


@device_function
def better(best: float, cosine: float) -> float:
    """`max` would drop a NaN, which means "no score"."""
    return cosine if cosine > best or cosine != cosine else best


@cuda.jit
def thread_per_chunk_kernel(query: Array, summaries: Array, out: Array) -> None:
    layers, heads, size = query.shape
    index = block_index()[0] * cuda.blockDim.x + thread_index()
    if index >= len(out):
        return
    total = ZERO
    for layer in range(layers):
        best = -INFINITY
        for head in range(heads):
            q, k = query[layer, head], summaries[index, layer, head * summaries.shape[2] // heads]
            product = query_squares = key_squares = ZERO
            for dim in range(size):
                product += q[dim] * k[dim]
                query_squares += q[dim] * q[dim]
                key_squares += k[dim] * k[dim]
            best = better(best, product / length_from(query_squares) / length_from(key_squares))
        total += best
    out[index] = total / float32(layers)


def run(query: Array, summaries: Array) -> Array:
    out, threads = empty(len(summaries)), threads_for(len(summaries))
    launch(thread_per_chunk_kernel, (ceil_div(len(out), threads),), threads, query, summaries, out)
    return out
