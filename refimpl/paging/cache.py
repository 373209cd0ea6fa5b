"""Everything that a model remembers of one text, behind the few calls that a forward pass makes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from refimpl.device import Device
from refimpl.errors import KVFlashError
from refimpl.layout import LayerMemory, Paged, Recurrent, Shared, Sliding
from refimpl.ops.formats import FORMATS
from refimpl.ops.types import Array, BlockTable, Rows
from refimpl.paging.pager import Pager
from refimpl.paging.recent import NO_TAPS, Recent, Taps, recent_rows
from refimpl.paging.recurrent import RecurrentState
from refimpl.paging.ring import Ring
from refimpl.paging.settings import Settings

Watcher = Callable[[int, Array], None]  # called with a layer's number and its output [T, E]


class LayerRows(NamedTuple):
    """An attention layer's part of the pool or of a ring: all that `set_rows` and `attend` need."""

    keys: Rows
    values: Rows
    slots: Array  # of the current batch; only the first T count
    table: BlockTable
    scale: float
    window: int | None = None
    queries: Rows | None = None  # where a paged layer's queries are noted


def paged_layers(layout: Sequence[LayerMemory]) -> tuple[list[int], Paged]:
    """The numbers of the layers that are paged, and the geometry that they share."""
    layers = {index: memory for index, memory in enumerate(layout) if isinstance(memory, Paged)}
    if not layers:
        raise KVFlashError("this model has no full-attention layer, so there is nothing to page")
    if len(set(layers.values())) > 1:
        raise KVFlashError("this model's full-attention layers differ in heads or RoPE, and one pool needs them alike")
    return list(layers), next(iter(layers.values()))


class ModelCache:
    """The `Cache` of `refimpl.layout`. All its device memory is taken here, once."""

    def __init__(
        self,
        device: Device,
        layout: Sequence[LayerMemory],
        settings: Settings,
        watcher: Watcher | None = None,
        taps: Taps = NO_TAPS,
    ) -> None:
        self.device, self.ops, self._watcher, self.taps = device, device.ops, watcher, taps
        paged, self.paged = paged_layers(layout)
        sliding = dict.fromkeys(memory for memory in layout if isinstance(memory, Sliding))
        self.pager = Pager(device, len(paged), self.paged.heads, settings)
        query_shape = self.paged.heads.query_heads, self.paged.heads.size
        self.queries = Recent(device, len(paged), query_shape, recent_rows(settings.lookahead, settings))
        self.features = Recent(device, len(taps.layers), taps.row_shape, recent_rows(taps.positions, settings))
        self.rings = [Ring(device, layout.count(memory), memory, settings) for memory in sliding]
        self.recurrent = RecurrentState(device, {i: m for i, m in enumerate(layout) if isinstance(m, Recurrent)})

        # What changes from batch to batch is in one buffer: one copy fills it, and a CUDA graph can reread it.
        self._batch = device.zeros((5 + len(self.rings), settings.chunk), np.int32)
        self._ids, self._positions, pool_slots, self._query_slots, self._feature_slots, *ring_slots = self._batch

        self.layers: dict[int, LayerRows] = {}
        pool, table, scale = self.pager.pool, self.pager.resident.table, self.paged.heads.scale
        for layer, keys, values, queries in zip(paged, pool.keys, pool.values, self.queries.rows, strict=True):
            self.layers[layer] = LayerRows(keys, values, pool_slots, table, scale, queries=queries)
        for memory, ring, slots in zip(sliding, self.rings, ring_slots, strict=True):
            users = [layer for layer, other in enumerate(layout) if other == memory]
            table, scale = ring.in_window.table, memory.heads.scale
            for layer, keys, values in zip(users, ring.pool.keys, ring.pool.values, strict=True):
                self.layers[layer] = LayerRows(keys, values, slots, table, scale, memory.window)
        for layer, shared in enumerate(layout):
            if isinstance(shared, Shared):
                self.layers[layer] = self.layers[shared.source]._replace(queries=None)

    def begin_batch(self, ids: Sequence[int]) -> None:
        """Find slots for the next tokens, which lie in one chunk. If that chunk opens, another may be evicted."""
        self.pager.append(len(ids))
        self.show_batch(self.pager.table.length - len(ids), ids)

    def show_batch(self, start: int, ids: Sequence[int]) -> None:
        """Tell the device the ids, positions and slots of a batch in the head chunk."""
        count = len(ids)
        positions = start + np.arange(count)
        slots = [self.pager.table.slot(start) + np.arange(count)]
        slots += [self.queries.slots(positions), self.features.slots(positions)]
        for ring in self.rings:
            ring.slide_to(start)
            slots.append(ring.slots(positions))
        batch = np.zeros(self._batch.shape, np.int32)
        batch[:, :count] = np.stack([ids, positions, *slots])
        self.device.write(self._batch, batch)
        self.ids, self.positions = self._ids[:count], self._positions[:count]

    def reset(self) -> None:
        self.pager.reset()
        for buffer in self.fixed_buffers().values():
            buffer.fill(0)

    def fixed_buffers(self) -> dict[str, Array]:
        """What is remembered outside the pool, by name. None of it grows with the text."""
        buffers = {"queries": self.queries.buffer, "recurrent": self.recurrent.buffer}
        buffers |= {f"ring.{index}": ring.pool.memory for index, ring in enumerate(self.rings)}
        return buffers | ({"features": self.features.buffer} if self.taps.layers else {})

    def spread(self, layer: int, x: Array) -> Array:
        """Keys to be quantised go through the Hadamard transform, and so must the queries that meet them."""
        return self.ops.hadamard(x) if FORMATS[self.layers[layer].keys.format].quantised else x

    def note_queries(self, layer: int, q: Array) -> None:
        if (queries := self.layers[layer].queries) is not None:
            self.ops.set_rows(queries, q, self._query_slots[: len(q)])

    # What a forward pass calls.

    def store(self, layer: int, k: Array, v: Array) -> None:
        rows = self.layers[layer]
        self.ops.set_rows(rows.keys, self.spread(layer, k), rows.slots[: len(k)])
        self.ops.set_rows(rows.values, v, rows.slots[: len(v)])

    def attend(self, layer: int, q: Array) -> Array:
        self.note_queries(layer, q)
        rows, q = self.layers[layer], self.spread(layer, q)
        return self.ops.attend(q, rows.keys, rows.values, rows.table, self.positions, rows.scale, rows.window)

    def causal_conv(self, layer: int, x: Array, weight: Array) -> Array:
        return self.ops.causal_conv(x, weight, self.recurrent.now[layer].history, self.recurrent.next[layer].history)

    def delta_rule(
        self, layer: int, q: Array, k: Array, v: Array, a: Array, b: Array, a_log: Array, dt_bias: Array
    ) -> Array:
        now, following = self.recurrent.now[layer], self.recurrent.next[layer]
        return self.ops.delta_rule(q, k, v, a, b, a_log, dt_bias, now.memory, following.memory)

    def leave_layer(self, layer: int, hidden: Array) -> None:
        if self._watcher is not None:
            self._watcher(layer, hidden)
        for tapped, rows in zip(self.taps.layers, self.features.rows, strict=True):
            if tapped == layer:
                self.ops.set_rows(rows, hidden.reshape(-1, *self.taps.row_shape), self._feature_slots[: len(hidden)])
