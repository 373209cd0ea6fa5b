"""Rung 7: a lane takes its part of a row in one load, and unpacks it in registers. `fragments.py` shows how.

Saves load instructions: at a head size of 256, a lane makes 1 for a row where it made 8, or when the row is
quantised, 2 where it made 16.
"""

from cuda_kernels.checks import require
from cuda_kernels.dialect import WARP, Kernel, cuda, device_function, specialised, thread_index, uint32
from cuda_kernels.ops.attention.combine import Partials
from cuda_kernels.ops.attention.fragments import loads_as_halves, row_share
from cuda_kernels.ops.attention.problem import Problem, group_size
from cuda_kernels.ops.attention.rung6_grouped_queries import Loader, launch_per_group, make_walk
from cuda_kernels.ops.formats import Place, Stored
from cuda_kernels.primitives import unpack_halves
from refimpl.ops.formats import FORMATS
from refimpl.ops.types import Array


def a_run_at_a_time(kv: str, size: int) -> Loader:
    shape, fetch, pair, dim_of = row_share(kv, size, size, WARP, once=False)
    pairs = size // WARP // 2

    @device_function
    def load(rows: Stored, place: Place, own: Array) -> None:
        (block, kv_head, row), words = place, cuda.local.array(shape, uint32)
        fetch(rows.codes[block, kv_head], rows.scales[block, kv_head], row, 0, thread_index(), words)
        for index in range(pairs):
            own[2 * index], own[2 * index + 1] = unpack_halves(pair(words, index))

    return Loader(load, dim_of)


@specialised
def make_kernel(kv: str, size: int, group: int) -> Kernel:
    walk = make_walk(a_run_at_a_time(kv, size), group, size // WARP)

    @cuda.jit
    def wide_loads_kernel(problem: Problem, partials: Partials) -> None:
        walk(problem, partials)

    return wide_loads_kernel


def run(problem: Problem, kv: str) -> Array:
    size = problem.q.shape[2]
    fills_a_word = size * FORMATS[kv].bits >= 32 * WARP
    require(loads_as_halves(problem, kv) and fills_a_word, "this rung needs aligned rows of 4 bytes or more a lane")
    return launch_per_group(make_kernel(kv, size, group_size(problem)), problem)
