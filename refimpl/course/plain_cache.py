"""A cache with no pool and no paging, on which the lessons about models run the real forward passes.

The three functions at the top are ops in the form in which the exercises ask for them, so a learner's can replace them.
"""

from collections import defaultdict
from typing import Any

import numpy as np

from refimpl import ops
from refimpl.cache_spec import LayerMemory, Paged, Shared, Sliding
from refimpl.models.model import Model
from refimpl.ops.types import Array


def attention(q: np.ndarray, keys: np.ndarray, values: np.ndarray, scale: float) -> np.ndarray:
    """One token's queries [H, D] read keys and values [S, G, D] -> [H, D]."""
    keys, values = (x.astype(np.float64).repeat(len(q) // x.shape[1], axis=1) for x in (keys, values))  # [S, H, D]
    scores = scale * np.einsum("hd,shd->hs", q, keys)
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return np.einsum("hs,shd->hd", weights / weights.sum(axis=1, keepdims=True), values).astype(np.float32)


def rows_to_read(layout: list[LayerMemory], layer: int, position: int) -> tuple[int, range]:
    """Which layer's keys and values a query reads, and at which positions."""
    memory = layout[layer]
    if isinstance(memory, Shared):
        return rows_to_read(layout, memory.source, position)
    first = max(position + 1 - memory.window, 0) if isinstance(memory, Sliding) else 0
    return layer, range(first, position + 1)


def delta_rule(*inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`ops.delta_rule`, returning the new state beside the output."""
    q, k, v, a, b, a_log, dt_bias, state = inputs
    new_state = np.empty_like(state)
    return ops.delta_rule(q, k, v, a, b, a_log, dt_bias, state, new_state), new_state


class PlainCache:
    """The simplest cache that a forward pass can be given. It takes one token at a time, and keeps lists."""

    def __init__(self, model: Model) -> None:
        self.model, self.position = model, 0
        self.layout: list[Any] = model.layout
        self.keys: dict[int, list[np.ndarray]] = defaultdict(list)  # by layer, then by position: [G, D]
        self.values: dict[int, list[np.ndarray]] = defaultdict(list)
        self.histories: dict[int, np.ndarray] = {}  # by DeltaNet layer: the convolution's last inputs
        self.states: dict[int, np.ndarray] = {}  # and its memory
        self.outputs: dict[int, list[np.ndarray]] = defaultdict(list)  # of each layer, for comparisons: [E]

    def run(self, token: int) -> np.ndarray:
        """Send the next token through the model -> logits [V]."""
        self.positions = np.array([self.position], np.int32)
        hidden = self.model.forward(np.array([token], np.int32), self)
        self.position += 1
        return self.model.logits(hidden)[0]

    def store(self, layer: int, k: np.ndarray, v: np.ndarray) -> None:
        self.keys[layer].append(k[0])
        self.values[layer].append(v[0])

    def attend(self, layer: int, q: np.ndarray) -> np.ndarray:
        owner, positions = self.visible(layer)
        keys, values = (np.array([rows[owner][p] for p in positions]) for rows in (self.keys, self.values))
        return np.asarray(attention(q[0], keys, values, self.layout[owner].heads.scale), np.float32)[None]

    def visible(self, layer: int) -> tuple[int, Any]:
        return rows_to_read(self.layout, layer, self.position)

    def causal_conv(self, layer: int, x: np.ndarray, weight: np.ndarray) -> np.ndarray:
        history = self.histories.setdefault(layer, np.zeros((weight.shape[1] - 1, x.shape[1]), np.float32))
        return ops.causal_conv(x, weight, history.copy(), new_history=history)

    def delta_rule(
        self, layer: int, q: Array, k: Array, v: Array, a: Array, b: Array, a_log: Array, dt_bias: Array
    ) -> np.ndarray:
        sizes = self.layout[layer]
        empty = np.zeros((sizes.value_heads, sizes.key_size, sizes.value_size), np.float32)
        out, self.states[layer] = delta_rule(q, k, v, a, b, a_log, dt_bias, self.states.get(layer, empty))
        return np.asarray(out, np.float32)

    def leave_layer(self, layer: int, hidden: np.ndarray) -> None:
        self.outputs[layer].append(hidden[0])


def masked_logits(model: Model, tokens: list[int], resident: list[list[int]], chunk: int) -> np.ndarray:
    """What a pool should give, worked out with no pool -> [T, V].

    `resident[t]` lists the chunks that token t may see. Full attention is masked to those, and nothing else changes.
    """

    class MaskedCache(PlainCache):
        def visible(self, layer: int) -> tuple[int, list[int]]:
            owner, positions = super().visible(layer)
            if isinstance(self.layout[owner], Paged):
                positions = [position for position in positions if position // chunk in resident[self.position]]
            return owner, positions

    cache = MaskedCache(model)
    return np.array([cache.run(token) for token in tokens])
