"""Rung 2: an online softmax, which needs just one walk.

It subtracts the highest score *so far*. When a higher one comes, what has been summed shrinks to match.

Saves half of the reads of keys: S * D * D are left for each query head.
"""

from typing import NamedTuple

from cuda_kernels.dialect import LOWEST, ZERO, Kernel, cuda, device_function, specialised
from cuda_kernels.ops.attention.problem import Problem, kv_head_of, launch_per_head, own_output, visible_rows
from cuda_kernels.ops.attention.rung1_thread_per_output import make_score
from cuda_kernels.ops.formats import READERS
from cuda_kernels.primitives import fast_exp
from cuda_kernels.runtime import empty
from refimpl.ops.types import Array


class Running(NamedTuple):
    """Attention over the keys so far is `weighted / total`."""

    top: float  # the highest score
    total: float  # the sum of exp(score - top)
    weighted: float  # the sum of exp(score - top) * value


@device_function
def before_any_key() -> Running:
    return Running(LOWEST, ZERO, ZERO)


@device_function
def add_key(running: Running, score: float, value: float) -> Running:
    top = max(running.top, score)
    shrink, weight = fast_exp(running.top - top), fast_exp(score - top)
    return Running(top, running.total * shrink + weight, running.weighted * shrink + weight * value)


@device_function
def write_output(problem: Problem, running: Running, out: Array) -> None:
    token, head, dim = own_output(problem)
    if cuda.threadIdx.x == dim:
        out[token, head, dim] = running.weighted / running.total


@specialised
def make_kernel(kv: str) -> Kernel:
    read, score = READERS[kv], make_score(kv)

    @cuda.jit
    def online_softmax_kernel(problem: Problem, out: Array) -> None:
        token, head, dim = own_output(problem)
        query, kv_head, running = problem.q[token, head], kv_head_of(problem, head), before_any_key()
        for entry in range(len(problem.table.blocks)):
            block, first, stop = visible_rows(problem, token, entry)
            for row in range(first, stop):
                place = block, kv_head, row
                running = add_key(running, score(problem, query, place), read(problem.values, place, dim))
        write_output(problem, running, out)

    return online_softmax_kernel


def run(problem: Problem, kv: str) -> Array:
    out = empty(*problem.q.shape)
    launch_per_head(make_kernel(kv), problem, 1, out)
    return out
