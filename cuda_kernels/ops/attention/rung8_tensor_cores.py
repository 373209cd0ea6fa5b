"""Rung 8: both products go to the tensor cores. `tiles.py` has the arithmetic; this shares it out.

The queries that read one KV head, of all the tokens, are lined up and cut into *teams* of 8. They then share every
load of a key. A thread block has 8 warps, and each works for one team:

- In decoding there is one team. Its 8 warps take different tiles, since the time goes to reading the keys.
- In a short batch there are more. The warps take the same tiles for different teams, so most reads hit the L1 cache.

Queries and softmax weights are rounded to float16, as the keys are. All sums are float32.

Saves instructions: for 16 keys of 256 and 6 heads, 48 `mma` do the work of about 2,300 multiply-adds and 480 shuffles.
"""

import math

from cuda_kernels.checks import require
from cuda_kernels.dialect import (
    FLOATS,
    LOWEST,
    ONE,
    WARP,
    ZERO,
    Kernel,
    block_index,
    cuda,
    device_function,
    float32,
    specialised,
    thread_index,
    uint32,
)
from cuda_kernels.ops.attention.combine import Partials, combine, empty_partials, log_mass_of, split_count
from cuda_kernels.ops.attention.fragments import loads_as_halves
from cuda_kernels.ops.attention.problem import Problem, has_left, look_up, query_at, visible_span
from cuda_kernels.ops.attention.tiles import QUERIES, TILE, WIDEST, Tile, tile_code
from cuda_kernels.primitives import await_earlier_kernels, fast_exp, pack_halves, quad_and_member
from cuda_kernels.reductions import quad_sum
from cuda_kernels.runtime import backend, ceil_div, launch
from refimpl.ops.types import Array

WARPS = 8  # at over 128 registers a thread, one such thread block fills a multiprocessor
ROOM_FOR_COMBINE = 224  # registers; with more, `combine` cannot start early, and with fewer, loads are put off
MOST_SPLITS = 64
STAGED_DIMS = 2048  # teams times head size: their queries take 32 KiB of shared memory


def serves(problem: Problem, kv: str) -> bool:
    return loads_as_halves(problem, kv)


def _padded(dims: int) -> int:
    """Floats in a row of shared memory. With a gap after every 32, a warp's writes fall in different banks."""
    return dims + dims // 32 | 1


@specialised
def make_kernel(kv: str, size: int, chunk: int, group: int, teams: int, warps: int, hopper: bool) -> Kernel:
    ahead = kv != "f16" or teams > 1  # only in float16 decoding do the warps' own loads keep the memory busy
    absorb, prefetch_tile, query_dim, mixed_dim = tile_code(kv, size, teams == 1, ahead, in_bulk=hopper)
    dims, mates, tiles_per_chunk = min(size, WIDEST), warps // teams, ceil_div(chunk, TILE)
    slices, query_pairs, own_dims, row_length = size // dims, size // 8, dims // 8, _padded(dims)
    own_pairs = query_pairs // mates

    @device_function
    def own_query(problem: Problem, index: int) -> tuple[int, int]:
        return query_at(problem, block_index()[1] // slices, group, index)

    @device_function
    def stage_queries(problem: Problem, first_query: int, mate: int, queries: Array) -> None:
        """A team's warps put its queries in shared memory: float16 pairs [D / 8, 32], a column for each lane."""
        quad, member = quad_and_member()
        query = problem.q[own_query(problem, first_query + quad)]
        pairs = cuda.local.array(own_pairs, uint32)
        for turn in range(own_pairs):  # a loop of their own, so that no load waits for a store
            dim = query_dim(member, 2 * (mate * own_pairs + turn))
            pairs[turn] = pack_halves(query[dim], query[dim + 1])
        for turn in range(own_pairs):
            queries[mate * own_pairs + turn, 4 * quad + member] = pairs[turn]

    @device_function
    def head_start(problem: Problem, mate: int) -> None:
        """As in `dot.py`. The table is not yet to be trusted, but a wrong prefetch does no harm."""
        _, head_slice, split = block_index()
        entry, part = divmod(split * mates + mate, tiles_per_chunk)
        prefetch_tile(problem, (look_up(problem.table, entry)[0], head_slice // slices, part * TILE))
        await_earlier_kernels()

    @device_function
    def sweep(problem: Problem, first_query: int, mate: int, queries: Array, mixed: Array) -> tuple[float, float]:
        """Walk the table, taking this warp's share of the tiles. Return the top and total of query `quad`."""
        (quad, _), (_, head_slice, split) = quad_and_member(), block_index()
        kv_head, part = divmod(head_slice, slices)
        tile, stride = split * mates + mate, int(uint32(cuda.gridDim.z)) * mates
        # Entries are read two rounds early, so that no load of a key waits for the table.
        block, start = look_up(problem.table, tile // tiles_per_chunk)
        next_block, next_start = look_up(problem.table, (tile + stride) // tiles_per_chunk)
        oldest, newest = visible_span(problem, own_query(problem, first_query + quad)[0])
        team_oldest, _ = visible_span(problem, own_query(problem, first_query)[0])
        _, team_newest = visible_span(problem, own_query(problem, first_query + QUERIES - 1)[0])
        stage_queries(problem, first_query, mate, queries)
        cuda.syncthreads()

        top, total = LOWEST, ZERO
        while 0 <= block < len(problem.keys.codes):
            later_entry = look_up(problem.table, (tile + 2 * stride) // tiles_per_chunk)
            row = tile % tiles_per_chunk * TILE
            position, last = int(start) + row, min(TILE, chunk - row) - 1
            filled = max(team_oldest - position, 0), min(team_newest - position, last)
            if has_left(problem.table.until, tile // tiles_per_chunk, newest):
                last = -1
            tile += stride
            if filled[0] <= filled[1]:
                current = Tile((block, kv_head, row), filled, (oldest - position, min(newest - position, last)))
                following = next_block, kv_head, tile % tiles_per_chunk * TILE
                top, total = absorb(problem, queries, current, following, part * dims, top, total, mixed)
            block, start = next_block, next_start
            next_block, next_start = later_entry
        return top, quad_sum(total)

    @device_function
    def cell(warp: int, query: int, dim: int) -> int:
        return (warp * QUERIES + query) * row_length + dim + dim // 32

    @device_function
    def merge(problem: Problem, sums: Array, stats: Array, team: int, query: int, partials: Partials) -> None:
        """One warp joins what a team's warps found for one query, in a fixed order."""
        token, head = own_query(problem, (block_index()[0] * teams + team) * QUERIES + query)
        split, part, lane = block_index()[2], block_index()[1] % slices, thread_index() % WARP
        weights = cuda.local.array(mates, float32)
        top, total = LOWEST, ZERO
        for mate in range(mates):
            top = max(top, stats[team * mates + mate, query, 0])
        for mate in range(mates):
            weights[mate] = fast_exp(stats[team * mates + mate, query, 0] - top)
            total += weights[mate] * stats[team * mates + mate, query, 1]
        gain = ZERO if total == ZERO else ONE / total
        for turn in range(dims // WARP):
            dim, weighted = turn * WARP + lane, ZERO
            for mate in range(mates):
                weighted += weights[mate] * sums[cell(team * mates + mate, query, dim)]
            partials.mixed[token, head, split, part * dims + dim] = weighted * gain
        if lane == 0 and part == 0:
            partials.log_mass[token, head, split] = log_mass_of(top, total)

    @cuda.jit
    def tensor_cores_kernel(problem: Problem, partials: Partials) -> None:
        """The grid is: groups of teams; KV heads times slices of the output; splits."""
        queries = cuda.shared.array((teams, query_pairs, WARP), uint32)
        stats = cuda.shared.array((warps, QUERIES, 2), float32)
        sums = cuda.shared.array(0, FLOATS)  # sized at launch, as only that kind may pass 48 KiB
        warp, (quad, member) = thread_index() // WARP, quad_and_member()
        team, mate = divmod(warp, mates)
        first_query = (block_index()[0] * teams + team) * QUERIES
        if hopper:
            head_start(problem, mate)

        mixed = cuda.local.array((own_dims, 2), float32)
        for index in range(own_dims):
            mixed[index, 0] = mixed[index, 1] = ZERO
        top, total = sweep(problem, first_query, mate, queries[team], mixed)

        if member == 0:
            stats[warp, quad, 0], stats[warp, quad, 1] = top, total
        own_cell = cell(warp, 2 * member, mixed_dim(quad, 0))  # the lane's others lie at constant distances
        for index in range(own_dims):
            for side in range(2):
                sums[own_cell + cell(0, side, mixed_dim(0, index))] = mixed[index, side]
        cuda.syncthreads()
        for turn in range((QUERIES + mates - 1) // mates):
            query = turn * mates + mate
            if query < QUERIES and first_query + query < len(problem.q) * group:
                merge(problem, sums, stats, team, query, partials)

    if hopper and not ahead and size == WIDEST:
        tensor_cores_kernel.most_registers = ROOM_FOR_COMBINE
    return tensor_cores_kernel


def _sums_bytes(warps: int, dims: int) -> int:
    return 4 * warps * QUERIES * _padded(dims)


def run_splits(problem: Problem, kv: str) -> Partials:
    require(serves(problem, kv), "this rung needs aligned rows that are not f32, and heads of 64 to 512")
    tokens, heads, size = problem.q.shape
    _, kv_heads, chunk, _ = problem.keys.codes.shape
    group, dims = heads // kv_heads, min(size, WIDEST)
    all_teams = ceil_div(tokens * group, QUERIES)
    # Turing's 64 KiB of shared memory hold the sums and the queries of only half as many warps at the widest heads.
    warps = WARPS if _sums_bytes(WARPS, dims) < backend().shared_bytes else WARPS // 2
    teams = 1 if all_teams <= warps // 2 else min(WARPS, STAGED_DIMS // size) * warps // WARPS  # in each thread block
    grid = ceil_div(all_teams, teams), kv_heads * size // dims
    splits = split_count(backend().multiprocessors, math.prod(grid), MOST_SPLITS)

    partials = empty_partials(problem, splits)
    kernel = make_kernel(kv, size, chunk, group, teams, warps, backend().capability >= (9, 0))
    launch(kernel, (*grid, splits), warps * WARP, problem, partials, shared_bytes=_sums_bytes(warps, dims))
    return partials


def run(problem: Problem, kv: str) -> Array:
    return combine(run_splits(problem, kv))
