"""Rung 6: the query heads of one KV head share each load.

A warp takes a key and its value into registers, a few dimensions in each lane, and uses them for the whole group.
It needs no shared memory and no barrier.

Saves a factor of H / G, which is 6 in Qwen3.6-27B: at last each stored byte is read once.
"""

from typing import NamedTuple

from cuda_kernels.checks import require
from cuda_kernels.dialect import (
    LOWEST,
    WARP,
    ZERO,
    DeviceFunction,
    Kernel,
    block_index,
    cuda,
    device_function,
    float32,
    specialised,
    thread_index,
)
from cuda_kernels.ops.attention.combine import Partials, combine, empty_partials, log_mass_of, split_count
from cuda_kernels.ops.attention.problem import Problem, group_size, visible_rows
from cuda_kernels.ops.formats import READERS, Place, Stored
from cuda_kernels.primitives import fast_exp, issue_loads
from cuda_kernels.reductions import warp_sum
from cuda_kernels.runtime import backend, launch
from refimpl.ops.types import Array

WARPS_PER_MULTIPROCESSOR = 16
MOST_SPLITS = 64


class Loader(NamedTuple):
    load: DeviceFunction  # (rows, place, own): fill float32 `own` with this lane's elements of a row
    dim_of: DeviceFunction  # (lane, index) -> the dimension of own[index]


def one_element_at_a_time(kv: str, each: int) -> Loader:
    read = READERS[kv]

    @device_function
    def dim_of(lane: int, index: int) -> int:
        return index * WARP + lane

    @device_function
    def load(rows: Stored, place: Place, own: Array) -> None:
        for index in range(each):
            own[index] = read(rows, place, dim_of(thread_index(), index))

    return Loader(load, dim_of)


def make_walk(loader: Loader, group: int, each: int) -> DeviceFunction:
    """All that one warp does, for its token, KV head and split."""
    load, dim_of = loader

    @device_function
    def add_key(query: Array, key: Array, value: Array, scale: float, stats: Array, mixed: Array) -> None:
        """Rung 2's step, for one head and `each` dimensions. `stats` holds its top and its total."""
        part = ZERO
        for index in range(each):
            part += query[index] * key[index]
        score = warp_sum(part) * scale
        top = max(stats[0], score)
        shrink, weight = fast_exp(stats[0] - top), fast_exp(score - top)
        stats[0], stats[1] = top, stats[1] * shrink + weight
        for index in range(each):
            mixed[index] = mixed[index] * shrink + weight * value[index]

    @device_function
    def walk(problem: Problem, partials: Partials) -> None:
        (token, kv_head, split), lane = block_index(), thread_index()
        queries, mixed = cuda.local.array((group, each), float32), cuda.local.array((group, each), float32)
        key, value = cuda.local.array(each, float32), cuda.local.array(each, float32)
        stats = cuda.local.array((group, 2), float32)
        for head in range(group):
            stats[head, 0], stats[head, 1] = LOWEST, ZERO
            for index in range(each):
                queries[head, index] = problem.q[token, kv_head * group + head, dim_of(lane, index)]
                mixed[head, index] = ZERO

        for entry in range(split, len(problem.table.blocks), cuda.gridDim.z):
            block, first, stop = visible_rows(problem, token, entry)
            for row in range(first, stop):
                load(problem.keys, (block, kv_head, row), key)
                load(problem.values, (block, kv_head, row), value)
                issue_loads()
                for head in range(group):
                    add_key(queries[head], key, value, problem.scale, stats[head], mixed[head])

        for head in range(group):
            place, total = (token, kv_head * group + head, split), stats[head, 1]
            gain = ZERO if total == ZERO else float32(1) / total
            for index in range(each):
                partials.mixed[place][dim_of(lane, index)] = mixed[head, index] * gain
            if lane == 0:
                partials.log_mass[place] = log_mass_of(stats[head, 0], total)

    return walk


@specialised
def make_kernel(kv: str, size: int, group: int) -> Kernel:
    walk = make_walk(one_element_at_a_time(kv, size // WARP), group, size // WARP)

    @cuda.jit
    def grouped_queries_kernel(problem: Problem, partials: Partials) -> None:
        walk(problem, partials)

    return grouped_queries_kernel


def launch_per_group(kernel: Kernel, problem: Problem) -> Array:
    grid = len(problem.q), problem.keys.codes.shape[1]
    splits = split_count(WARPS_PER_MULTIPROCESSOR * backend().multiprocessors, grid[0] * grid[1], MOST_SPLITS)
    partials = empty_partials(problem, splits)
    launch(kernel, (*grid, splits), WARP, problem, partials)
    return combine(partials)


def run(problem: Problem, kv: str) -> Array:
    size = problem.q.shape[2]
    require(size % WARP == 0, f"this rung shares a head among {WARP} lanes, and {size} does not divide so")
    return launch_per_group(make_kernel(kv, size, group_size(problem)), problem)
