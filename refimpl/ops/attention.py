"""Paged attention: causal attention over keys and values that are found through a block table."""

import numpy as np

from refimpl.ops.rows import get_rows
from refimpl.ops.types import BlockTable, Rows


def visible(key_positions: np.ndarray, query_positions: np.ndarray, window: int | None = None) -> np.ndarray:
    """Which keys may each query read? [S] (negative = empty), [T] -> bool [T, S]."""
    newest = query_positions[:, None]
    oldest = 0 if window is None else np.maximum(newest - window + 1, 0)
    return (oldest <= key_positions) & (key_positions <= newest)


def attend(
    q: np.ndarray,
    keys: Rows,
    values: Rows,
    table: BlockTable,
    positions: np.ndarray,
    scale: float,
    window: int | None = None,
) -> np.ndarray:
    """Attention of queries [T, H, D], at consecutive positions [T], over the table's chunks -> [T, H, D].

    Keys are lined up in the table's order before any arithmetic, so the result has the same bits wherever
    the chunks lie. Each query must see at least one key; in a model it sees its own.
    """
    return masked_attention(q, *lined_up(keys, values, table, positions, window), scale)


def lined_up(
    keys: Rows, values: Rows, table: BlockTable, positions: np.ndarray, window: int | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The table's keys and values in text order, each [S, G, D], and which of them each query sees: bool [T, S]."""
    chunk = keys.codes.shape[2]
    used = table.blocks >= 0
    key_positions = (table.starts[used, None] + np.arange(chunk)).ravel()
    mask = visible(key_positions, positions, window)
    if table.until is not None:
        mask &= positions[:, None] < table.until[used].repeat(chunk)

    # Slots that no query sees may hold NaN, and 0 * NaN is NaN: cut them off rather than weigh them by 0.
    first, last = np.flatnonzero(mask.any(axis=0))[[0, -1]]
    seen = slice(first, last + 1)
    k, v = (get_rows(rows, table.blocks[used])[seen] for rows in (keys, values))
    return k, v, mask[:, seen]


def masked_attention(q: np.ndarray, k: np.ndarray, v: np.ndarray, mask: np.ndarray, scale: float) -> np.ndarray:
    """softmax(scale * q k) v. q [T, H, D], k and v [S, G, D], bool mask [T, S] -> [T, H, D]."""
    tokens, _, size = q.shape
    length, kv_heads, _ = k.shape

    # Grouped-query attention (GQA): the heads that share a KV head become the rows of one matrix: [G, H / G * T, D].
    grouped = (q * np.float32(scale)).swapaxes(0, 1).reshape(kv_heads, -1, size)
    scores = grouped @ k.transpose(1, 2, 0)
    if not mask.all():
        first = mask.all(axis=0).argmin()  # every query sees the keys before this one
        np.copyto(scores.reshape(-1, tokens, length)[..., first:], -np.inf, where=~mask[:, first:])

    scores -= scores.max(axis=-1, keepdims=True)
    weights = np.exp(scores, out=scores)
    mixed = weights @ v.swapaxes(0, 1) / weights.sum(axis=-1, keepdims=True)
    return mixed.reshape(-1, tokens, size).swapaxes(0, 1)
