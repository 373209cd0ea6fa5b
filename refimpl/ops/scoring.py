"""The arithmetic of the `qk` and `scan` policies. Each chunk's result depends on that chunk alone."""

import numpy as np

from refimpl.ops.formats.kv import FORMATS
from refimpl.ops.rope import rope
from refimpl.ops.rotation import rotate
from refimpl.ops.types import Rows


def key_means(keys: Rows) -> np.ndarray:
    """The mean key of each of N whole chunks, with its format's rotation undone -> [N, G, D]."""
    stored = FORMATS[keys.format]
    means = stored.decode(keys.codes, keys.scales).mean(axis=2)
    for mean in means:  # singly, as the bits of a matrix product depend on its size
        mean[:] = rotate(mean, stored.key_rotation, inverse=True)
    return means


def qk_scores(query: np.ndarray, summaries: np.ndarray) -> np.ndarray:
    """Each chunk's `qk` score: the best cosine between a query head and its KV head's mean key, averaged over layers.

    query [L, H, D], summaries [N, L, G, D] -> [N]. A vector of zeros has a cosine of 0.
    """
    _, layers, kv_heads, size = summaries.shape
    grouped = _direction(query).reshape(layers, kv_heads, -1, size)
    cosines = np.einsum("lghd,nlgd->nlgh", grouped, _direction(summaries))
    return cosines.max(axis=(2, 3)).mean(axis=1)


def _direction(x: np.ndarray) -> np.ndarray:
    return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), np.float32(1e-12))


def scan_chunks(q: np.ndarray, keys: Rows, starts: np.ndarray, frequencies: np.ndarray, scale: float) -> np.ndarray:
    """How strongly each query would attend to each chunk, were that chunk at the start of the text.

    q [W, H, D], the keys of N whole chunks, their first positions [N], RoPE's frequencies [P] -> [N, W, H]:
    the log of the sum of exp(scale * q k) over a chunk's keys, with RoPE rotated back by the chunk's start.
    """
    stored, (chunks, kv_heads, chunk, _), (recent, heads, size) = FORMATS[keys.format], keys.codes.shape, q.shape
    grouped = (q * np.float32(scale)).swapaxes(0, 1).reshape(kv_heads, -1, size)  # [G, H / G * W, D]
    grouped = np.ascontiguousarray(grouped.swapaxes(1, 2))
    # The format's rotation and RoPE are both linear, so applying them to the identity gives one matrix for both.
    untransform = rotate(np.eye(size, dtype=np.float32), stored.key_rotation, inverse=True)

    log_mass = np.empty((chunks, heads, recent), np.float32)
    scores = np.empty((chunk, kv_heads, grouped.shape[2]), np.float32)  # keys first: NumPy is quickest over that axis
    for index in range(chunks):
        turn_back = rope(untransform[None], -starts[index : index + 1], frequencies)[0]
        k = stored.decode(keys.codes[index], keys.scales[index]).reshape(-1, size) @ turn_back
        np.matmul(k.reshape(kv_heads, chunk, size), grouped, out=scores.swapaxes(0, 1))
        log_mass[index] = _log_sum_exp(scores, axis=0).reshape(heads, recent)
    return log_mass.swapaxes(1, 2)


def scan_totals(log_mass: np.ndarray, log_totals: np.ndarray) -> np.ndarray:
    """Add N chunks' masses [N, W, H] to each query head's total so far [W, H] -> [W, H]. All are logs."""
    return _log_sum_exp(np.concatenate([log_totals[None], log_mass]), axis=0)


def scan_votes(log_mass: np.ndarray, log_totals: np.ndarray, power: float) -> np.ndarray:
    """Each chunk's vote: the mean over query heads of (its share of the total) ** power. [N, W, H], [W, H] -> [N].

    All are logs, as such powers are too small for float32.
    """
    votes = (np.float32(power) * (log_mass - log_totals)).reshape(len(log_mass), -1)
    return _log_sum_exp(votes, axis=1) - np.log(np.float32(log_totals.size))


def _log_sum_exp(x: np.ndarray, axis: int) -> np.ndarray:
    """log(sum(exp(x))) along an axis, without overflow. It overwrites x."""
    top = x.max(axis=axis, keepdims=True)
    x -= top
    return top.squeeze(axis) + np.log(np.exp(x, out=x).sum(axis=axis))
