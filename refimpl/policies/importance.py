"""How much each token of a text matters to its ending, in a drafter's eyes."""

import numpy as np

from refimpl.errors import KVFlashError
from refimpl.models.model import Model
from refimpl.models.tokenizer import Tokenizer
from refimpl.policies.bridge import translate
from refimpl.policies.plain import decoded, positions_in, without_rope
from refimpl.policies.reader import QUERIES, Reader
from refimpl.sequence import Sequence

SMOOTHING = 13  # tokens: attention lands on a word, and the phrase around it is what is needed


def checked_drafter(drafter: object) -> Model:
    if not isinstance(drafter, Model):
        raise KVFlashError(f"a drafter is a model from load_model, not {drafter!r}")
    return drafter


def chunk_importance(
    reader: Reader, ids: list[int], tokenizer: Tokenizer | None, vocab_size: int, chunk: int
) -> np.ndarray:
    """For a target's ids, the mean importance of the drafter's tokens in each chunk: [N]. NaN if it has none."""
    chunks = -(-len(ids) // chunk)
    own_ids, owners = translate(ids, tokenizer, vocab_size, reader.sequence.model, chunk)
    if not own_ids:
        return np.full(chunks, np.nan)
    reader.read(own_ids)
    totals = np.bincount(owners, token_importance(reader.sequence), minlength=chunks)
    counts = np.bincount(owners, minlength=chunks)
    return np.divide(totals, counts, out=np.full(chunks, np.nan), where=counts > 0)


def token_importance(sequence: Sequence) -> np.ndarray:
    """The most attention that any head pays to each token, averaged over the last queries and smoothed: [S]."""
    layers = _logits_without_rope(sequence)
    recent, length = layers[0][0].shape[1], len(sequence.tokens)
    unseen = np.arange(length) > np.arange(length - recent, length)[:, None]  # [W, S]
    strongest = np.zeros((recent, length), np.float32)
    for batches in layers:
        logits = np.concatenate(batches, axis=-1)[..., :length]  # the head chunk's other rows hold anything
        logits[:, unseen] = -np.inf
        weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
        strongest = np.maximum(strongest, (weights / weights.sum(axis=-1, keepdims=True)).max(axis=0))

    smooth = _moving_mean(strongest.mean(axis=0, dtype=np.float64))
    return (smooth - smooth.mean()) / max(smooth.std(), 1e-12)


def _logits_without_rope(sequence: Sequence) -> list[list[np.ndarray]]:
    """scale * q k for the last queries and every key, on the host: per layer, per batch of chunks, [H, W, keys]."""
    device, paged, length = sequence.device, sequence.cache.paged, len(sequence.tokens)
    heads, recent = paged.heads, min(QUERIES, sequence.settings.lookahead, length)
    queries = without_rope(device, paged, list(sequence.latest_queries(recent)), np.arange(length - recent, length))
    grouped = [q.swapaxes(0, 1).copy().reshape(heads.kv_heads, -1, heads.size) for q in queries]  # [G, H / G * W, D]

    layers: list[list[np.ndarray]] = [[] for _ in queries]
    for chunks, stored in sequence.pager.stage_keys(list(range(sequence.table.chunks))):
        positions = positions_in(chunks, sequence.settings.chunk)
        for batches, q, rows in zip(layers, grouped, stored, strict=True):
            (k,) = without_rope(device, paged, [decoded(device, rows)], positions)
            products = [device.ops.linear(q[head], k[:, head].copy()) for head in range(heads.kv_heads)]
            logits = np.concatenate([device.download(product) for product in products]) * np.float32(heads.scale)
            batches.append(logits.reshape(heads.query_heads, recent, -1))
    return layers


def _moving_mean(x: np.ndarray) -> np.ndarray:
    """Centred, and over fewer values at the two ends. [S] -> [S]."""
    window, centred = np.ones(SMOOTHING), slice(SMOOTHING // 2, SMOOTHING // 2 + len(x))
    return np.convolve(x, window)[centred] / np.convolve(np.ones(len(x)), window)[centred]
