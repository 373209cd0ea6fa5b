"""The page table decides and the pager does it: chunks move between the pool and the host store."""

from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np

from refimpl.device import Device
from refimpl.interrupts import uninterrupted
from refimpl.layout import Heads
from refimpl.ops.types import Rows
from refimpl.paging.host_store import HostStore
from refimpl.paging.page_table import Event, PageTable
from refimpl.paging.pool import DeviceTable, Pool
from refimpl.paging.settings import Settings

STAGING_CHUNKS = 16  # how many chunks' keys a policy sees at a time


class Pager:
    def __init__(self, device: Device, layers: int, heads: Heads, settings: Settings) -> None:
        self.device, self.settings = device, settings
        self.pool = Pool(device, settings.blocks, layers, heads, settings.chunk, settings.format)
        self.staging = Pool(device, STAGING_CHUNKS, layers, heads, settings.chunk, settings.format, keys_only=True)
        self.host = HostStore(device, self.pool.block_bytes)
        self.resident = DeviceTable(device, settings.blocks, settings.chunk)
        self.reset()

    def reset(self) -> None:
        s = self.settings
        self.table = PageTable(s.blocks, s.chunk, s.sinks, s.tail, s.placement_seed, evicts=s.pool is not None)
        self.host.held.clear()
        self.event_counts: Counter[str] = Counter()

    def check_room(self, length: int) -> None:
        """Refuse, before any work, a text whose evicted chunks the host could not hold."""
        if (chunks := self.settings.chunks_in(length)) > self.settings.blocks:
            self.host.check_room(chunks)

    def append(self, count: int) -> list[Event]:
        if self.settings.chunks_in(self.table.length + count) == self.table.chunks:
            return self.table.append(count)  # no chunk opens, so nothing moves and nothing can fail
        return self.change(lambda table: table.append(count))

    def change(self, decide: Callable[[PageTable], list[Event]]) -> list[Event]:
        """Make a change to the table and move the bytes to match: all of it, or, on an error, none."""
        table = self.table.copy()
        events = decide(table)
        self.host.reserve(1 + max((event.chunk for event in events if event.kind == "page_out"), default=-1))
        with uninterrupted():
            for event in events:
                self._carry_out(event)
            self.device.await_copies()  # no block is read, or written again, while a copy is still on it
            self.resident.show(table.block_of)
            self.table = table
        return events

    def stage_keys(self, chunks: list[int]) -> Iterator[tuple[list[int], list[Rows]]]:
        """The stored keys of any chunks, resident or not, a few at a time: (those chunks, each layer's rows).

        The rows lie in one fixed buffer, so they hold only until the next batch.
        """
        key_bytes = self.pool.key_bytes
        for first in range(0, len(chunks), STAGING_CHUNKS):
            batch = chunks[first : first + STAGING_CHUNKS]
            for place, chunk in enumerate(batch):
                if chunk in self.table.block_of:
                    self.staging.memory[place] = self.pool.memory[self.table.block_of[chunk], :key_bytes]
                else:
                    self.device.copy_in(self.staging.memory[place], self.host[chunk][:key_bytes])
            self.device.await_copies()
            filled = slice(len(batch))
            yield batch, [Rows(rows.format, rows.codes[filled], rows.scales[filled]) for rows in self.staging.keys]

    def chunk_bytes(self, chunk: int) -> np.ndarray:
        """A copy of a chunk as it is stored, wherever it is: uint8 [block bytes]."""
        if chunk in self.table.block_of:
            return self.device.download(self.pool.memory[self.table.block_of[chunk]])
        self.device.synchronize()
        return self.host[chunk].copy()

    def _carry_out(self, event: Event) -> None:
        kind, chunk, block = event
        self.event_counts[kind] += 1
        if kind == "page_out" and chunk not in self.host.held:  # it cannot change any more, so once is enough
            self.device.copy_out(self.host[chunk], self.pool.memory[block])
            self.host.held.add(chunk)
        elif kind == "page_in":
            self.device.copy_in(self.pool.memory[block], self.host[chunk])
