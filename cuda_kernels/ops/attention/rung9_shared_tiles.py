"""Rung 9, for prefill: a thread block unpacks each tile once, into shared memory, for up to 256 queries.

With many queries the limit is no longer the memory but the tensor cores, and all else must keep out of their way.
In rung 8 each warp fetched and unpacked every key for its 8 queries, and half of the first product was zeros.
`shared_products.py` has the arithmetic and `block_steps.py` moves the data; this puts them in order.

Saves a factor of 16 or 32 in loads and unpacking, and a third of the tensor cores' work.
"""

import math
from itertools import product

from cuda_kernels.checks import require
from cuda_kernels.dialect import (
    WARP,
    WORDS,
    Address,
    Kernel,
    block_index,
    cuda,
    device_function,
    float32,
    specialised,
    thread_index,
    uint32,
)
from cuda_kernels.ops.attention.block_steps import Shape, Tile, block_steps, make_mover
from cuda_kernels.ops.attention.combine import Partials, combine, empty_partials
from cuda_kernels.ops.attention.problem import Problem, group_size
from cuda_kernels.ops.attention.rung8_tensor_cores import serves as tensor_cores_serve
from cuda_kernels.ops.attention.shared_products import (
    NO_BACKGROUND,
    STACK,
    Background,
    ProductCode,
    pitch_of,
    product_code,
    slices_for,
    stacks_for,
)
from cuda_kernels.ops.formats import Stored
from cuda_kernels.primitives import (
    address,
    in_shared,
)
from cuda_kernels.runtime import backend, ceil_div, launch
from refimpl.ops.types import Array

WARPS, WORKERS = 8, (8, 6, 4, 3, 2)  # in a thread block, and how many of them may have queries
LONG_TILE, SHORT_TILE = 64, 32  # keys
MOST_SPLITS = 16


def _shared_bytes(size: int, tile_keys: int, workers: int) -> int:
    return (workers // slices_for(size) * stacks_for(size) * STACK + 2 * tile_keys) * pitch_of(size)


def _fit(size: int) -> tuple[int, list[int]]:
    """The keys in a tile, and the two largest numbers of workers, that the card's shared memory has room for.

    The tile shrinks first: that costs only more barriers, where fewer workers would leave tensor cores idle.
    A head that needs slices always has the short tile, as the long one would not pass through the registers.
    """
    room, slices = backend().shared_bytes, slices_for(size)
    tile_keys = LONG_TILE if slices == 1 and _shared_bytes(size, LONG_TILE, WARPS) <= room else SHORT_TILE
    fitting = [workers for workers in WORKERS if _shared_bytes(size, tile_keys, workers) <= room]
    return tile_keys, [workers for workers in fitting if workers % slices == 0][:2]


def serves(problem: Problem, kv: str) -> bool:
    return tensor_cores_serve(problem, kv) and bool(_fit(problem.q.shape[2])[1])


def pays(problem: Problem) -> bool:
    """Are there enough queries to keep half of the warps busy?"""
    return len(problem.q) * group_size(problem) >= WARPS // 2 * stacks_for(problem.q.shape[2]) * STACK


@specialised
def make_kernel(shape: Shape) -> Kernel:
    return kernel_around(product_code(shape.size, stacks_for(shape.size), shape.tile_keys), NO_BACKGROUND, shape)


def kernel_around(code: ProductCode, background: Background, shape: Shape) -> Kernel:
    (kv, size, _, group, tile_keys, workers), stacks = shape, stacks_for(shape.size)
    pitch, offset_of, multiply_keys, _, softmax_step, multiply_values = code
    all_warps, publish, await_scores, await_mixed = background
    held_shape, fetch, unpack = make_mover(kv, size, tile_keys, offset_of, WARPS * WARP)
    team_and_slice, first_query, spans, clear, stage_queries, find_tile, hide_unseen, hand_in = block_steps(code, shape)
    dims, warp_queries, block_queries = size // slices_for(size), stacks * STACK, shape.queries
    scores_shape, mixed_shape = (stacks, tile_keys // 8, 2, 2), (stacks, dims // 8, 2, 2)

    @device_function
    def pass_on(held: Array, target: Address, rows: Stored, tile: Tile) -> None:
        """Unpack what is held, and ask for the next rows if there are any."""
        unpack(held, target)
        publish()
        if tile.number >= 0:
            fetch(rows, tile, held)

    @cuda.jit
    def shared_tiles_kernel(problem: Problem, partials: Partials) -> None:
        """The grid is: groups of queries; KV heads; splits."""
        memory = cuda.shared.array(0, WORDS)  # float16 rows: the queries, a tile of keys, and a tile of values
        team, own_slice = team_and_slice()
        queries = in_shared(address(memory)) + team * warp_queries * pitch
        keys = in_shared(address(memory)) + block_queries * pitch
        values = keys + tile_keys * pitch
        held = cuda.local.array(held_shape, uint32)
        scores, mixed = cuda.local.array(scores_shape, float32), cuda.local.array(mixed_shape, float32)
        stats = cuda.local.array((stacks, 2, 2), float32)  # each query's top, and this lane's part of its total
        clear(stats, mixed)

        earliest, latest = spans(problem)
        has_queries = all_warps or (thread_index() < workers * WARP and first_query() < len(problem.q) * group)
        tile = find_tile(problem, block_index()[2], earliest, latest)
        if tile.number >= 0:
            fetch(problem.keys, tile, held)
        if has_queries:
            stage_queries(problem, memory)
        pass_on(held, keys, problem.values, tile)
        while tile.number >= 0:
            cuda.syncthreads()  # the keys are there, and nobody still reads the last tile's values
            if has_queries:
                multiply_keys(queries, keys, scores)
            following = find_tile(problem, tile.number + cuda.gridDim.z, earliest, latest)
            pass_on(held, values, problem.keys, following)
            if has_queries:
                await_scores(scores)
                hide_unseen(problem, tile, earliest, latest, scores)
            cuda.syncthreads()  # the values are there, and nobody still reads the keys
            if has_queries:
                softmax_step(scores, stats, mixed)
                multiply_values(scores, values + 2 * own_slice * dims, mixed)
            tile = following
            pass_on(held, keys, problem.values, tile)
            await_mixed(mixed)
        if has_queries:
            hand_in(problem, stats, mixed, partials)

    return shared_tiles_kernel


def plan_grid(warps: int, kv_heads: int, choices: list[int]) -> tuple[int, int]:
    """Workers, from `choices`, and splits, for so many warps' worth of queries to each KV head.

    Thread blocks run in waves, one on each multiprocessor, and a half-empty wave takes as long as a full one. Smaller
    thread blocks and splits both fill it up. The first move the same tiles for fewer queries, and the second add
    to `combine`. The constants are fitted on an H100.
    """

    def cost(plan: tuple[int, int]) -> float:
        workers, splits = plan
        waves = ceil_div(warps, workers) * kv_heads * splits / backend().multiprocessors
        return math.ceil(waves) / splits * (0.4 + 0.6 * workers / choices[0]) + 0.15 * waves

    return min(product(choices, range(1, MOST_SPLITS + 1)), key=cost)


def run_splits(problem: Problem, kv: str) -> Partials:
    require(serves(problem, kv), "this rung needs what rung 8 does, and shared memory for two tiles")
    (tokens, _, size), (_, kv_heads, chunk, _), group = problem.q.shape, problem.keys.codes.shape, group_size(problem)
    warps = ceil_div(tokens * group, stacks_for(size) * STACK) * slices_for(size)
    tile_keys, choices = _fit(size)
    workers, splits = plan_grid(warps, kv_heads, choices)
    kernel = make_kernel(Shape(kv, size, chunk, group, tile_keys, workers))
    partials = empty_partials(problem, splits)
    grid = ceil_div(warps, workers), kv_heads, splits
    launch(kernel, grid, WARPS * WARP, problem, partials, shared_bytes=_shared_bytes(size, tile_keys, workers))
    return partials


def run(problem: Problem, kv: str) -> Array:
    return combine(run_splits(problem, kv))
