"""Rung 6: the query heads of one KV head share each load, which is what grouped-query attention (GQA) is for.

A warp takes a key and its value into registers, a few dimensions in each lane, and uses them for the whole group.
It needs no shared memory and no barrier.

Saves a factor of H / G, which is 6 in Qwen3.6-27B: at last each stored byte is read once.
"""

from cuda_kernels.checks import require
from cuda_kernels.dialect import LOWEST, ONE, WARP, ZERO, Kernel, block_index, cuda, float32, specialised, thread_index
from cuda_kernels.ops.attention.combine import Partials, combine, empty_partials, log_mass_of, split_count
from cuda_kernels.ops.attention.problem import Problem, group_size, visible_rows
from cuda_kernels.ops.formats import READERS
from cuda_kernels.primitives import fast_exp, issue_loads
from cuda_kernels.reductions import warp_sum
from cuda_kernels.runtime import backend, launch
from refimpl.ops.types import Array

WARPS_PER_MULTIPROCESSOR = 16
MOST_SPLITS = 64


@specialised
def make_kernel(kv: str, size: int, group: int) -> Kernel:
    each = size // WARP  # dimensions in a lane
    read = READERS[kv]

    @cuda.jit
    def grouped_queries_kernel(problem: Problem, partials: Partials) -> None:
        (token, kv_head, split), lane = block_index(), thread_index()
        queries, weighted = cuda.local.array((group, each), float32), cuda.local.array((group, each), float32)
        top, total = cuda.local.array(group, float32), cuda.local.array(group, float32)
        key, value = cuda.local.array(each, float32), cuda.local.array(each, float32)
        for head in range(group):
            top[head], total[head] = LOWEST, ZERO
            for index in range(each):
                queries[head, index] = problem.q[token, kv_head * group + head, index * WARP + lane]
                weighted[head, index] = ZERO

        for entry in range(split, len(problem.table.blocks), cuda.gridDim.z):
            block, first, stop = visible_rows(problem, token, entry)
            for row in range(first, stop):
                for index in range(each):
                    key[index] = read(problem.keys, (block, kv_head, row), index * WARP + lane)
                for index in range(each):
                    value[index] = read(problem.values, (block, kv_head, row), index * WARP + lane)
                issue_loads()
                for head in range(group):
                    product = ZERO
                    for index in range(each):
                        product += queries[head, index] * key[index]
                    score = warp_sum(product) * problem.scale
                    new_top = max(top[head], score)
                    shrink, weight = fast_exp(top[head] - new_top), fast_exp(score - new_top)
                    top[head], total[head] = new_top, total[head] * shrink + weight
                    for index in range(each):
                        weighted[head, index] = weighted[head, index] * shrink + weight * value[index]

        for head in range(group):
            place = token, kv_head * group + head, split
            gain = ZERO if total[head] == ZERO else ONE / total[head]
            for index in range(each):
                partials.mixed[place][index * WARP + lane] = weighted[head, index] * gain
            if lane == 0:
                partials.log_mass[place] = log_mass_of(top[head], total[head])

    return grouped_queries_kernel


def run(problem: Problem, kv: str) -> Array:
    (tokens, _, size), kv_heads = problem.q.shape, problem.keys.codes.shape[1]
    require(size % WARP == 0, f"this rung shares a head among {WARP} lanes, and {size} does not divide so")
    splits = split_count(WARPS_PER_MULTIPROCESSOR * backend().multiprocessors, tokens * kv_heads, MOST_SPLITS)
    partials = empty_partials(problem, splits)
    launch(make_kernel(kv, size, group_size(problem)), (tokens, kv_heads, splits), WARP, problem, partials)
    return combine(partials)
