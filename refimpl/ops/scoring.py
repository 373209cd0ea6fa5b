"""The arithmetic of the `qk` and `scan` policies. Each chunk's result depends on that chunk alone."""

import numpy as np

from refimpl.ops.formats import FORMATS
from refimpl.ops.hadamard import hadamard
from refimpl.ops.rope import rope
from refimpl.ops.types import Rows


def _plain_keys(keys: Rows) -> np.ndarray:
    """Stored keys as the model made them, after RoPE: float32 [N, G, C, D]."""
    stored = FORMATS[keys.format]
    k = stored.decode(keys.codes, keys.scales)
    return hadamard(k) if stored.quantised else k


def key_means(keys: Rows) -> np.ndarray:
    """The mean key of each of N whole chunks, with the Hadamard transform undone -> [N, G, D]."""
    return _plain_keys(keys).mean(axis=2)


def qk_scores(query: np.ndarray, summaries: np.ndarray) -> np.ndarray:
    """The mean over layers of the best cosine between a query head and its KV head's summary.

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
    the log of the sum of exp(scale * q k) over a chunk's keys, each turned back by the chunk's start.
    """
    k = _plain_keys(keys)
    chunks, kv_heads, chunk, size = k.shape
    k = rope(k.reshape(chunks, -1, size), -starts, frequencies).reshape(k.shape)

    grouped = (q * np.float32(scale)).swapaxes(0, 1).reshape(kv_heads, -1, size)  # [G, H / G * W, D]
    scores = k @ np.ascontiguousarray(grouped.swapaxes(1, 2))  # [N, G, C, H / G * W]
    top = scores.max(axis=2, keepdims=True)
    scores -= top
    log_mass = top[:, :, 0] + np.log(np.ones(chunk, np.float32) @ np.exp(scores, out=scores))
    return log_mass.reshape(chunks, -1, len(q)).swapaxes(1, 2)
