"""Each checked op as its definition reads, one element at a time, in float64. Nothing here uses `refimpl.ops`."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

F32 = np.float32


def attention(
    q: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    blocks: np.ndarray,
    starts: np.ndarray,
    positions: np.ndarray,
    scale: float,
    window: int,
) -> np.ndarray:
    """q [T, H, D], keys and values [B, G, C, D], blocks and starts [N], positions [T] -> [T, H, D].

    A window of 0 is none.
    """
    out, (_, kv_heads, chunk, _) = np.empty(q.shape), keys.shape
    for token, head in np.ndindex(q.shape[:2]):
        kv_head = head // (q.shape[1] // kv_heads)
        seen = [
            (block, kv_head, row)
            for block, start in zip(blocks, starts, strict=True)
            for row in range(chunk)
            if 0 <= positions[token] - (start + row) < (window or math.inf)
        ]
        scores = np.array([scale * (keys[place].astype(float) @ q[token, head]) for place in seen])
        weights = np.exp(scores - scores.max())
        out[token, head] = weights @ np.array([values[place] for place in seen]) / weights.sum()
    return out


def set_rows(pool: np.ndarray, x: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """pool [B, G, C, D], x [T, G, D], slots [T] -> the pool afterwards."""
    out, chunk = pool.astype(float), pool.shape[2]
    for token, head in np.ndindex(x.shape[:2]):
        out[slots[token] // chunk, head, slots[token] % chunk] = x[token, head]
    return out


def q8_0(x: np.ndarray) -> np.ndarray:
    """[R, D] -> what quantising and dequantising leave of it. The format is defined in float32 arithmetic."""

    def of_group(group: np.ndarray) -> list[float]:
        scale = max(abs(group)) / F32(127)
        steps = [float(value * (F32(1) / scale)) if scale else 0.0 for value in group]
        return [math.copysign(math.floor(abs(step) + 0.5), step) * float(np.float16(scale)) for step in steps]

    return np.array([of_group(group) for group in x.reshape(-1, 32)]).reshape(x.shape)


def q4_0(x: np.ndarray) -> np.ndarray:
    """As `q8_0`."""

    def of_group(group: np.ndarray) -> list[float]:
        scale = max(group, key=abs) / F32(-8)
        codes = [min(15, int(value * (F32(1) / scale) + F32(8.5))) if scale else 8 for value in group]
        return [(code - 8) * float(np.float16(scale)) for code in codes]

    return np.array([of_group(group) for group in x.reshape(-1, 32)]).reshape(x.shape)


def hadamard(x: np.ndarray) -> np.ndarray:
    """[R, D] -> [R, D], for D a power of two."""
    size = x.shape[1]
    signs = np.array([[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)])
    return x.astype(float) @ signs / math.sqrt(size)


def qk_scores(query: np.ndarray, summaries: np.ndarray) -> np.ndarray:
    """query [L, H, D], summaries [N, L, G, D] -> [N]."""
    (layers, heads, _), kv_heads = query.shape, summaries.shape[2]
    cosines = np.empty((len(summaries), layers, heads))
    for chunk, layer, head in np.ndindex(cosines.shape):
        q, k = query[layer, head].astype(float), summaries[chunk, layer, head // (heads // kv_heads)].astype(float)
        cosines[chunk, layer, head] = q @ k / math.sqrt((q @ q) * (k @ k)) if q.any() and k.any() else 0.0
    return cosines.max(axis=2).mean(axis=1)


class Op(NamedTuple):
    answer: Callable[..., np.ndarray]
    axes: tuple[str, ...]  # of the output
    # The error allowed to arithmetic in each of PRECISIONS, as a share of the largest value in an output's row.
    shares: tuple[float, float, float]
    least: float = 0.0  # a row's largest value counts as at least this


PRECISIONS = ("f32", "f16", "bf16")
EXACT = (0.0, 0.0, 0.0)
OPS = {
    "attention": Op(attention, ("token", "head", "dim"), (5e-5, 5e-3, 3e-2), least=0.25),
    "set_rows": Op(set_rows, ("block", "head", "row", "dim"), EXACT),
    "q8_0": Op(q8_0, ("row", "dim"), EXACT),
    "q4_0": Op(q4_0, ("row", "dim"), EXACT),
    "hadamard": Op(hadamard, ("row", "dim"), (2e-6, 4e-3, 3e-2)),
    "qk_scores": Op(qk_scores, ("chunk",), (2e-6, 2e-3, 2e-2), least=1.0),
}
