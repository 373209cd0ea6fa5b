"""The caches that a forward pass gets while it verifies guesses. Only the accepted ones may stay in the real cache.

Which those are is known only afterwards. So each class records the calls that would change the real cache, and
`repeat_calls` replays them with the accepted tokens' rows alone.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from refimpl.cache.model_cache import ModelCache
from refimpl.cache_spec import LayerMemory, Paged, Shared, Sliding
from refimpl.decoding.speculation.token_tree import TokenTree
from refimpl.ops.types import Array
from refimpl.paging.pool import Pool


class Call(NamedTuple):
    method: Callable[..., object]  # of the ordinary cache
    layer: int
    per_token: tuple[Array, ...]
    weights: tuple[Array, ...] = ()


def repeat_calls(calls: list[Call], rows: slice | Array) -> None:
    for call in calls:
        call.method(call.layer, *(x[rows] for x in call.per_token), *call.weights)


class ChainCache:
    """The cache for a chain of guesses. Its rows go to their own slots, where rejected ones are hidden by position.

    Only recurrent state, which no mask can undo, has to be computed again.
    """

    def __init__(self, cache: ModelCache) -> None:
        self._cache = cache
        self.calls: list[Call] = []
        self.store, self.attend, self.leave_layer = cache.store, cache.attend, cache.leave_layer

    def show_batch(self, start: int, tree: TokenTree) -> None:
        self._cache.show_batch(start, tree.tokens)
        self.ids, self.positions = self._cache.ids, self._cache.positions

    def causal_conv(self, layer: int, x: Array, weight: Array) -> Array:
        self.calls.append(Call(self._cache.causal_conv, layer, (x,), (weight,)))
        return self._cache.causal_conv(layer, x, weight)

    def delta_rule(
        self, layer: int, q: Array, k: Array, v: Array, a: Array, b: Array, a_log: Array, dt_bias: Array
    ) -> Array:
        self.calls.append(Call(self._cache.delta_rule, layer, (q, k, v, a, b), (a_log, dt_bias)))
        return self._cache.delta_rule(layer, q, k, v, a, b, a_log, dt_bias)


class TreeCache:
    """The cache for a tree of guesses. Its nodes compete for the same positions, so they go to scratch rows."""

    def __init__(self, cache: ModelCache, layout: Sequence[LayerMemory], nodes: int) -> None:
        self._cache, self._ops = cache, cache.ops
        self.calls: list[Call] = []
        self._batch = cache.device.zeros((3 + nodes, nodes), np.int32)  # ids, positions, scratch slots, then paths
        self._kept = cache.device.zeros((nodes,), np.int32)
        self._scratch: dict[int, Pool] = {}
        for layer, memory in enumerate(layout):
            if isinstance(memory, Paged | Sliding):
                stored = cache.layers[layer].format
                self._scratch[layer] = Pool(
                    cache.device, blocks=1, layers=1, heads=memory.heads, chunk=nodes, kv=stored
                )
            elif isinstance(memory, Shared):
                self._scratch[layer] = self._scratch[memory.source]

    def show_batch(self, start: int, tree: TokenTree) -> None:
        for ring in self._cache.rings:
            ring.slide_to(start, start)  # the nodes read only what precedes the root from there
        count, paths = len(tree.tokens), tree.paths()
        batch = np.zeros(self._batch.shape, np.int32)
        batch[: 3 + count, :count] = [tree.tokens, start + (paths >= 0).sum(axis=1) - 1, np.arange(count), *paths]
        self._cache.device.write(self._batch, batch)
        self.ids, self.positions, self._slots = self._batch[:3, :count]
        self._paths = self._batch[3 : 3 + count, :count]

    def show_path(self, nodes: list[int]) -> Array:
        """Upload a path's nodes, always to the same buffer, so that one CUDA graph serves all paths of a length."""
        self._cache.device.write(path := self._kept[: len(nodes)], np.array(nodes, np.int32))
        return path

    def store(self, layer: int, k: Array, v: Array) -> None:
        self.calls.append(Call(self._cache.store, layer, (k, v)))
        k = self._ops.rotate(k, self._cache.layers[layer].format.rotation_before_encoding)
        self._ops.set_rows(self._scratch[layer].keys[0], k, self._slots, trusted=True)
        self._ops.set_rows(self._scratch[layer].values[0], v, self._slots, trusted=True)

    def attend(self, layer: int, q: Array) -> Array:
        self.calls.append(Call(self._cache.note_queries, layer, (q,)))
        rows, scratch = self._cache.layers[layer], self._scratch[layer]
        past, nodes = (rows.keys, rows.values, rows.listing.table), (scratch.keys[0], scratch.values[0], self._paths)
        q = self._ops.rotate(q, rows.format.key_rotation)
        absent = self._cache.attend_absent(layer, q, self.positions)
        mixed = self._ops.tree_attend(q, *past, *nodes, self.positions, rows.scale, rows.window, absent)
        if absent:
            self._cache.measure_shares(layer, q, absent)
        return self._ops.rotate(mixed, rows.format.value_rotation, inverse=True)

    def causal_conv(self, layer: int, x: Array, weight: Array) -> Array:
        self.calls.append(Call(self._cache.causal_conv, layer, (x,), (weight,)))
        return self._ops.tree_conv(x, weight, self._cache.recurrent.now[layer].history, self._paths)

    def delta_rule(
        self, layer: int, q: Array, k: Array, v: Array, a: Array, b: Array, a_log: Array, dt_bias: Array
    ) -> Array:
        self.calls.append(Call(self._cache.delta_rule, layer, (q, k, v, a, b), (a_log, dt_bias)))
        state = self._cache.recurrent.now[layer].memory
        return self._ops.tree_delta_rule(q, k, v, a, b, a_log, dt_bias, state, self._paths)

    def leave_layer(self, layer: int, hidden: Array) -> None:
        if layer in self._cache.taps.layers:
            self.calls.append(Call(self._cache.leave_layer, layer, (hidden,)))
