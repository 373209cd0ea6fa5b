"""What a thread block does around its products, from rung 9 on: staging queries, finding and moving tiles, masking."""

import math
from functools import cache
from typing import NamedTuple

from cuda_kernels.dialect import (
    LOWEST,
    WARP,
    ZERO,
    Address,
    DeviceFunction,
    block_index,
    cuda,
    device_function,
    float32,
    thread_index,
    uint32,
)
from cuda_kernels.ops.attention.combine import Partials, log_mass_of
from cuda_kernels.ops.attention.fragments import row_share
from cuda_kernels.ops.attention.problem import Problem, has_left, look_up, query_at, visible_span
from cuda_kernels.ops.attention.shared_products import (
    STACK,
    ProductCode,
    slices_for,
    stacks_for,
)
from cuda_kernels.ops.attention.tiles import Span, clamp
from cuda_kernels.ops.formats import Place, Stored
from cuda_kernels.primitives import (
    address,
    fast_reciprocal,
    pack_halves,
    quad_and_member,
    store_shared,
    store_two,
)
from cuda_kernels.reductions import quad_sum
from cuda_kernels.runtime import ceil_div
from refimpl.ops.types import Array

ROW_LANES = 8  # that share a stored row, so that together they read whole lines of the cache
QUERIES_AT_ONCE = 8  # that a warp has on their way to shared memory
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

    @property
    def queries(self) -> int:
        """Of a thread block."""
        return self.workers // slices_for(self.size) * stacks_for(self.size) * STACK


class Tile(NamedTuple):
    number: int  # counting through the table; -1 past its end
    place: Place  # of its first key
    position: int
    filled: Span  # the keys that some query of the thread block sees


@cache
def make_mover(
    kv: str, size: int, tile_keys: int, offset_of: DeviceFunction, threads: int
) -> tuple[tuple[int, ...], DeviceFunction, DeviceFunction]:
    """A tile goes through registers, in two steps, so that a product can run while its loads are on their way."""
    shape, fetch_row, prepare, pair, dim_of = row_share(kv, size, size, ROW_LANES, once=False)
    rows_at_once = threads // ROW_LANES
    stores, turns = size // ROW_LANES // 8, tile_keys // rows_at_once
    neighbours = max(128 * shape[0] * ROW_LANES // (2 * size), 1)  # lanes whose unpacked runs make 128 bytes
    interleaved = ROW_LANES // neighbours

    @device_function
    def own_row_and_lane() -> tuple[int, int]:
        """Eight threads store at once. Runs that lie 128 bytes apart share banks, so they take several rows."""
        eight, within = divmod(thread_index() % threads, ROW_LANES)
        return (
            eight // interleaved * interleaved + within // neighbours,
            eight % interleaved * neighbours + within % neighbours,
        )

    @device_function
    def fetch(rows: Stored, tile: Tile, held: Array) -> None:
        """A row that no query sees may hold NaN. The nearest one that is seen takes its place."""
        (block, kv_head, first_row), (own_row, lane) = tile.place, own_row_and_lane()
        for turn in range(turns):
            row = first_row + clamp(turn * rows_at_once + own_row, tile.filled)
            fetch_row(rows.codes[block, kv_head], rows.scales[block, kv_head], row, 0, lane, held[turn])

    @device_function
    def unpack(held: Array, target: Address) -> None:
        own_row, lane = own_row_and_lane()
        for turn in range(turns):
            prepare(held[turn])
            for store in range(stores):
                row, first = held[turn], 4 * store
                words = pair(row, first), pair(row, first + 1), pair(row, first + 2), pair(row, first + 3)
                store_shared(target + offset_of(turn * rows_at_once + own_row, 2 * dim_of(lane, 8 * store)), *words)

    return (turns, *shape), fetch, unpack


class BlockSteps(NamedTuple):
    team_and_slice: DeviceFunction
    first_query: DeviceFunction
    spans: DeviceFunction
    clear: DeviceFunction
    stage_queries: DeviceFunction
    find_tile: DeviceFunction
    hide_unseen: DeviceFunction
    hand_in: DeviceFunction


def block_steps(code: ProductCode, shape: Shape) -> BlockSteps:
    (_, size, chunk, group, tile_keys, _), stacks, offset_of, hide = (
        shape,
        stacks_for(shape.size),
        code.offset_of,
        code.hide,
    )
    slices, dims, block_queries = slices_for(size), size // slices_for(size), shape.queries
    warp_queries, tiles_per_chunk, own_pairs = stacks * STACK, ceil_div(chunk, tile_keys), size // 2 // WARP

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
    def spans(problem: Problem) -> tuple[Span, Span]:
        """What the thread block's earliest query sees, and its latest."""
        first = block_index()[0] * block_queries
        return span_of(problem, first), span_of(problem, first + block_queries - 1)

    @device_function
    def clear(stats: Array, mixed: Array) -> None:
        for stack in range(stacks):
            for half in range(2):
                stats[stack, half, 0], stats[stack, half, 1] = LOWEST, ZERO
                for eighth in range(dims // 8):
                    mixed[stack, eighth, half, 0] = mixed[stack, eighth, half, 1] = ZERO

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

    return BlockSteps(team_and_slice, first_query, spans, clear, stage_queries, find_tile, hide_unseen, hand_in)
