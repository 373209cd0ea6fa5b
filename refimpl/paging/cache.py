"""Everything that a model remembers of one text, behind the few calls that a forward pass makes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from refimpl.device import Device
from refimpl.errors import KVFlashError
from refimpl.layout import LayerMemory, Paged, Recurrent, Shared, Sliding
from refimpl.ops.formats import FORMATS
from refimpl.ops.types import Array, Rows
from refimpl.paging.pager import Pager
from refimpl.paging.pool import DeviceTable
from refimpl.paging.recent import NO_TAPS, Recent, Taps, recent_rows
from refimpl.paging.recurrent import RecurrentState
from refimpl.paging.ring import Ring
from refimpl.paging.settings import Settings
from refimpl.paging.staging import Staging

Watcher = Callable[[int, Array], None]  # called with a layer's number and its output [T, E]


class LayerRows(NamedTuple):
    """An attention layer's part of the pool or of a ring: all that `set_rows` and `attend` need."""

    keys: Rows
    values: Rows
    slots: Array  # of the current batch; only the first T count
    listing: DeviceTable
    scale: float
    window: int | None = None
    noted_as: int | None = None  # a paged layer's number among the recent queries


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
        self.staging = Staging(self.pager, self.paged.heads)
        query_shape = self.paged.heads.query_heads, self.paged.heads.size
        self.queries = Recent(device, len(paged), query_shape, recent_rows(settings.lookahead, settings))
        self.features = Recent(device, len(taps.layers), taps.row_shape, recent_rows(taps.positions, settings))
        self.rings = [Ring(device, layout.count(memory), memory, settings) for memory in sliding]
        self.recurrent = RecurrentState(device, {i: m for i, m in enumerate(layout) if isinstance(m, Recurrent)})

        # What changes from batch to batch is in one buffer: one copy fills it, and a CUDA graph can reread it.
        self._batch = device.zeros((5 + len(self.rings), settings.width), np.int32)
        self._ids, self._positions, pool_slots, self._query_slots, self._feature_slots, *ring_slots = self._batch

        self.layers: dict[int, LayerRows] = {}
        pool, scale = self.pager.pool, self.paged.heads.scale
        for number, (layer, keys, values) in enumerate(zip(paged, pool.keys, pool.values, strict=True)):
            self.layers[layer] = LayerRows(keys, values, pool_slots, self.pager.resident, scale, noted_as=number)
        for memory, ring, slots in zip(sliding, self.rings, ring_slots, strict=True):
            users = [layer for layer, other in enumerate(layout) if other == memory]
            for layer, keys, values in zip(users, ring.pool.keys, ring.pool.values, strict=True):
                self.layers[layer] = LayerRows(keys, values, slots, ring.in_window, memory.heads.scale, memory.window)
        for layer, shared in enumerate(layout):
            if isinstance(shared, Shared):
                self.layers[layer] = self.layers[shared.source]._replace(noted_as=None)

    def begin_batch(self, ids: Sequence[int]) -> None:
        """Find slots for the next tokens. Each chunk that opens may evict another. `pager.end_batch` must follow."""
        self.pager.begin_batch(len(ids))
        self.show_batch(self.pager.table.length - len(ids), ids)

    def show_batch(self, start: int, ids: Sequence[int]) -> None:
        """Tell the device the ids, positions and slots of a batch."""
        count = len(ids)
        positions = start + np.arange(count)
        slots = [self.pager.slots(positions), self.queries.slots(positions), self.features.slots(positions)]
        for ring in self.rings:
            ring.slide_to(start, start + count - 1)
            slots.append(ring.slots(positions))
        batch = np.zeros(self._batch.shape, np.int32)
        batch[:, :count] = [ids, positions, *slots]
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
        if (number := self.layers[layer].noted_as) is not None:
            self.queries.write(number, q, self._query_slots)

    # What a forward pass calls.

    def store(self, layer: int, k: Array, v: Array) -> None:
        rows = self.layers[layer]
        self.ops.set_rows(rows.keys, self.spread(layer, k), rows.slots[: len(k)], trusted=True)
        self.ops.set_rows(rows.values, v, rows.slots[: len(v)], trusted=True)

    def attend(self, layer: int, q: Array) -> Array:
        self.note_queries(layer, q)
        rows, q = self.layers[layer], self.spread(layer, q)
        return self.ops.attend(q, rows.keys, rows.values, rows.listing.table, self.positions, rows.scale, rows.window)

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
        for number, tapped in enumerate(self.taps.layers):
            if tapped == layer:
                self.features.write(number, hidden, self._feature_slots)
