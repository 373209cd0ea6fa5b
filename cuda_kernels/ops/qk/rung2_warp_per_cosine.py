"""Rung 2: a warp for each cosine, so its loads are coalesced. A second kernel takes the maxima and their mean.

Saves a factor of 32 in requests to the cache, and gives the card L * H * 32 times as many threads.
"""

import math

from cuda_kernels.dialect import INFINITY, WARP, ZERO, block_index, cuda, device_function, float32, thread_index
from cuda_kernels.reductions import warp_sum
from cuda_kernels.runtime import empty, launch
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
def warp_per_cosine_kernel(query: Array, summaries: Array, cosines: Array) -> None:
    index, layer, head = block_index()
    q, k = query[layer, head], summaries[index, layer, head * summaries.shape[2] // query.shape[1]]
    product = query_squares = key_squares = ZERO
    for dim in range(thread_index(), len(q), WARP):
        product += q[dim] * k[dim]
        query_squares += q[dim] * q[dim]
        key_squares += k[dim] * k[dim]
    cosine = warp_sum(product) / length_from(warp_sum(query_squares)) / length_from(warp_sum(key_squares))
    if thread_index() == 0:
        cosines[index, layer, head] = cosine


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
    cosines = empty(len(summaries), *query.shape[:2])
    launch(warp_per_cosine_kernel, cosines.shape, WARP, query, summaries, cosines)
    out = empty(len(summaries))
    launch(mean_of_best_kernel, out.shape, WARP, cosines, out)
    return out
