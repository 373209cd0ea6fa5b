"""Rung 11: the two warpgroups run half a tile apart, so that one's softmax hides behind the other's product.

In rung 10 they keep in step, and the tensor cores rest during every softmax. FlashAttention-3 calls this *ping-pong*.

    the first warpgroup     keys 0    softmax 0  | unpack keys 1   values 0  | keys 1           softmax 1  |
    the second                                   | keys 0          softmax 0 | unpack values 1  values 0   |

A tile is now in use for twice as long, so shared memory holds two of each kind. Float16 rows need no unpacking, and
are copied in the background.

Saves the tensor cores' wait for the softmax.
"""

from functools import cache

from cuda_kernels import warpgroups
from cuda_kernels.dialect import (
    WARP,
    WORDS,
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
from cuda_kernels.ops.attention.block_steps import ROW_LANES, Shape, Tile, block_steps, make_mover
from cuda_kernels.ops.attention.combine import Partials, combine
from cuda_kernels.ops.attention.problem import Problem
from cuda_kernels.ops.attention.rung9_shared_tiles import LONG_TILE
from cuda_kernels.ops.attention.rung10_warpgroups import launch_splits, warpgroup_code
from cuda_kernels.ops.attention.shared_products import STACK, stacks_for
from cuda_kernels.ops.attention.tiles import Span, clamp
from cuda_kernels.ops.formats import Stored
from cuda_kernels.primitives import address, commit_copies, copy_async, in_shared, make_await_copies
from cuda_kernels.warpgroups import meet
from refimpl.ops.types import Array

MOVERS = warpgroups.WARPS * WARP  # the first warpgroup moves the keys, and the second the values
NO_TILE = 2**30 - 1  # past the end of any table
await_copies = make_await_copies(0)


def pays(problem: Problem, kv: str) -> bool:
    """A warp holds twice its share of a quantised tile in registers. With two stacks, or 8-bit codes, they spill."""
    return kv == "f16" or (kv != "q8_0" and stacks_for(problem.q.shape[2]) == 1)


@cache
def _make_copy(size: int, offset_of: DeviceFunction) -> DeviceFunction:
    rows_at_once = MOVERS // ROW_LANES

    @device_function
    def copy(rows: Stored, tile: Tile, target: Address) -> None:
        (block, kv_head, first_row), (own_row, lane) = tile.place, divmod(thread_index() % MOVERS, ROW_LANES)
        source, target = address(rows.codes[block, kv_head]) + 16 * lane, target + offset_of(own_row, 16 * lane)
        for turn in range(LONG_TILE // rows_at_once):
            row = source + 2 * size * (first_row + clamp(turn * rows_at_once + own_row, tile.filled))
            for byte in range(0, 2 * size, 16 * ROW_LANES):
                copy_async(target + offset_of(turn * rows_at_once, byte), row + byte)
        commit_copies()

    return copy


@specialised
def make_kernel(shape: Shape) -> Kernel:
    code, (_, publish, await_scores, await_mixed) = warpgroup_code(shape.size)
    pitch, offset_of, start_keys, _, softmax_step, start_values = code
    _, _, spans, clear, stage_queries, find_tile, hide_unseen, hand_in = block_steps(code, shape)
    held_shape, fetch, unpack = make_mover(shape.kv, shape.size, LONG_TILE, offset_of, MOVERS)
    copy, as_stored, stacks = _make_copy(shape.size, offset_of), shape.kv == "f16", stacks_for(shape.size)
    scores_shape, mixed_shape = (stacks, LONG_TILE // 8, 2, 2), (stacks, shape.size // 8, 2, 2)
    query_bytes, tile_bytes = shape.queries * pitch, LONG_TILE * pitch

    @device_function
    def ask_for(problem: Problem, tile: Tile, held: Array, target: Address) -> None:
        """Start this warpgroup's rows of a tile on their way: float16 to `target`, and other formats to `held`."""
        rows = problem.keys if thread_index() < MOVERS else problem.values
        if tile.number >= 0:
            if as_stored:
                copy(rows, tile, target)
            else:
                fetch(rows, tile, held)

    @device_function
    def after(problem: Problem, tile: Tile, earliest: Span, latest: Span) -> Tile:
        return find_tile(problem, (tile.number & NO_TILE) + cuda.gridDim.z, earliest, latest)

    @cuda.jit
    def ping_pong_kernel(problem: Problem, partials: Partials) -> None:
        """The grid is: groups of queries; KV heads; splits."""
        memory = cuda.shared.array(0, WORDS)  # float16 rows: the queries, two tiles of keys, and two of values
        queries = in_shared(address(memory)) + thread_index() // WARP * stacks * STACK * pitch
        keys, is_second = in_shared(address(memory)) + query_bytes, thread_index() >= MOVERS
        values = keys + 2 * tile_bytes
        moved, now = values if is_second else keys, 0  # `now` is the offset of the tiles in use
        held, stats = cuda.local.array(held_shape, uint32), cuda.local.array((stacks, 2, 2), float32)
        scores, mixed = cuda.local.array(scores_shape, float32), cuda.local.array(mixed_shape, float32)
        clear(stats, mixed)

        earliest, latest = spans(problem)
        tile = find_tile(problem, block_index()[2], earliest, latest)
        ask_for(problem, tile, held, moved)
        stage_queries(problem, memory)
        if as_stored:
            await_copies()
        else:
            unpack(held, moved)
        publish()
        cuda.syncthreads()
        following = after(problem, tile, earliest, latest)
        if not as_stored:
            ask_for(problem, following, held, moved)
        if is_second:
            meet()  # one more meeting now puts it half a tile behind
        while tile.number >= 0:
            start_keys(queries, keys + now, scores)
            if as_stored:
                ask_for(problem, following, held, moved + (now ^ tile_bytes))
            await_scores(scores)
            hide_unseen(problem, tile, earliest, latest, scores)
            softmax_step(scores, stats, mixed)
            meet()
            if not as_stored:
                unpack(held, moved + (now ^ tile_bytes))
            start_values(scores, values + now, mixed)
            tile, following, now = following, after(problem, following, earliest, latest), now ^ tile_bytes
            await_copies()
            publish()
            if not as_stored:
                ask_for(problem, following, held, moved)
            await_mixed(mixed)
            meet()  # what this warpgroup moved is there, and the tile that it read may be overwritten
        if not is_second:
            meet()
        hand_in(problem, stats, mixed, partials)

    return ping_pong_kernel


def run_splits(problem: Problem, kv: str) -> Partials:
    return launch_splits(make_kernel, problem, kv, tiles=4)


def run(problem: Problem, kv: str) -> Array:
    return combine(run_splits(problem, kv))
