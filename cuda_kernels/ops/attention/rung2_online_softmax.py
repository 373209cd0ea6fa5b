"""Rung 2: an online softmax, which needs just one walk.

It subtracts the highest score *so far*. When a higher one comes, what has been summed shrinks to match.

Saves half of the reads of keys: S * D * D are left for each query head.
"""

from cuda_kernels.checks import MAX_HEAD_SIZE
from cuda_kernels.dialect import LOWEST, ZERO, Kernel, block_index, cuda, specialised, thread_index
from cuda_kernels.ops.attention.problem import Problem, kv_head_of, visible_rows
from cuda_kernels.ops.formats import READERS
from cuda_kernels.primitives import fast_exp
from cuda_kernels.runtime import empty, launch, threads_for
from refimpl.ops.types import Array


@specialised
def make_kernel(kv: str) -> Kernel:
    read = READERS[kv]

    @cuda.jit
    def online_softmax_kernel(problem: Problem, out: Array) -> None:
        token, head, _ = block_index()
        query, kv_head = problem.q[token, head], kv_head_of(problem, head)
        dim = min(thread_index(), len(query) - 1)  # the spare threads of the last warp repeat the last dimension

        top = LOWEST  # the highest score so far
        total = weighted = ZERO  # the sums of exp(score - top), and of that times the value
        for entry in range(len(problem.table.blocks)):
            block, first, stop = visible_rows(problem, token, entry)
            for row in range(first, stop):
                value = read(problem.values, (block, kv_head, row), dim)  # on its way while the key is scored
                product = ZERO
                for index in range(len(query)):
                    product += query[index] * read(problem.keys, (block, kv_head, row), index)
                score = product * problem.scale
                new_top = max(top, score)
                shrink, weight = fast_exp(top - new_top), fast_exp(score - new_top)
                top, total, weighted = new_top, total * shrink + weight, weighted * shrink + weight * value

        if thread_index() == dim:
            out[token, head, dim] = weighted / total

    return online_softmax_kernel


def run(problem: Problem, kv: str) -> Array:
    tokens, heads, size = problem.q.shape
    out = empty(tokens, heads, size)
    launch(make_kernel(kv), (tokens, heads), threads_for(size, most=MAX_HEAD_SIZE), problem, out)
    return out
