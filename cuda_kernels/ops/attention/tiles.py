"""One warp, 8 queries and a tile of 16 keys: two matrix products with a softmax step between them.

`primitives.mma` describes the fragments. Lanes form 8 quads of 4 members, and a lane holds:

    queries   row `quad`, a quarter of its dimensions         A of the first product, whose other 8 rows are 0
    keys      rows `quad` and `quad + 8`, the same quarter    B of the first product, for each half of the tile
    scores    of query `quad`, for the four `own_key`s        C of the first product; as weights, B of the second
    values    the four `own_key` rows, an eighth of each      A of the second product, transposed
    mixed     that eighth, for queries 2 * member and next    C of the second product

The second product is values.T @ weights.T, since that takes the weights in the very lanes that computed them.
"""

from functools import cache
from typing import NamedTuple

from cuda_kernels.dialect import (
    INFINITY,
    WARP,
    ZERO,
    DeviceFunction,
    cuda,
    device_function,
    float32,
    thread_index,
    uint32,
)
from cuda_kernels.ops.attention.fragments import HIGH_HALVES, LOW_HALVES, row_share
from cuda_kernels.ops.attention.problem import Problem
from cuda_kernels.ops.formats import Place, Stored
from cuda_kernels.primitives import (
    address,
    fast_exp,
    issue_loads,
    mma,
    pack_halves,
    permute_bytes,
    prefetch,
    prefetch_bytes,
    quad_and_member,
    shuffle,
)
from cuda_kernels.reductions import quad_max
from cuda_kernels.runtime import ceil_div
from refimpl.ops.formats.kv import FORMATS
from refimpl.ops.types import Array

TILE = 16  # keys
QUERIES = 8  # for each warp
LINE = 128  # bytes in a line of the L2 cache
WIDEST = 256  # dimensions that a warp has registers for; a longer head is taken in slices

Span = tuple[int, int]  # the first and the last, both included


class Tile(NamedTuple):
    """A run of keys. One outside `filled` may hold NaN, so the nearest one inside is read, with a weight of 0."""

    place: Place  # of its first key
    filled: Span  # the keys that some query of the warp sees
    seen: Span  # those that this lane's query sees


@device_function
def own_key(member: int, index: int) -> int:
    """The tile's keys 2 * member and the next, and the two that lie 8 further on."""
    return 2 * member + index % 2 + 8 * (index // 2)


@device_function
def clamp(key: int, span: Span) -> int:
    return min(max(key, span[0]), span[1])


@device_function
def softmax_step(scores: tuple, scale: float, seen: Span, top: float, weights: Array) -> tuple[float, float]:
    """Fill this lane's weights [4], with 0 outside `seen`. Return the new top, and what old sums shrink by."""
    _, member = quad_and_member()
    new_top = top
    for index in range(4):
        weights[index] = scores[index] * scale if seen[0] <= own_key(member, index) <= seen[1] else -INFINITY
        new_top = max(new_top, weights[index])
    new_top = quad_max(new_top)
    for index in range(4):
        weights[index] = fast_exp(weights[index] - new_top)
    return new_top, fast_exp(top - new_top)


class TileCode(NamedTuple):
    absorb: DeviceFunction
    prefetch_tile: DeviceFunction  # (problem, place)
    query_dim: DeviceFunction  # (member, index) -> the dimension of a lane's query element
    mixed_dim: DeviceFunction  # (quad, index) -> the dimension, within its slice, of a lane's output element


@cache
def tile_code(kv: str, size: int, once: bool, ahead: bool, in_bulk: bool) -> TileCode:
    """`once`: no other warp will want these rows. `ahead`: prefetch the following tile, `in_bulk` if the card can."""
    dims = min(size, WIDEST)
    slices, steps = size // dims, dims // 16  # an mma takes 16 dimensions
    key_share, fetch_key, prepare_key, key_pair, key_dim = row_share(kv, size, dims, 4, once)
    value_share, fetch_value, prepare_value, value_pair, value_dim = row_share(kv, size, dims, 8, once)
    keys_shape, values_shape = (2, *key_share), (4, *value_share)
    row_bytes = FORMATS[kv].code_bytes(size)
    quantised = FORMATS[kv].quantised
    prefetch_turns = ceil_div(TILE * row_bytes, WARP * LINE)

    @device_function
    def fetch_keys(problem: Problem, tile: Tile, first_dim: int, keys: Array) -> None:
        (block, kv_head, first_row), (quad, member) = tile.place, quad_and_member()
        codes, scales = problem.keys.codes[block, kv_head], problem.keys.scales[block, kv_head]
        for half in range(2):
            fetch_key(codes, scales, first_row + clamp(quad + 8 * half, tile.filled), first_dim, member, keys[half])

    @device_function
    def fetch_values(problem: Problem, tile: Tile, first_dim: int, values: Array) -> None:
        (block, kv_head, first_row), (quad, member) = tile.place, quad_and_member()
        codes, scales = problem.values.codes[block, kv_head], problem.values.scales[block, kv_head]
        for index in range(4):
            row = first_row + clamp(own_key(member, index), tile.filled)
            fetch_value(codes, scales, row, first_dim, quad, values[index])

    @device_function
    def prefetch_rows(rows: Stored, place: Place) -> None:
        (block, kv_head, first_row), (capacity, _, chunk, _), lane = place, rows.codes.shape, thread_index() % WARP
        if not 0 <= block < capacity:
            return
        codes = address(rows.codes[block, kv_head]) + first_row * row_bytes
        length = min(TILE, chunk - first_row) * row_bytes
        if not in_bulk:
            for turn in range(prefetch_turns):
                prefetch(codes + min((turn * WARP + lane) * LINE, length - 1))
        elif lane == 0:
            prefetch_bytes(codes, length)
        if quantised:
            prefetch(address(rows.scales[block, kv_head, min(first_row + lane % TILE, chunk - 1)]))

    @device_function
    def prefetch_tile(problem: Problem, place: Place) -> None:
        prefetch_rows(problem.keys, place)
        prefetch_rows(problem.values, place)

    @device_function
    def add_scores(queries: Array, first_pair: int, keys: Array, scores: tuple) -> tuple:
        lane = thread_index() % WARP
        s0, s1, s2, s3 = scores
        for half in range(2):
            prepare_key(keys[half])
        for step in range(steps):
            low, high = 2 * step, 2 * step + 1
            a0, a2 = queries[first_pair + low, lane], queries[first_pair + high, lane]
            s0, s1, _, _ = mma(a0, 0, a2, 0, key_pair(keys[0], low), key_pair(keys[0], high), s0, s1, ZERO, ZERO)
            s2, s3, _, _ = mma(a0, 0, a2, 0, key_pair(keys[1], low), key_pair(keys[1], high), s2, s3, ZERO, ZERO)
        return s0, s1, s2, s3

    @device_function
    def add_values(weights: Array, values: Array, shrink: float, mixed: Array) -> None:
        _, member = quad_and_member()
        b0, b1 = pack_halves(weights[0], weights[1]), pack_halves(weights[2], weights[3])
        even, odd = shuffle(shrink, 8 * member), shuffle(shrink, 8 * member + 4)  # from those two queries' quads
        for index in range(4):
            prepare_value(values[index])
        for step in range(steps):
            # A stored pair is two dimensions of one key. The fragment wants one dimension of two keys.
            v0, v1 = value_pair(values[0], step), value_pair(values[1], step)
            v2, v3 = value_pair(values[2], step), value_pair(values[3], step)
            a0, a1 = permute_bytes(v0, v1, LOW_HALVES), permute_bytes(v0, v1, HIGH_HALVES)
            a2, a3 = permute_bytes(v2, v3, LOW_HALVES), permute_bytes(v2, v3, HIGH_HALVES)
            c = mixed[2 * step : 2 * step + 2]
            c[0, 0], c[0, 1], c[1, 0], c[1, 1] = mma(
                a0, a1, a2, a3, b0, b1, c[0, 0] * even, c[0, 1] * odd, c[1, 0] * even, c[1, 1] * odd
            )

    @device_function
    def absorb(
        problem: Problem,
        queries: Array,
        tile: Tile,
        following: Place,
        first_dim: int,
        top: float,
        total: float,
        mixed: Array,
    ) -> tuple[float, float]:
        """Add a tile to the running softmax, and return this lane's new top and total.

        Scores take the whole head, but `mixed` has only the slice that starts at `first_dim`.
        """
        keys = cuda.local.array(keys_shape, uint32)
        values = cuda.local.array(values_shape, uint32)
        weights = cuda.local.array(4, float32)
        scores = ZERO, ZERO, ZERO, ZERO
        for part in range(slices):
            fetch_keys(problem, tile, part * dims, keys)
            if part == slices - 1:  # before the keys are used, so that both are on their way at once
                fetch_values(problem, tile, first_dim, values)
            issue_loads()
            if ahead and part == slices - 1:
                prefetch_tile(problem, following)
            scores = add_scores(queries, part * 2 * steps, keys, scores)
        top, shrink = softmax_step(scores, problem.scale, tile.seen, top, weights)
        add_values(weights, values, shrink, mixed)
        return top, total * shrink + (weights[0] + weights[1]) + (weights[2] + weights[3])

    return TileCode(absorb, prefetch_tile, key_dim, value_dim)
