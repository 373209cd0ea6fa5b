"""Joining the splits: a softmax over their log masses gives each one's weight."""

import math
from typing import NamedTuple

from cuda_kernels.dialect import (
    INFINITY,
    LOWEST,
    WARP,
    ZERO,
    Kernel,
    block_index,
    cuda,
    device_function,
    float32,
    specialised,
    thread_index,
)
from cuda_kernels.ops.attention.problem import Problem
from cuda_kernels.primitives import fast_exp, shuffle
from cuda_kernels.reductions import warp_max
from cuda_kernels.runtime import ceil_div, empty, launch, threads_for
from refimpl.ops.types import Array


class Partials(NamedTuple):
    """Each split's answer. One that saw no key gives zeros, and a log mass of LOWEST."""

    mixed: Array  # [T, H, splits, D]: attention over that split's keys alone
    log_mass: Array  # [T, H, splits]: the log of its softmax's denominator


def empty_partials(problem: Problem, splits: int) -> Partials:
    tokens, heads, size = problem.q.shape
    return Partials(empty(tokens, heads, splits, size), empty(tokens, heads, splits))


def split_count(room: int, blocks_per_split: int, most: int) -> int:
    """As many splits as a card with `room` for so many thread blocks can run at once.

    From 8 on it is a power of two, which shares out the usual pool sizes evenly.
    """
    fitting = min(max(room // blocks_per_split, 1), most)
    return fitting if fitting < 8 else 1 << fitting.bit_length() - 1


@device_function
def log_mass_of(top: float, total: float) -> float:
    """From a running softmax: the highest score, and the sum of exp(score - top)."""
    return LOWEST if total == ZERO else top + math.log(total)


@specialised
def make_combine_kernel(splits: int, size: int) -> Kernel:
    turns = ceil_div(splits, WARP)

    @cuda.jit
    def combine_kernel(mixed: Array, log_mass: Array, out: Array) -> None:
        """A thread for each output. mixed is [T, H, splits * D], so that its loads lie at constant distances."""
        (token, head, part), lane = block_index(), thread_index() % WARP
        dim = part * (cuda.blockDim.x & 2047) + thread_index()
        weights, values = cuda.local.array(turns, float32), cuda.local.array(splits, float32)
        for split in range(splits):  # all the loads come first, so that their waits overlap
            values[split] = mixed[token, head, split * size + min(dim, size - 1)]
        top, total, weighted = LOWEST, ZERO, ZERO
        for turn in range(turns):  # a lane works out one split's weight, for all of its warp
            weights[turn] = log_mass[token, head, turn * WARP + lane] if turn * WARP + lane < splits else -INFINITY
            top = max(top, weights[turn])
        top = warp_max(top)
        for turn in range(turns):
            weights[turn] = fast_exp(weights[turn] - top)
        for split in range(splits):
            weight = shuffle(weights[split // WARP], split % WARP)
            total += weight
            weighted += weight * values[split]
        if dim < size:
            out[token, head, dim] = weighted / total

    return combine_kernel


def combine(partials: Partials) -> Array:
    """-> [T, H, D]."""
    tokens, heads, splits, size = partials.mixed.shape
    if splits == 1:
        return partials.mixed[:, :, 0]
    mixed, out = partials.mixed.reshape(tokens, heads, -1), empty(tokens, heads, size)
    threads = threads_for(size, most=32 if tokens == 1 else 256)  # one token's few outputs are spread over the card
    grid = tokens, heads, ceil_div(size, threads)
    launch(make_combine_kernel(splits, size), grid, threads, mixed, partials.log_mass, out)
    return out
