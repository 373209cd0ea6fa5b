"""Attention that reads float keys and values where they lie in the pool, where NumPy would first gather a copy."""

from typing import Any

import numpy as np
from numba import prange, types

from refimpl import ops
from refimpl.cpu_kernels.compiling import THREADS, WORTH_THREADS, aligned, kernel, reads, threaded, writes
from refimpl.cpu_kernels.elementwise import rope
from refimpl.cpu_kernels.tiles import ROWS, TOKENS, dot_tile, mix_tile
from refimpl.cpu_kernels.vectors import LANES, Array, Index, Running, constant, exp, loop, totals, vectorised
from refimpl.ops.partial_attention import join
from refimpl.ops.types import Attended, BlockTable, Rows

NEVER = 2**31 - 1
PARTS = 4  # whatever the number of threads, so that the bits do not depend on it
NO_POSITIONS = np.empty(0, np.int32)

QUERIES = reads(np.float32, 3), reads(np.int32, 1, "A"), types.float32
POOL = [reads(np.uint8, 4, "A")] * 2
LINED_UP = reads(np.int64, 1), reads(np.int32, 2), types.int64


@kernel(*[reads(np.int32, 1, "A")] * 4, types.UniTuple(types.int64, 3), types.int64)
def _line_up(
    blocks: np.ndarray,
    starts: np.ndarray,
    until: np.ndarray,
    positions: np.ndarray,
    geometry: tuple[int, int, int],
    window: int,
) -> tuple[np.ndarray, np.ndarray, int]:
    """The keys that any query sees, in text order: their offsets in bytes, who sees them, and how many they are.

    A query sees key i if seen[0, i] <= its position < seen[1, i]. Other slots may hold NaN, and are never read.
    """
    (chunk, block_bytes, row_bytes), count = geometry, 0
    room = len(blocks) * chunk + LANES
    offsets, seen = np.empty(room, np.int64), np.zeros((2, room), np.int32)
    for entry in range(len(blocks)):
        for row in range(chunk if blocks[entry] >= 0 else 0):
            position = starts[entry] + row
            stop = min(position + window, until[entry] if len(until) else NEVER)
            if position <= positions[-1] and max(position, positions[0]) < stop:
                offsets[count] = blocks[entry] * block_bytes + row * row_bytes
                seen[0, count], seen[1, count] = position, stop
                count += 1
    offsets[count:] = offsets[0]  # to fill the last tile
    return offsets, seen, count


@vectorised
def _softmax(scores: Array, t: Index, seen: Array, count: Index, positions: Array, token: Index, notes: Array) -> None:
    """scores[t] becomes exp(score - best), or 0 for a key that is hidden. notes[t] gets their sum, and best."""
    position, steps = positions[token].load(np.int32, 1), (count + (LANES - 1)) // LANES
    best, mass, hidden = Running(-np.inf), Running(), constant([-np.inf] * LANES)
    with loop(steps) as step:
        first, stop = (seen[end, step * LANES].load(np.int32) for end in (0, 1))
        score = (position < first).choose(hidden, (position < stop).choose(scores[t, step * LANES].load(), hidden))
        scores[t, step * LANES].store(score)
        best.set((best.lanes < score).choose(score, best.lanes))
    for distance in (8, 4, 2, 1):
        other = best.lanes[np.arange(LANES) ^ distance]
        best.set((best.lanes < other).choose(other, best.lanes))
    with loop(steps) as step:
        share = exp(scores[t, step * LANES].load() - best.lanes)
        scores[t, step * LANES].store(share)
        mass.add(share, 1)
    notes[t, 0].store(totals([mass.lanes]))
    notes[t, 1].store(best.lanes[0])


@vectorised
def _prefetch(rows: Array, offsets: Array, first: Index) -> None:
    with loop(rows.shape[1] // 64) as line:
        for row in range(ROWS):
            (rows.start + offsets[first + row].load_index() + line * 64).prefetch()


@kernel(*QUERIES, *POOL, *LINED_UP, writes(np.float32, 4), writes(np.float32, 3), types.int64)
def _attend(
    q: np.ndarray,
    positions: np.ndarray,
    scale: float,
    keys: np.ndarray,
    values: np.ndarray,
    all_offsets: np.ndarray,
    all_seen: np.ndarray,
    all_keys: int,
    out: np.ndarray,
    scratch: np.ndarray,
    thread: int,
) -> None:
    """One thread's jobs. A job is a tile of the queries that share a KV head, and one part of the keys.

    `out` is [parts, T, H, D + 2]: the weighted sum of the part's values, the sum of the weights, and the best score.
    """
    (tokens, heads, size), kv_heads, halves = q.shape, keys.shape[1], keys.shape[3] == 2 * q.shape[2]
    group, parts = heads // kv_heads, len(out)
    tiles, share = -(-tokens * group // TOKENS), -(-all_keys // (parts * LANES)) * LANES
    tile, notes, scores = scratch[thread], scratch[thread, :, size:], scratch[thread, :, size + LANES :]
    for job in range(thread, kv_heads * tiles * parts, len(scratch)):
        kv_head, first, part = job // parts // tiles, job // parts % tiles * TOKENS, job % parts
        head_keys, head_values, used = keys[0, kv_head], values[0, kv_head], min(TOKENS, tokens * group - first)
        offsets, seen = all_offsets[part * share :], all_seen[:, part * share :]
        count = min(share, all_keys - part * share)
        for t in range(used):
            token, head = (first + t) // group, kv_head * group + (first + t) % group
            for i in range(size):
                tile[t, i] = q[token, head, i] * scale

        for key in range(0, count, ROWS):
            if tiles == 1:  # no earlier tile has brought these rows into the cache
                _prefetch(head_keys, offsets, key + 2 * ROWS)
                _prefetch(head_values, offsets, key)
            if halves:
                dot_tile("f16", head_keys, offsets, key, tile, 0, size, scores, key)
            else:
                dot_tile("f32", head_keys, offsets, key, tile, 0, size, scores, key)
        for t in range(used):
            _softmax(scores, t, seen, count, positions, (first + t) // group, notes)
        if halves:
            mix_tile("f16", head_values, offsets, count, scores, tile, size)
        else:
            mix_tile("f32", head_values, offsets, count, scores, tile, size)

        for t in range(used):
            token, head = (first + t) // group, kv_head * group + (first + t) % group
            for i in range(size + 2):
                out[part, token, head, i] = tile[t, i]


@threaded
def _attend_on_threads(
    q: Any, positions: Any, scale: Any, k: Any, v: Any, offsets: Any, seen: Any, count: Any, out: Any, scratch: Any
) -> None:
    for thread in prange(len(scratch)):
        _attend(q, positions, scale, k, v, offsets, seen, count, out, scratch, np.int64(thread))


@kernel(reads(np.float32, 4), writes(np.float32, 3))
def _join(parts: np.ndarray, out: np.ndarray) -> None:
    """What `_attend` wrote -> `out` [T, H, D], which starts at 0. All parts are rescaled to the best score of any."""
    tokens, heads, size = out.shape
    for token in range(tokens):
        for head in range(heads):
            best, mass = np.float32(-np.inf), np.float32(0)
            for part in range(len(parts)):
                best = max(best, parts[part, token, head, size + 1])
            for part in range(len(parts)):
                mass += parts[part, token, head, size] * np.exp(parts[part, token, head, size + 1] - best)
            for part in range(len(parts)):
                weight = np.exp(parts[part, token, head, size + 1] - best) / mass
                for i in range(size):
                    out[token, head, i] += parts[part, token, head, i] * weight


def _serves(q: np.ndarray, keys: Rows, values: Rows) -> bool:
    layouts = [(rows.format, rows.codes.shape, rows.codes.strides) for rows in (keys, values)]
    size = q.shape[2]
    return (
        keys.format in ("f32", "f16") and size % LANES == 0 and size == keys.codes.shape[3] and len(set(layouts)) == 1
    )


def _attend_in_parts(
    q: np.ndarray, keys: Rows, values: Rows, table: BlockTable, positions: np.ndarray, scale: float, window: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """The result [T, H, D], and the parts that `_attend` wrote."""
    (tokens, heads, size), chunk, strides = q.shape, keys.codes.shape[2], keys.codes.strides
    until, geometry = NO_POSITIONS if table.until is None else table.until, (chunk, strides[0], strides[2])
    offsets, seen, count = _line_up(table.blocks, table.starts, until, positions, geometry, window or NEVER)

    # One token makes too few jobs to keep the threads busy, so its keys are split too, as in Flash-Decoding.
    parts = np.empty((PARTS if tokens == 1 and count >= PARTS**2 * LANES else 1, tokens, heads, size + 2), np.float32)
    longest = (size + count // len(parts)) // LANES * LANES + 3 * LANES
    scratch = aligned((THREADS, TOKENS, longest | LANES), make=np.zeros)
    pools, out = (keys.codes.view(np.uint8), values.codes.view(np.uint8)), np.zeros(q.shape, np.float32)
    arguments = np.ascontiguousarray(q), positions, np.float32(scale), *pools, offsets, seen, count, parts
    if THREADS == 1 or q.size * count < 2 * WORTH_THREADS:
        _attend(*arguments, scratch[:1], 0)
    else:
        _attend_on_threads(*arguments, scratch)
    _join(parts, out)
    return out, parts


def attend(
    q: np.ndarray,
    keys: Rows,
    values: Rows,
    table: BlockTable,
    positions: np.ndarray,
    scale: float,
    window: int | None = None,
) -> np.ndarray:
    if not _serves(q, keys, values):
        return ops.attend(q, keys, values, table, positions, scale, window)
    return _attend_in_parts(q, keys, values, table, positions, scale, window)[0]


def attend_more(
    so_far: Attended, q: np.ndarray, keys: Rows, values: Rows, table: BlockTable, positions: np.ndarray, scale: float
) -> None:
    """NumPy's would wake BLAS's threads in every layer, and they would fight ours for the cores."""
    if not _serves(q, keys, values):
        return ops.attend_more(so_far, q, keys, values, table, positions, scale)
    mixed, parts = _attend_in_parts(q, keys, values, table, positions, scale, None)
    join(so_far, Attended(mixed, _log_mass(parts)))


def scan_chunks(q: np.ndarray, keys: Rows, starts: np.ndarray, frequencies: np.ndarray, scale: float) -> np.ndarray:
    """Attention to each chunk alone, for its mass. Turning the queries forward is the same as turning the keys back."""
    if not _serves(q, keys, keys) or not len(starts):
        return ops.scan_chunks(q, keys, starts, frequencies, scale)
    seeing_all, masses = np.full(len(q), keys.codes.shape[2], np.int32), []
    for block, start in enumerate(starts):
        turned, table = rope(q, np.full(len(q), start), frequencies), BlockTable(*np.array([[block], [0]], np.int32))
        masses.append(_log_mass(_attend_in_parts(turned, keys, keys, table, seeing_all, scale, None)[1]))
    return np.stack(masses)


def _log_mass(parts: np.ndarray) -> np.ndarray:
    """What `_attend` wrote -> the log of the softmax's denominator [T, H]."""
    masses, bests = parts[..., -2], parts[..., -1]  # each [parts, T, H]
    best = bests.max(axis=0)
    return best + np.log((masses * np.exp(bests - best)).sum(axis=0))
