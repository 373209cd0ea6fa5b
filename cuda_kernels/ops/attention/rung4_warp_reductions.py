"""Rung 4: a warp scores each key, so that its lanes read side by side.

With a thread for each key, a warp's 32 loads fell in 32 rows, and memory serves each row on its own. Here they are
32 neighbours in one row. The lanes then add up their parts by shuffles, without touching memory.

Saves a factor of 32 in requests to the cache for keys, and costs 5 shuffles a key.
"""

from cuda_kernels.dialect import WARP, ZERO, DeviceFunction, Kernel, cuda, device_function, specialised, thread_index
from cuda_kernels.ops.attention.problem import Problem, launch_per_head
from cuda_kernels.ops.attention.rung3_shared_scores import kernel_around, make_absorb
from cuda_kernels.ops.formats import READERS, Place
from cuda_kernels.reductions import warp_sum
from cuda_kernels.runtime import empty
from refimpl.ops.types import Array


def warp_per_key(kv: str) -> DeviceFunction:
    read = READERS[kv]

    @device_function
    def score_tile(problem: Problem, query: Array, first: Place, scores: Array) -> None:
        (block, kv_head, row), (warp, lane) = first, divmod(thread_index(), WARP)
        for key in range(warp, len(scores), cuda.blockDim.x // WARP):
            part = ZERO
            for dim in range(lane, len(query), WARP):
                part += query[dim] * read(problem.keys, (block, kv_head, row + key), dim)
            product = warp_sum(part)
            if lane == 0:
                scores[key] = product * problem.scale

    return score_tile


@specialised
def make_kernel(kv: str) -> Kernel:
    return kernel_around(make_absorb(kv, warp_per_key))


def run(problem: Problem, kv: str) -> Array:
    out = empty(*problem.q.shape)
    launch_per_head(make_kernel(kv), problem, 1, out)
    return out
