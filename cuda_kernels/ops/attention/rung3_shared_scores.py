"""Rung 3: each score is worked out once, and handed round in shared memory.

A head's D threads all need the same scores. So they take the keys in tiles: first each scores a different key, and
then each adds all the tile's values to its own dimension.

Saves a factor of D in the reads of keys: S * D are left for each query head.
"""

from cuda_kernels.checks import MAX_HEAD_SIZE
from cuda_kernels.dialect import LOWEST, ZERO, Kernel, block_index, cuda, float32, specialised, thread_index
from cuda_kernels.ops.attention.problem import Problem, kv_head_of, visible_rows
from cuda_kernels.ops.formats import READERS
from cuda_kernels.primitives import fast_exp
from cuda_kernels.runtime import empty, launch, threads_for
from refimpl.ops.types import Array

TILE = 64  # keys


@specialised
def make_kernel(kv: str) -> Kernel:
    read = READERS[kv]

    @cuda.jit
    def shared_scores_kernel(problem: Problem, out: Array) -> None:
        token, head, _ = block_index()
        query, kv_head = problem.q[token, head], kv_head_of(problem, head)
        dim = min(thread_index(), len(query) - 1)  # the spare threads of the last warp repeat the last dimension
        scores = cuda.shared.array(TILE, float32)

        top = LOWEST  # the highest score so far
        total = weighted = ZERO  # the sums of exp(score - top), and of that times the value
        for entry in range(len(problem.table.blocks)):
            block, first, stop = visible_rows(problem, token, entry)
            for row in range(first, stop, TILE):
                count = min(TILE, stop - row)
                for key in range(thread_index(), count, cuda.blockDim.x):  # a thread for each key
                    product = ZERO
                    for index in range(len(query)):
                        product += query[index] * read(problem.keys, (block, kv_head, row + key), index)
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

    return shared_scores_kernel


def run(problem: Problem, kv: str) -> Array:
    tokens, heads, size = problem.q.shape
    out = empty(tokens, heads, size)
    launch(make_kernel(kv), (tokens, heads), threads_for(size, most=MAX_HEAD_SIZE), problem, out)
    return out
