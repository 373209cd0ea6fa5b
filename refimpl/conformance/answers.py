"""Each checked op as its definition reads, one element at a time, in float64. Nothing here uses `refimpl.ops`."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

F32 = np.float32
TQ3_SIGNS = 0x9AC05627929A1F42DDDC6325950A4F92, 0x097735683BF146FC5EACA5ED46A6A57D  # the top bit first; 1 is minus
TQ3_CENTROIDS = [-0.190685, -0.117832, -0.065717, -0.021460, 0.021460, 0.065717, 0.117832, 0.190685]
TQ3_THRESHOLDS = [-0.154259, -0.091775, -0.043589, 0.0, 0.043589, 0.091775, 0.154259]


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
    for token, position in enumerate(positions):
        distance = position - (starts[:, None] + np.arange(chunk))  # [N, C]
        entry, row = np.nonzero((distance >= 0) & (distance < (window or math.inf)))
        k, v = (stored[blocks[entry], :, row].astype(float) for stored in (keys, values))  # [seen, G, D]
        for head in range(q.shape[1]):
            kv_head = head // (q.shape[1] // kv_heads)
            scores = scale * (k[:, kv_head] @ q[token, head])
            weights = np.exp(scores - scores.max())
            out[token, head] = weights @ v[:, kv_head] / weights.sum()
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


def tq3_0(x: np.ndarray) -> np.ndarray:
    """As `q8_0`, but the answer is still rotated. In float32 it is the same for the rows that `tq3_0_is_clear`."""
    _, centroids, scales = _tq3_0_steps(x)
    return (centroids.astype(F32) * scales.astype(np.float16)).astype(float).reshape(x.shape)


def tq3_0_is_clear(x: np.ndarray) -> np.ndarray:
    """[R, D] -> bool [R]: is a row so far from every threshold, and its scales from a tie, that no rounding matters?"""
    units, _, scales = _tq3_0_steps(x)
    near = (np.abs(units[..., None] - TQ3_THRESHOLDS) < 2e-6).any(axis=(1, 2)) & units.any(axis=1)
    near |= np.not_equal(*((scales[:, 0] * factor).astype(np.float16) for factor in (1 - 1e-5, 1 + 1e-5)))
    return ~near.reshape(len(x), -1).any(axis=1)


def _tq3_0_steps(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each group of 128 at length 1 and rotated [N, 128], its centroids [N, 128], and its scale [N, 1]."""
    before, after = (np.array([(-1) ** int(bit) for bit in f"{signs:0128b}"]) for signs in TQ3_SIGNS)
    groups = x.astype(float).reshape(-1, 128)
    lengths = np.linalg.norm(groups, axis=1, keepdims=True)
    units = after * hadamard(before * groups) / np.where(lengths > 1e-10, lengths, np.inf)
    centroids = np.take(TQ3_CENTROIDS, np.searchsorted(TQ3_THRESHOLDS, units, side="right"))
    return units, centroids, lengths / np.linalg.norm(centroids, axis=1, keepdims=True)


def hadamard(x: np.ndarray) -> np.ndarray:
    """[R, D] -> [R, D], for D a power of two."""
    return x.astype(float) @ _sylvester(x.shape[1]) / math.sqrt(x.shape[1])


@cache
def _sylvester(size: int) -> np.ndarray:
    return np.array([[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)])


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
    near_miss: str = ""  # a likely cause of an error that is only a little too large


PRECISIONS = ("f32", "f16", "bf16")
EXACT = (0.0, 0.0, 0.0)
NARROW_SUMS = "at every precision, the scores and the running sum of V need float32"
OPS = {
    "attention": Op(attention, ("token", "head", "dim"), (5e-5, 5e-3, 3e-2), least=0.25, near_miss=NARROW_SUMS),
    "set_rows": Op(set_rows, ("block", "head", "row", "dim"), EXACT),
    "q8_0": Op(q8_0, ("row", "dim"), EXACT),
    "q4_0": Op(q4_0, ("row", "dim"), EXACT),
    "tq3_0": Op(tq3_0, ("row", "dim"), EXACT),
    "hadamard": Op(hadamard, ("row", "dim"), (2e-6, 4e-3, 3e-2)),
    "qk_scores": Op(qk_scores, ("chunk",), (2e-6, 2e-3, 2e-2), least=1.0),
}
