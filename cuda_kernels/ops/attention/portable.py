"""Attention in plain float32, for every format, shape and card: a warp for each query head and split.

The softmax is *online*. Keys come 32 at a time, and whenever the highest score rises, what has been summed so far
shrinks to match. So the scores are never stored, and memory does not grow with the keys.
"""

import math
from functools import cache

from cuda_kernels.checks import MAX_HEAD_SIZE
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
from cuda_kernels.ops.attention.problem import Partials, Problem, empty_partials, log_mass_of, split_count, visible_rows
from cuda_kernels.ops.formats import READERS
from cuda_kernels.runtime import backend, launch
from refimpl.ops.types import Array

WARPS_PER_MULTIPROCESSOR = 16  # enough that some can work while others wait for memory
MOST_SPLITS = 32


@cache
def make_absorb(kv: str) -> DeviceFunction:
    read = READERS[kv]

    @device_function
    def absorb(
        problem: Problem, query: Array, first: tuple[int, int, int], count: int, top: float, total: float, mixed: Array
    ) -> tuple[float, float]:
        """Add `count` rows, from the place `first` on, to the running softmax. Return its new top and total."""
        scores = cuda.shared.array(WARP, float32)
        weights = cuda.shared.array(WARP, float32)
        lane, (block, kv_head, row) = thread_index(), first
        if lane < count:  # here a lane takes a key
            product = ZERO
            for dim in range(len(query)):
                product += query[dim] * read(problem.keys, (block, kv_head, row + lane), dim)
            scores[lane] = product * problem.scale
        cuda.syncthreads()

        old_top = top
        for key in range(count):
            top = max(top, scores[key])
        if lane < count:
            weights[lane] = math.exp(scores[lane] - top)
        cuda.syncthreads()

        shrink = math.exp(old_top - top)
        total *= shrink
        for key in range(count):
            total += weights[key]
        for dim in range(lane, len(query), WARP):  # and here, every 32nd dimension
            weighted = mixed[dim] * shrink
            for key in range(count):
                weighted += weights[key] * read(problem.values, (block, kv_head, row + key), dim)
            mixed[dim] = weighted
        return top, total

    return absorb


@device_function
def hand_in(partials: Partials, top: float, total: float, mixed: Array) -> None:
    """Write this warp's split."""
    (token, head, split), lane = block_index(), thread_index()
    for dim in range(lane, partials.mixed.shape[3], WARP):
        partials.mixed[token, head, split, dim] = ZERO if total == ZERO else mixed[dim] / total
    if lane == 0:
        partials.log_mass[token, head, split] = log_mass_of(top, total)


@specialised
def make_portable_kernel(kv: str) -> Kernel:
    absorb = make_absorb(kv)

    @cuda.jit
    def portable_attention_kernel(problem: Problem, partials: Partials) -> None:
        mixed = cuda.shared.array(MAX_HEAD_SIZE, float32)
        (token, head, split), lane = block_index(), thread_index()
        _, heads, size = problem.q.shape
        query, kv_head = problem.q[token, head], head // (heads // problem.keys.codes.shape[1])

        top, total = LOWEST, ZERO
        for dim in range(lane, size, WARP):
            mixed[dim] = ZERO
        for entry in range(split, len(problem.table.blocks), cuda.gridDim.z):
            block, first, stop = visible_rows(problem, token, entry)
            for row in range(first, stop, WARP):
                top, total = absorb(problem, query, (block, kv_head, row), min(WARP, stop - row), top, total, mixed)
        hand_in(partials, top, total, mixed)

    return portable_attention_kernel


def splits_for(problem: Problem) -> int:
    tokens, heads, _ = problem.q.shape
    return split_count(WARPS_PER_MULTIPROCESSOR * backend().multiprocessors, tokens * heads, MOST_SPLITS)


def attend_in_splits(problem: Problem, kv: str) -> Partials:
    (tokens, heads, _), splits = problem.q.shape, splits_for(problem)
    partials = empty_partials(problem, splits)
    launch(make_portable_kernel(kv), (tokens, heads, splits), WARP, problem, partials)
    return partials
