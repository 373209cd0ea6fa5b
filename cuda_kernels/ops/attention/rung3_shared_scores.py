"""Rung 3: each score is worked out once, and handed round in shared memory.

A head's D threads all need the same scores. So they take the keys in tiles: first each scores a different key, and
then each adds all the tile's values to its own dimension.

Saves a factor of D in the reads of keys: S * D are left for each query head.
"""

from collections.abc import Callable
from functools import cache

from cuda_kernels.dialect import DeviceFunction, Kernel, cuda, device_function, float32, specialised, thread_index
from cuda_kernels.ops.attention.problem import Problem, kv_head_of, launch_per_head, own_output, visible_rows
from cuda_kernels.ops.attention.rung1_thread_per_output import make_score
from cuda_kernels.ops.attention.rung2_online_softmax import Running, add_key, before_any_key, write_output
from cuda_kernels.ops.formats import READERS, Place
from cuda_kernels.runtime import empty
from refimpl.ops.types import Array

TILE = 64  # keys


def thread_per_key(kv: str) -> DeviceFunction:
    score = make_score(kv)

    @device_function
    def score_tile(problem: Problem, query: Array, first: Place, scores: Array) -> None:
        block, kv_head, row = first
        for key in range(thread_index(), len(scores), cuda.blockDim.x):
            scores[key] = score(problem, query, (block, kv_head, row + key))

    return score_tile


@cache
def make_absorb(kv: str, scoring: Callable[[str], DeviceFunction]) -> DeviceFunction:
    read, score_tile = READERS[kv], scoring(kv)

    @device_function
    def absorb(problem: Problem, rows: tuple[int, int, int], running: Running) -> Running:
        """Add the rows (block, first, stop) to this thread's output. The whole thread block must call it."""
        scores = cuda.shared.array(TILE, float32)
        (token, head, dim), (block, first, stop) = own_output(problem), rows
        kv_head = kv_head_of(problem, head)
        for row in range(first, stop, TILE):
            count = min(TILE, stop - row)
            score_tile(problem, problem.q[token, head], (block, kv_head, row), scores[:count])
            cuda.syncthreads()  # no thread reads a score before it is written
            for key in range(count):
                running = add_key(running, scores[key], read(problem.values, (block, kv_head, row + key), dim))
            cuda.syncthreads()  # nor writes the next tile's while another still reads these
        return running

    return absorb


def kernel_around(absorb: DeviceFunction) -> Kernel:
    @cuda.jit
    def shared_scores_kernel(problem: Problem, out: Array) -> None:
        (token, _, _), running = own_output(problem), before_any_key()
        for entry in range(len(problem.table.blocks)):
            running = absorb(problem, visible_rows(problem, token, entry), running)
        write_output(problem, running, out)

    return shared_scores_kernel


@specialised
def make_kernel(kv: str) -> Kernel:
    return kernel_around(make_absorb(kv, thread_per_key))


def run(problem: Problem, kv: str) -> Array:
    out = empty(*problem.q.shape)
    launch_per_head(make_kernel(kv), problem, 1, out)
    return out
