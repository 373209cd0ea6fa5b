"""Rung 5's inner loop as a device function, for `tree_attend`, which chooses its rows in another way."""

from functools import cache
from typing import NamedTuple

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
    thread_index,
)
from cuda_kernels.ops.attention.combine import Partials, log_mass_of
from cuda_kernels.ops.attention.problem import Problem, kv_head_of
from cuda_kernels.ops.attention.rung5_split_keys import TILE
from cuda_kernels.ops.formats import READERS
from cuda_kernels.primitives import fast_exp
from cuda_kernels.reductions import warp_sum
from cuda_kernels.runtime import launch, threads_for


class Running(NamedTuple):
    """The state of an online softmax. Attention over the keys so far is `weighted / total`."""

    top: float  # the highest score
    total: float  # the sum of exp(score - top)
    weighted: float  # the sum of exp(score - top) * value


@device_function
def before_any_key() -> Running:
    return Running(LOWEST, ZERO, ZERO)


@cache
def make_absorb(kv: str) -> DeviceFunction:
    read = READERS[kv]

    @device_function
    def absorb(problem: Problem, rows: tuple[int, int, int], running: Running) -> Running:
        """Add the rows (block, first, stop) to this thread's output. The whole thread block must call it."""
        (token, head, _), (block, first, stop), (top, total, weighted) = block_index(), rows, running
        query, kv_head = problem.q[token, head], kv_head_of(problem, head)
        dim, (warp, lane) = min(thread_index(), len(query) - 1), divmod(thread_index(), WARP)
        scores = cuda.shared.array(TILE, float32)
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
        return Running(top, total, weighted)

    return absorb


@device_function
def hand_in(running: Running, partials: Partials) -> None:
    """Write this thread block's split."""
    (token, head, split), dim = block_index(), thread_index()
    if dim < partials.mixed.shape[3]:
        partials.mixed[token, head, split, dim] = ZERO if running.total == ZERO else running.weighted / running.total
    if dim == 0:
        partials.log_mass[token, head, split] = log_mass_of(running.top, running.total)


def launch_per_head(kernel: Kernel, problem: Problem, *others: object) -> None:
    """A thread block for each token and query head, with a thread for each dimension."""
    tokens, heads, size = problem.q.shape
    launch(kernel, (tokens, heads), threads_for(size, most=MAX_HEAD_SIZE), problem, *others)
