"""Rung 4: a warp scores each key, so that its loads are coalesced.

With a thread for each key, a warp's 32 loads fell in 32 rows, and memory serves each row on its own. Here they are
32 neighbours in one row. The lanes then add up their parts by shuffles, without touching memory.

Saves a factor of 32 in requests to the cache for keys, and costs 5 shuffles a key.
"""

from cuda_kernels.checks import MAX_HEAD_SIZE
from cuda_kernels.dialect import LOWEST, WARP, ZERO, Kernel, block_index, cuda, float32, specialised, thread_index
from cuda_kernels.ops.attention.problem import Problem, kv_head_of, visible_rows
from cuda_kernels.ops.formats import READERS
from cuda_kernels.primitives import fast_exp
from cuda_kernels.reductions import warp_sum
from cuda_kernels.runtime import empty, launch, threads_for
from refimpl.ops.types import Array

TILE = 64  # keys


@specialised
def make_kernel(kv: str) -> Kernel:
    read = READERS[kv]

    @cuda.jit
    def warp_reductions_kernel(problem: Problem, out: Array) -> None:
        token, head, _ = block_index()
        query, kv_head = problem.q[token, head], kv_head_of(problem, head)
        dim = min(thread_index(), len(query) - 1)  # the spare threads of the last warp repeat the last dimension
        warp, lane = divmod(thread_index(), WARP)
        scores = cuda.shared.array(TILE, float32)

        top = LOWEST  # the highest score so far
        total = weighted = ZERO  # the sums of exp(score - top), and of that times the value
        for entry in range(len(problem.table.blocks)):
            block, first, stop = visible_rows(problem, token, entry)
            for row in range(first, stop, TILE):
                count = min(TILE, stop - row)
                for key in range(warp, count, cuda.blockDim.x // WARP):  # a warp for each key
                    product = ZERO
                    for index in range(lane, len(query), WARP):
                        product += query[index] * read(problem.keys, (block, kv_head, row + key), index)
                    product = warp_sum(product)
                    if lane == 0:
                        scores[key] = product * problem.scale
                cuda.syncthreads()  # no thread reads a score before it is written
                for key in range(count):
                    score, value = scores[key], read(problem.values, (block, kv_head, row + key), dim)
                    new_top = max(top, score)
                    shrink, weight = fast_exp(top - new_top), fast_exp(score - new_top)
                    top, total, weighted = new_top, total * shrink + weight, weighted * shrink + weight * value
                cuda.syncthreads()  # nor writes the next tile's while another still reads these

        if thread_index() == dim:
            out[token, head, dim] = weighted / total

    return warp_reductions_kernel


def run(problem: Problem, kv: str) -> Array:
    tokens, heads, size = problem.q.shape
    out = empty(tokens, heads, size)
    launch(make_kernel(kv), (tokens, heads), threads_for(size, most=MAX_HEAD_SIZE), problem, out)
    return out
