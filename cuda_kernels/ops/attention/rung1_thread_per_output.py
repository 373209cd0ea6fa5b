"""Rung 1: a thread for each output, which follows the definition.

A softmax must subtract the highest score, or exp would overflow. So each thread walks the keys twice: once to find
that score, and once to add up the values.

Cost, for S keys: each of a query head's D threads reads every key twice, 2 * S * D * D reads in all.
"""

import math
from functools import cache

from cuda_kernels.dialect import LOWEST, ZERO, DeviceFunction, Kernel, cuda, device_function, specialised
from cuda_kernels.ops.attention.problem import Problem, kv_head_of, launch_per_head, own_output, visible_rows
from cuda_kernels.ops.formats import READERS, Place
from cuda_kernels.runtime import empty
from refimpl.ops.types import Array


@cache
def make_score(kv: str) -> DeviceFunction:
    read = READERS[kv]

    @device_function
    def score(problem: Problem, query: Array, place: Place) -> float:
        product = ZERO
        for dim in range(len(query)):
            product += query[dim] * read(problem.keys, place, dim)
        return product * problem.scale

    return score


@specialised
def make_kernel(kv: str) -> Kernel:
    read, score = READERS[kv], make_score(kv)

    @cuda.jit
    def thread_per_output_kernel(problem: Problem, out: Array) -> None:
        token, head, dim = own_output(problem)
        query, kv_head = problem.q[token, head], kv_head_of(problem, head)

        top = LOWEST
        for entry in range(len(problem.table.blocks)):
            block, first, stop = visible_rows(problem, token, entry)
            for row in range(first, stop):
                top = max(top, score(problem, query, (block, kv_head, row)))

        total = weighted = ZERO
        for entry in range(len(problem.table.blocks)):
            block, first, stop = visible_rows(problem, token, entry)
            for row in range(first, stop):
                weight = math.exp(score(problem, query, (block, kv_head, row)) - top)
                total += weight
                weighted += weight * read(problem.values, (block, kv_head, row), dim)
        if cuda.threadIdx.x == dim:
            out[token, head, dim] = weighted / total

    return thread_per_output_kernel


def run(problem: Problem, kv: str) -> Array:
    out = empty(*problem.q.shape)
    launch_per_head(make_kernel(kv), problem, 1, out)
    return out
