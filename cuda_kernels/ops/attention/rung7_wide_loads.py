"""Rung 7: vectorised loads. A lane takes its part of a row in one load, and unpacks it in registers.

`fragments.py` has that load, and the unpacking of each format.

Saves load instructions: at a head size of 256, a lane makes 1 for a row where it made 8, or when the row is
quantised, 2 where it made 16.
"""

from cuda_kernels.checks import require
from cuda_kernels.dialect import (
    LOWEST,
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
    uint32,
)
from cuda_kernels.ops.attention.combine import Partials, combine, empty_partials, log_mass_of, split_count
from cuda_kernels.ops.attention.fragments import UNPACKERS, loads_as_halves, row_share
from cuda_kernels.ops.attention.problem import Problem, group_size, visible_rows
from cuda_kernels.ops.formats import Place, Stored
from cuda_kernels.primitives import fast_exp, issue_loads, unpack_halves
from cuda_kernels.reductions import warp_sum
from cuda_kernels.runtime import backend, launch
from refimpl.ops.types import Array

WARPS_PER_MULTIPROCESSOR = 16
MOST_SPLITS = 64


@specialised
def make_kernel(kv: str, size: int, group: int) -> Kernel:
    each = size // WARP  # dimensions in a lane
    shape, fetch, prepare, pair, dim_of = row_share(kv, size, size, WARP, once=False)

    @device_function
    def load(rows: Stored, place: Place, own: Array) -> None:
        (block, kv_head, row), words = place, cuda.local.array(shape, uint32)
        fetch(rows.codes[block, kv_head], rows.scales[block, kv_head], row, 0, thread_index(), words)
        prepare(words)
        for index in range(each // 2):
            own[2 * index], own[2 * index + 1] = unpack_halves(pair(words, index))

    @cuda.jit
    def wide_loads_kernel(problem: Problem, partials: Partials) -> None:
        (token, kv_head, split), lane = block_index(), thread_index()
        queries, weighted = cuda.local.array((group, each), float32), cuda.local.array((group, each), float32)
        top, total = cuda.local.array(group, float32), cuda.local.array(group, float32)
        key, value = cuda.local.array(each, float32), cuda.local.array(each, float32)
        for head in range(group):
            top[head], total[head] = LOWEST, ZERO
            for index in range(each):
                queries[head, index] = problem.q[token, kv_head * group + head, dim_of(lane, index)]
                weighted[head, index] = ZERO

        for entry in range(split, len(problem.table.blocks), cuda.gridDim.z):
            block, first, stop = visible_rows(problem, token, entry)
            for row in range(first, stop):
                load(problem.keys, (block, kv_head, row), key)
                load(problem.values, (block, kv_head, row), value)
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
                partials.mixed[place][dim_of(lane, index)] = weighted[head, index] * gain
            if lane == 0:
                partials.log_mass[place] = log_mass_of(top[head], total[head])

    return wide_loads_kernel


def run(problem: Problem, kv: str) -> Array:
    (tokens, _, size), kv_heads = problem.q.shape, problem.keys.codes.shape[1]
    serves = loads_as_halves(problem, kv) and size // WARP >= UNPACKERS[kv].shortest_run
    require(serves, "this rung needs aligned rows that are not f32, and long enough for each lane to load a word")
    splits = split_count(WARPS_PER_MULTIPROCESSOR * backend().multiprocessors, tokens * kv_heads, MOST_SPLITS)
    partials = empty_partials(problem, splits)
    launch(make_kernel(kv, size, group_size(problem)), (tokens, kv_heads, splits), WARP, problem, partials)
    return combine(partials)
