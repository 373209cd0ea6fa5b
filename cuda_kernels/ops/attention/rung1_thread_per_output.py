"""Rung 1: a thread for each output, which follows the definition.

A softmax must subtract the highest score, or exp would overflow. So each thread walks the keys twice: once to find
that score, and once to add up the values.

Cost, for S keys: each of a query head's D threads reads every key twice, 2 * S * D * D reads in all.
"""

import math

from cuda_kernels.checks import MAX_HEAD_SIZE
from cuda_kernels.dialect import LOWEST, ZERO, Kernel, block_index, cuda, specialised, thread_index
from cuda_kernels.ops.attention.problem import Problem, kv_head_of, visible_rows
from cuda_kernels.ops.formats import READERS
from cuda_kernels.runtime import empty, launch, threads_for
from refimpl.ops.types import Array


@specialised
def make_kernel(kv: str) -> Kernel:
    read = READERS[kv]

    @cuda.jit
    def thread_per_output_kernel(problem: Problem, out: Array) -> None:
        token, head, _ = block_index()
        query, kv_head = problem.q[token, head], kv_head_of(problem, head)
        dim = min(thread_index(), len(query) - 1)  # the spare threads of the last warp repeat the last dimension

        top = LOWEST  # the highest score
        total = weighted = ZERO  # the sums of exp(score - top), and of that times the value
        for entry in range(len(problem.table.blocks)):
            block, first, stop = visible_rows(problem, token, entry)
            for row in range(first, stop):
                product = ZERO
                for index in range(len(query)):
                    product += query[index] * read(problem.keys, (block, kv_head, row), index)
                top = max(top, product * problem.scale)

        for entry in range(len(problem.table.blocks)):
            block, first, stop = visible_rows(problem, token, entry)
            for row in range(first, stop):
                product = ZERO
                for index in range(len(query)):
                    product += query[index] * read(problem.keys, (block, kv_head, row), index)
                score, value = product * problem.scale, read(problem.values, (block, kv_head, row), dim)
                weight = math.exp(score - top)
                total += weight
                weighted += weight * value

        if thread_index() == dim:
            out[token, head, dim] = weighted / total

    return thread_per_output_kernel


def run(problem: Problem, kv: str) -> Array:
    tokens, heads, size = problem.q.shape
    out = empty(tokens, heads, size)
    launch(make_kernel(kv), (tokens, heads), threads_for(size, most=MAX_HEAD_SIZE), problem, out)
    return out
