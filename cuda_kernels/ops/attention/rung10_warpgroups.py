"""Rung 10, for prefill on sm_90: four warps multiply as one, straight from shared memory and in the background.

In rung 9 every warp loads the whole of each tile into its registers, and those loads take as long as the products.
With `wgmma` (see `warpgroups.py`) the tensor cores read a tile once for four warps, which meanwhile unpack the next.
The kernel and the softmax are rung 9's; only the two products and the tiles' layout change.

Saves three quarters of the tiles' reads from shared memory, and the wait for the unpacking.
"""

from collections.abc import Callable
from functools import cache

from cuda_kernels import warpgroups
from cuda_kernels.checks import require
from cuda_kernels.dialect import (
    WARP,
    ZERO,
    Address,
    Kernel,
    cuda,
    device_function,
    specialised,
    thread_index,
    uint32,
)
from cuda_kernels.ops.attention import rung9_shared_tiles
from cuda_kernels.ops.attention.block_steps import Shape
from cuda_kernels.ops.attention.combine import Partials, combine, empty_partials
from cuda_kernels.ops.attention.problem import Problem, group_size
from cuda_kernels.ops.attention.rung9_shared_tiles import LONG_TILE, WARPS, kernel_around, plan_grid
from cuda_kernels.ops.attention.shared_products import (
    STACK,
    Background,
    ProductCode,
    product_code,
    slices_for,
    stacks_for,
)
from cuda_kernels.primitives import pack_halves
from cuda_kernels.runtime import backend, ceil_div, launch
from cuda_kernels.warpgroups import arrive, commit, make_await, make_times_columns, make_times_rows, publish, swizzled
from refimpl.ops.types import Array

SIXTEENS = LONG_TILE // 16  # a product is 16 deep


def serves(problem: Problem, kv: str) -> bool:
    fits = slices_for(problem.q.shape[2]) == 1 and backend().capability == (9, 0)
    return fits and rung9_shared_tiles.serves(problem, kv)


@cache
def warpgroup_code(size: int) -> tuple[ProductCode, Background]:
    stacks, pitch, steps = stacks_for(size), 2 * size, size // 16
    times_keys, times_values = make_times_rows(LONG_TILE, pitch, apart=stacks), make_times_columns(size, pitch)

    @device_function
    def offset_of(row: int, byte: int) -> int:
        return swizzled(row, byte, pitch)

    @device_function
    def start_keys(own_queries: Address, keys: Address, scores: Array) -> None:
        queries = own_queries + -(thread_index() // WARP % warpgroups.WARPS) * stacks * STACK * pitch  # the group's
        for stack in range(stacks):
            for eighth in range(LONG_TILE // 8):
                c = scores[stack, eighth]
                c[0, 0] = c[0, 1] = c[1, 0] = c[1, 1] = ZERO
        offsets = cuda.local.array(steps, uint32)  # indexing it by step makes the compiler unroll that loop
        for step in range(steps):
            offsets[step] = offset_of(0, 32 * step)
        arrive()
        for stack in range(stacks):
            for step in range(steps):
                times_keys(scores[stack], queries, 8 * stack * pitch + offsets[step], keys, offsets[step])
        commit()

    @device_function
    def start_values(weights: Array, values: Address, mixed: Array) -> None:
        words = cuda.local.array((stacks, SIXTEENS, 4), uint32)
        for stack in range(stacks):
            for sixteen in range(SIXTEENS):
                for word in range(4):
                    two = weights[stack, 2 * sixteen + word // 2, word % 2]
                    words[stack, sixteen, word] = pack_halves(two[0], two[1])
        arrive()
        for stack in range(stacks):
            for sixteen in range(SIXTEENS):
                a = words[stack, sixteen]
                times_values(mixed[stack], a[0], a[1], a[2], a[3], values, 16 * sixteen * pitch)
        commit()

    own = {"pitch": pitch, "offset_of": offset_of, "multiply_keys": start_keys, "multiply_values": start_values}
    awaits = make_await(stacks * LONG_TILE // 2), make_await(stacks * size // 2)
    return product_code(size, stacks, LONG_TILE)._replace(**own), Background(True, publish, *awaits)


@specialised
def make_kernel(shape: Shape) -> Kernel:
    return kernel_around(*warpgroup_code(shape.size), shape)


def run_splits(problem: Problem, kv: str) -> Partials:
    return launch_splits(make_kernel, problem, kv, tiles=2)


def launch_splits(make: Callable[[Shape], Kernel], problem: Problem, kv: str, tiles: int) -> Partials:
    """With shared memory for so many `tiles` beside the queries."""
    require(serves(problem, kv), "this rung needs what rung 9 does, sm_90, and heads of 256 at most")
    (tokens, _, size), (_, kv_heads, chunk, _), group = problem.q.shape, problem.keys.codes.shape, group_size(problem)
    warp_queries = stacks_for(size) * STACK
    warps = ceil_div(tokens * group, warp_queries)
    _, splits = plan_grid(warps, kv_heads, [WARPS])
    partials, shared_bytes = empty_partials(problem, splits), (WARPS * warp_queries + tiles * LONG_TILE) * 2 * size
    kernel = make(Shape(kv, size, chunk, group, LONG_TILE, WARPS))
    grid = ceil_div(warps, WARPS), kv_heads, splits
    launch(kernel, grid, WARPS * WARP, problem, partials, shared_bytes=shared_bytes)
    return partials


def run(problem: Problem, kv: str) -> Array:
    return combine(run_splits(problem, kv))
