"""Everything that a model remembers of one text, behind the few calls that a forward pass makes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from refimpl.cache.recent import NO_TAPS, Recent, Taps, recent_rows, stale_rows
from refimpl.cache.recurrent import RecurrentState
from refimpl.cache.ring import Ring
from refimpl.cache.shares import ShareMeter
from refimpl.cache_spec import LayerMemory, Paged, Recurrent, Shared, Sliding
from refimpl.device import Device
from refimpl.ops.formats.kv import FORMATS, KVFormat
from refimpl.ops.types import Array, Attended, Rows
from refimpl.paging.pager import Pager
from refimpl.paging.pool import DeviceTable
from refimpl.paging.settings import Settings
from refimpl.paging.staging import Staging
from refimpl.paging.streaming import Streamer, piece_chunks
from refimpl.paging.wide_batch import WideBatch
from refimpl.support.errors import KVFlashError

Watcher = Callable[[int, Array], None]  # called with a layer's number and its output [T, E]


class LayerRows(NamedTuple):
    """An attention layer's part of the pool or of a ring: all that `set_rows` and `attend` need."""

    keys: Rows
    values: Rows
    slots: Array  # where the current batch's rows go; only the first T entries are used
    listing: DeviceTable
    scale: float
    window: int | None = None
    query_index: int | None = None  # which of the recent queries' rings a paged layer writes

    @property
    def format(self) -> KVFormat:
        return FORMATS[self.keys.format]


def paged_layers(layout: Sequence[LayerMemory]) -> tuple[list[int], Paged]:
    """The numbers of the layers that are paged, and the geometry that they share."""
    layers = {index: memory for index, memory in enumerate(layout) if isinstance(memory, Paged)}
    if not layers:
        raise KVFlashError("this model has no full-attention layer, so there is nothing to page")
    if len({(memory.heads, len(memory.frequencies)) for memory in layers.values()}) > 1:
        raise KVFlashError("this model's full-attention layers differ in their heads, and one pool needs them alike")
    return list(layers), next(iter(layers.values()))


class ModelCache:
    """The cache that a forward pass is handed: pool, rings and recurrent state. All its memory is taken here, once."""

    def __init__(
        self,
        device: Device,
        layout: Sequence[LayerMemory],
        settings: Settings,
        watcher: Watcher | None = None,
        taps: Taps = NO_TAPS,
    ) -> None:
        self.device, self.ops, self.watcher, self.taps = device, device.ops, watcher, taps
        paged, self.paged = paged_layers(layout)
        frequencies = [memory.frequencies for memory in layout if isinstance(memory, Paged)]
        self.frequencies = np.array(frequencies, np.float32)  # [L, P]
        sliding = dict.fromkeys(memory for memory in layout if isinstance(memory, Sliding))
        self.pager = Pager(device, len(paged), self.paged.heads, settings)
        self._wide_batch: WideBatch | None = None  # while one runs
        self.staging = Staging(self.pager, self.paged.heads)
        query_shape = self.paged.heads.query_heads, self.paged.heads.size
        self.queries = Recent(device, len(paged), query_shape, recent_rows(settings.recent, settings))
        self.features = Recent(device, len(taps.layers), taps.row_shape, recent_rows(taps.positions, settings))
        self.rings = [Ring(device, layout.count(memory), memory, settings) for memory in sliding]
        self.recurrent = RecurrentState(device, {i: m for i, m in enumerate(layout) if isinstance(m, Recurrent)})

        # What changes from batch to batch is in one buffer: one copy fills it, and a CUDA graph can reread it.
        self._batch = device.zeros((5 + len(self.rings), settings.batch_positions), np.int32)
        self._ids, self._positions, pool_slots, self._query_slots, self._feature_slots, *ring_slots = self._batch

        self.layers: dict[int, LayerRows] = {}
        pool, scale = self.pager.pool, self.paged.heads.scale
        for number, (layer, keys, values) in enumerate(zip(paged, pool.keys, pool.values, strict=True)):
            self.layers[layer] = LayerRows(keys, values, pool_slots, self.pager.resident, scale, query_index=number)
        for memory, ring, slots in zip(sliding, self.rings, ring_slots, strict=True):
            users = [layer for layer, other in enumerate(layout) if other == memory]
            for layer, keys, values in zip(users, ring.pool.keys, ring.pool.values, strict=True):
                self.layers[layer] = LayerRows(keys, values, slots, ring.in_window, memory.heads.scale, memory.window)
        for layer, shared in enumerate(layout):
            if isinstance(shared, Shared):
                self.layers[layer] = self.layers[shared.source]._replace(query_index=None)

        self.streamer: Streamer | None = None
        self.meter: ShareMeter | None = None
        self._paused = False  # while the pool drafts
        self._streamed: list[int] = []  # the layers that read paged rows, their own or another's
        if settings.exact and settings.pool:
            self._streamed = sorted(layer for layer, rows in self.layers.items() if rows.window is None)
            owners = [getattr(layout[layer], "source", layer) for layer in self._streamed]
            heads, order = self.paged.heads, [paged.index(owner) for owner in owners]
            self.meter = ShareMeter(self.pager, heads, piece_chunks(len(paged), heads, settings))
            self.streamer = Streamer(self.pager, heads, order, self.meter.see_absent)

    def begin_batch(self, ids: Sequence[int]) -> None:
        """Find slots for the next tokens. Each chunk that opens may evict another."""
        pager, start = self.pager, self.pager.table.length
        if pager.table.opens_chunk(len(ids)) and pager.settings.spare:
            self._wide_batch = WideBatch(pager, len(ids))
            self._wide_batch.begin()
        else:
            pager.append(len(ids))
        self.show_batch(start, ids)

    def commit_batch(self) -> None:
        if self._wide_batch:
            self._wide_batch.finish()
        self._wide_batch = None
        self.recurrent.commit()

    def abandon_batch(self) -> None:
        if self._wide_batch:
            self._wide_batch.abandon()
        self._wide_batch = None

    def show_batch(self, start: int, ids: Sequence[int]) -> None:
        """Upload the ids, positions and slots of a batch."""
        count, chunk = len(ids), self.pager.table.chunk
        positions, block_of = start + np.arange(count), (self._wide_batch or self.pager.table).block_of
        pool_slots = [block_of[position // chunk] * chunk + position % chunk for position in positions.tolist()]
        slots = [pool_slots, self.queries.slots(positions), self.features.slots(positions)]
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

    def saved_buffers(self) -> dict[str, np.ndarray]:
        """Host copies of `fixed_buffers`. Stale rows are zeroed, so that rewound text cannot leak into a snapshot."""
        copies = {name: self.device.download(buffer) for name, buffer in self.fixed_buffers().items()}
        length = self.pager.table.length
        for name, recent in {"queries": self.pager.settings.recent, "features": self.taps.positions}.items():
            if name in copies:
                copies[name][:, stale_rows(copies[name].shape[1], length, recent)] = 0
        for index, ring in enumerate(self.rings):
            ring.pool.blank(copies[f"ring.{index}"], stale_rows(ring.blocks * ring.chunk_size, length, ring.window))
        return copies

    @property
    def streams(self) -> bool:
        """Whether a pass must now read chunks from the host. Until one leaves, exact mode is the full cache."""
        return self.streamer is not None and not self._paused and not self.pager.table.all_resident

    def note_queries(self, layer: int, q: Array) -> None:
        if (number := self.layers[layer].query_index) is not None:
            self.queries.write(number, q, self._query_slots)

    def attend_absent(self, layer: int, q: Array, positions: Array) -> Attended | None:
        """In exact mode, a full-attention layer's attention to the chunks on the host."""
        if not (self.streamer and self.streams and layer in self._streamed):
            return None
        return self.streamer.attend(self._streamed.index(layer), q, positions)

    def measure_shares(self, layer: int, q: Array, attended: Attended) -> None:
        """Once a streaming layer has attended to everything."""
        assert self.meter
        is_first = layer == self._streamed[0]
        self.device.unrecorded(partial(self.meter.end_layer, is_first, q, self.layers[layer].keys, attended))

    @contextmanager
    def measuring(self, wanted: bool) -> Iterator[None]:
        """Inside the `with`, a short pass that streams measures each chunk's share, if that is `wanted`."""
        if self.meter:
            self.meter.wanted = wanted
        try:
            yield
        finally:
            if self.meter:
                self.meter.wanted = False
                self.meter.forget()

    @contextmanager
    def resident_only(self) -> Iterator[None]:
        """Turn streaming off inside the `with`, so that attention reads the pool alone."""
        try:
            self._paused = True
            yield
        finally:
            self._paused = False

    # What a forward pass calls.

    def store(self, layer: int, k: Array, v: Array) -> None:
        rows = self.layers[layer]
        k = self.ops.rotate(k, rows.format.rotation_before_encoding)
        self.ops.set_rows(rows.keys, k, rows.slots[: len(k)], trusted=True)
        self.ops.set_rows(rows.values, v, rows.slots[: len(v)], trusted=True)

    def attend(self, layer: int, q: Array) -> Array:
        """Attend in the KV format's rotated basis: rotate the queries to match the keys, and the output back."""
        self.note_queries(layer, q)
        rows = self.layers[layer]
        q, resident = self.ops.rotate(q, rows.format.key_rotation), (rows.keys, rows.values, rows.listing.table)
        if so_far := self.attend_absent(layer, q, self.positions):
            self.ops.attend_more(so_far, q, *resident, self.positions, rows.scale)
            self.measure_shares(layer, q, so_far)
            mixed = so_far.mixed
        else:
            mixed = self.ops.attend(q, *resident, self.positions, rows.scale, rows.window)
        return self.ops.rotate(mixed, rows.format.value_rotation, inverse=True)

    def causal_conv(self, layer: int, x: Array, weight: Array) -> Array:
        return self.ops.causal_conv(x, weight, self.recurrent.now[layer].history, self.recurrent.next[layer].history)

    def delta_rule(
        self, layer: int, q: Array, k: Array, v: Array, a: Array, b: Array, a_log: Array, dt_bias: Array
    ) -> Array:
        now, following = self.recurrent.now[layer], self.recurrent.next[layer]
        return self.ops.delta_rule(q, k, v, a, b, a_log, dt_bias, now.memory, following.memory)

    def leave_layer(self, layer: int, hidden: Array) -> None:
        if self.watcher is not None:
            self.watcher(layer, hidden)
        for number, tapped in enumerate(self.taps.layers):
            if tapped == layer:
                self.features.write(number, hidden, self._feature_slots)
