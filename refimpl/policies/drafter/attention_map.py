"""The attention weights of a sequence's latest queries over all its keys, resident or not."""

from collections.abc import Iterator

import numpy as np

from refimpl.paging.pool import by_layer
from refimpl.policies.plain import decoded, positions_in, turned
from refimpl.sequence import Sequence


def attention_map(sequence: Sequence, recent: int, rope: bool) -> Iterator[np.ndarray]:
    """For each paged layer, the causal softmax of its last `recent` queries over every key: [H, W, S]."""
    length = len(sequence.tokens)
    unseen = np.arange(length) > np.arange(length - recent, length)[:, None]  # [W, S]
    for batches in _logits(sequence, recent, rope):
        logits = np.concatenate(batches, axis=-1)[..., :length]  # the newest chunk's other rows hold anything
        logits[:, unseen] = -np.inf
        weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
        yield weights / weights.sum(axis=-1, keepdims=True)


def _logits(sequence: Sequence, recent: int, rope: bool) -> list[list[np.ndarray]]:
    """scale * q k, per layer and per group of chunks: [H, W, keys]. They grow with the text, so they go to the host."""
    device, paged, length = sequence.device, sequence.cache.paged, len(sequence.tokens)
    heads, queries = paged.heads, list(sequence.latest_queries(recent))
    turns = sequence.cache.frequencies[:, None]  # for one layer at a time
    if not rope:
        queries = [
            turned(device, own, q, -np.arange(length - recent, length)) for own, q in zip(turns, queries, strict=True)
        ]
    grouped = [q.swapaxes(0, 1).copy().reshape(heads.kv_heads, -1, heads.size) for q in queries]  # [G, H / G * W, D]

    layers: list[list[np.ndarray]] = [[] for _ in queries]
    for chunks, _, stored in sequence.cache.staging.keys_of(list(range(sequence.table.chunks))):
        positions = positions_in(chunks, sequence.settings.chunk)
        for batches, q, own, rows in zip(layers, grouped, turns, by_layer(stored, len(layers)), strict=True):
            k = decoded(device, rows) if rope else turned(device, own, decoded(device, rows), -positions)
            products = [device.ops.linear(q[head], k[:, head].copy()) for head in range(heads.kv_heads)]
            logits = np.concatenate([device.download(product) for product in products]) * np.float32(heads.scale)
            batches.append(logits.reshape(heads.query_heads, recent, -1))
    return layers
