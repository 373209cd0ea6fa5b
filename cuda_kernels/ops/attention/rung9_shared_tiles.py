"""Rung 9, for prefill: a thread block unpacks each tile once, into shared memory, for up to 256 queries.

With many queries the limit is no longer the memory but the tensor cores, and all else must keep out of their way.
In rung 8 each warp fetched and unpacked every key for its 8 queries, and half of the first product was zeros.
`shared_products.py` has the arithmetic; this moves the data.

Saves a factor of 16 or 32 in loads and unpacking, and a third of the tensor cores' work.
"""

import math
from functools import cache
from itertools import product
from typing import NamedTuple

from cuda_kernels.checks import require
from cuda_kernels.dialect import (
    LOWEST,
    WARP,
    WORDS,
    ZERO,
    Address,
    DeviceFunction,
    Kernel,
    block_index,
    cuda,
    device_function,
    float32,
    specialised,
    thread_index,
    uint32,
)
from cuda_kernels.ops.attention.combine import Partials, combine, empty_partials, log_mass_of
from cuda_kernels.ops.attention.fragments import row_share
from cuda_kernels.ops.attention.problem import Problem, group_size, has_left, look_up, query_at, visible_span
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
from cuda_kernels.ops.attention.tiles import Span, clamp
from cuda_kernels.ops.formats import Place, Stored
from cuda_kernels.primitives import (
    address,
    fast_reciprocal,
    in_shared,
    pack_halves,
    quad_and_member,
    store_shared,
    store_two,
)
from cuda_kernels.reductions import quad_sum
from cuda_kernels.runtime import backend, ceil_div, launch
from refimpl.ops.types import Array

WARPS, WORKERS = 8, (8, 6, 4, 3, 2)  # in a thread block, and how many of them may have queries
LONG_TILE, SHORT_TILE = 64, 32  # keys
ROW_LANES = 8  # that share a stored row, so that together they read whole lines of the cache
ROWS_AT_ONCE = WARPS * WARP // ROW_LANES
QUERIES_AT_ONCE = 8  # that a warp has on their way to shared memory
MOST_SPLITS = 16
# Scores are kept in powers of 2, which saves a product for each. The kernel never divides floats: that is a call,
# and in a kernel with a call the assembler waits for each of rung 10's products before it starts the next.
LOG_2, LOG2_E = float32(math.log(2)), float32(1 / math.log(2))


class Shape(NamedTuple):
    kv: str
    size: int
    chunk: int
    group: int
    tile_keys: int
    workers: int  # all the warps move the tiles, and so many of them have queries


class Tile(NamedTuple):
    number: int  # counting through the table; -1 past its end
    place: Place  # of its first key
    position: int
    filled: Span  # the keys that some query of the thread block sees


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


@cache
def _mover(
    kv: str, size: int, tile_keys: int, offset_of: DeviceFunction
) -> tuple[tuple[int, ...], DeviceFunction, DeviceFunction]:
    """A tile goes through registers, in two steps, so that a product can run while its loads are on their way."""
    shape, fetch_row, prepare, pair, dim_of = row_share(kv, size, size, ROW_LANES, once=False)
    stores, turns = size // ROW_LANES // 8, tile_keys // ROWS_AT_ONCE

    @device_function
    def fetch(rows: Stored, tile: Tile, held: Array) -> None:
        """A row that no query sees may hold NaN. The nearest one that is seen takes its place."""
        (block, kv_head, first_row), (own_row, lane) = tile.place, divmod(thread_index(), ROW_LANES)
        for turn in range(turns):
            row = first_row + clamp(turn * ROWS_AT_ONCE + own_row, tile.filled)
            fetch_row(rows.codes[block, kv_head], rows.scales[block, kv_head], row, 0, lane, held[turn])

    @device_function
    def unpack(held: Array, target: Address) -> None:
        own_row, lane = divmod(thread_index(), ROW_LANES)
        for turn in range(turns):
            prepare(held[turn])
            for store in range(stores):
                row, first = held[turn], 4 * store
                words = pair(row, first), pair(row, first + 1), pair(row, first + 2), pair(row, first + 3)
                store_shared(target + offset_of(turn * ROWS_AT_ONCE + own_row, 2 * dim_of(lane, 8 * store)), *words)

    return (turns, *shape), fetch, unpack


@specialised
def make_kernel(shape: Shape) -> Kernel:
    return kernel_around(product_code(shape.size, stacks_for(shape.size), shape.tile_keys), NO_BACKGROUND, shape)


def kernel_around(code: ProductCode, background: Background, shape: Shape) -> Kernel:
    (kv, size, chunk, group, tile_keys, workers), stacks = shape, stacks_for(shape.size)
    pitch, offset_of, multiply_keys, hide, softmax_step, multiply_values = code
    all_warps, publish, await_scores, await_mixed = background
    held_shape, fetch, unpack = _mover(kv, size, tile_keys, offset_of)
    slices, dims = slices_for(size), size // slices_for(size)
    block_queries = workers // slices * stacks * STACK
    warp_queries, tiles_per_chunk, own_pairs = stacks * STACK, ceil_div(chunk, tile_keys), size // 2 // WARP
    scores_shape, mixed_shape = (stacks, tile_keys // 8, 2, 2), (stacks, dims // 8, 2, 2)

    @device_function
    def team_and_slice() -> tuple[int, int]:
        """The warps of a team have the same queries. Up to a head size of 256, each warp is a team."""
        return divmod(thread_index() // WARP, slices)

    @device_function
    def first_query() -> int:
        """Of this warp, among the KV head's queries."""
        return block_index()[0] * block_queries + team_and_slice()[0] * warp_queries

    @device_function
    def span_of(problem: Problem, query: int) -> Span:
        return visible_span(problem, query_at(problem, 0, group, query)[0])

    @device_function
    def stage_queries(problem: Problem, memory: Array) -> None:
        (team, own_slice), lane = team_and_slice(), thread_index() % WARP
        words, scale = cuda.local.array((QUERIES_AT_ONCE, own_pairs), uint32), problem.scale * LOG2_E
        for first in range(own_slice * QUERIES_AT_ONCE, warp_queries, slices * QUERIES_AT_ONCE):
            for row in range(QUERIES_AT_ONCE):
                query = problem.q[query_at(problem, block_index()[1], group, first_query() + first + row)]
                for turn in range(own_pairs):
                    dim = 2 * (turn * WARP + lane)
                    words[row, turn] = pack_halves(query[dim] * scale, query[dim + 1] * scale)
            for row in range(QUERIES_AT_ONCE):
                for turn in range(own_pairs):
                    offset = offset_of(team * warp_queries + first + row, 4 * (turn * WARP + lane))
                    memory[offset // 4] = words[row, turn]

    @device_function
    def find_tile(problem: Problem, number: int, earliest: Span, latest: Span) -> Tile:
        """This split's first tile from `number` on that the thread block's queries see any of."""
        while True:
            entry, part = divmod(number, tiles_per_chunk)
            block, start = look_up(problem.table, entry)
            position, last = int(start) + part * tile_keys, min(tile_keys, chunk - part * tile_keys) - 1
            filled = max(earliest[0] - position, 0), min(latest[1] - position, last)
            if not 0 <= block < len(problem.keys.codes):
                number = -1
            if number < 0 or (filled[0] <= filled[1] and not has_left(problem.table.until, entry, earliest[1])):
                return Tile(number, (int(block), block_index()[1], part * tile_keys), position, filled)
            number += cuda.gridDim.z

    @device_function
    def hide_unseen(problem: Problem, tile: Tile, earliest: Span, latest: Span, scores: Array) -> None:
        entry, (quad, _) = tile.number // tiles_per_chunk, quad_and_member()
        all_see_all = latest[0] <= tile.position and tile.position + tile_keys - 1 <= earliest[1]
        if all_see_all and tile.filled[1] == tile_keys - 1 and not has_left(problem.table.until, entry, latest[1]):
            return
        for stack in range(stacks):
            for half in range(2):
                oldest, newest = span_of(problem, first_query() + 8 * (half * stacks + stack) + quad)
                gone = has_left(problem.table.until, entry, newest)
                last = -1 if gone else min(newest - tile.position, tile.filled[1])
                hide(scores[stack], half, max(oldest - tile.position, 0), max(last, -1))

    @device_function
    def hand_in(problem: Problem, stats: Array, mixed: Array, partials: Partials) -> None:
        (_, kv_head, split), (quad, member), (_, own_slice) = block_index(), quad_and_member(), team_and_slice()
        for stack in range(stacks):
            for half in range(2):
                query, total = first_query() + 8 * (half * stacks + stack) + quad, quad_sum(stats[stack, half, 1])
                token, head = query_at(problem, kv_head, group, query)
                gain = ZERO if total == ZERO else fast_reciprocal(total)
                if query < len(problem.q) * group:
                    out = address(partials.mixed[token, head, split]) + 4 * own_slice * dims + 8 * member
                    for eighth in range(dims // 8):
                        two = mixed[stack, eighth, half]
                        store_two(out + 32 * eighth, two[0] * gain, two[1] * gain)
                    if member == 0 and own_slice == 0:
                        partials.log_mass[token, head, split] = log_mass_of(stats[stack, half, 0] * LOG_2, total)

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
        for stack in range(stacks):
            for half in range(2):
                stats[stack, half, 0], stats[stack, half, 1] = LOWEST, ZERO
                for eighth in range(dims // 8):
                    mixed[stack, eighth, half, 0] = mixed[stack, eighth, half, 1] = ZERO

        earliest = span_of(problem, block_index()[0] * block_queries)
        latest = span_of(problem, (block_index()[0] + 1) * block_queries - 1)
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
