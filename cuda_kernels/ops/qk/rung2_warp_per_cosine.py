"""Rung 2: a warp for each cosine, whose lanes read side by side. A second kernel takes the maxima and their mean.

Saves a factor of 32 in requests to the cache, and gives the card L * H * 32 times as many threads.
"""

from cuda_kernels.dialect import INFINITY, WARP, ZERO, block_index, cuda, float32, thread_index
from cuda_kernels.ops.qk.rung1_thread_per_chunk import better, length_from
from cuda_kernels.reductions import warp_sum
from cuda_kernels.runtime import empty, launch
from refimpl.ops.types import Array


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


def mean_of_best(cosines: Array) -> Array:
    """[N, L, heads] -> [N]."""
    out = empty(len(cosines))
    launch(mean_of_best_kernel, out.shape, WARP, cosines, out)
    return out


def run(query: Array, summaries: Array) -> Array:
    cosines = empty(len(summaries), *query.shape[:2])
    launch(warp_per_cosine_kernel, cosines.shape, WARP, query, summaries, cosines)
    return mean_of_best(cosines)
