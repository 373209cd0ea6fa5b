"""FlashAttention's online softmax: attention over keys that arrive in parts, as exact mode streams them."""

import numpy as np

from refimpl.ops.attention import lined_up
from refimpl.ops.formats.kv import FORMATS
from refimpl.ops.types import Attended, BlockTable, Rows


def attend_more(
    so_far: Attended, q: np.ndarray, keys: Rows, values: Rows, table: BlockTable, positions: np.ndarray, scale: float
) -> None:
    """Attend to the table's chunks, and join the result onto `so_far`, in place. The other arguments are `attend`'s."""
    join(so_far, attend_alone(q, *lined_up(keys, values, table, positions), scale))


def join(so_far: Attended, part: Attended) -> None:
    """Merge `part` into `so_far`. Each is weighted by its share of the softmax's denominator, so any order will do."""
    log_mass = np.logaddexp(so_far.log_mass, part.log_mass)
    old_share, new_share = (np.exp(side.log_mass - log_mass)[..., None] for side in (so_far, part))
    so_far.mixed[:] = old_share * so_far.mixed + new_share * part.mixed
    so_far.log_mass[:] = log_mass


def attend_alone(q: np.ndarray, k: np.ndarray, v: np.ndarray, mask: np.ndarray, scale: float) -> Attended:
    """Attention over one part of the keys: `masked_attention`, with its shapes, plus the softmax's denominator."""
    tokens, heads, size = q.shape
    grouped = (q * np.float32(scale)).swapaxes(0, 1).reshape(k.shape[1], -1, size)  # [G, H / G * T, D]
    scores = grouped @ k.transpose(1, 2, 0)
    if not mask.all():
        np.copyto(scores.reshape(heads, tokens, -1), -np.inf, where=~mask)
    top = scores.max(axis=-1, keepdims=True)
    weights = np.exp(np.subtract(scores, top, out=scores), out=scores)
    total = weights.sum(axis=-1, keepdims=True)
    mixed, log_mass = weights @ v.swapaxes(0, 1) / total, top + np.log(total)
    return Attended(mixed.reshape(heads, tokens, size).swapaxes(0, 1), log_mass.reshape(heads, tokens).T)


def chunk_masses(q: np.ndarray, keys: Rows, scale: float) -> np.ndarray:
    """Each chunk's part of the softmax's denominator, as a log. q [T, H, D], the keys of N blocks -> [N, T, H].

    Nothing is masked, so the result for a block that is not full means nothing.
    """
    (blocks, kv_heads, _, _), (tokens, heads, size) = keys.codes.shape, q.shape
    grouped = (q * np.float32(scale)).swapaxes(0, 1).reshape(kv_heads, -1, size)  # [G, H / G * T, D]
    with np.errstate(all="ignore"):  # such a block may hold anything
        scores = grouped @ FORMATS[keys.format].decode(keys.codes, keys.scales).swapaxes(2, 3)  # [N, G, H / G * T, C]
        top = scores.max(axis=-1, keepdims=True)
        log_mass = top + np.log(np.exp(scores - top).sum(axis=-1, keepdims=True))
    return log_mass.reshape(blocks, heads, tokens).swapaxes(1, 2)


def add_shares(shares: np.ndarray, log_mass: np.ndarray, log_totals: np.ndarray) -> None:
    """To `shares` [N, T], add each chunk's share of a query's attention, averaged over the heads.

    `log_mass` [N, T, H] is from `chunk_masses`, and `log_totals` [T, H] is the same over all the keys.
    """
    with np.errstate(all="ignore"):
        shares += np.exp(log_mass - log_totals).mean(axis=-1)
