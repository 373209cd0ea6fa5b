"""The pager copies chunks between the pool and the host store, as the page table decides."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from refimpl.cache_spec import Heads
from refimpl.device import Device
from refimpl.paging.host_store import HostStore, check_host_memory
from refimpl.paging.listener import Listener
from refimpl.paging.page_table import Event, PageTable
from refimpl.paging.pool import DeviceTable, Pool
from refimpl.paging.settings import Settings
from refimpl.support.interrupts import uninterrupted


class Pager:
    """A pool on the device, a store on the host, and the page table that says which chunk is where.

    Every change has two steps. `plan` does all that can fail, on a copy of the table, and `carry_out` moves the bytes.
    """

    def __init__(self, device: Device, layers: int, heads: Heads, settings: Settings) -> None:
        self.device, self.settings = device, settings
        blocks = settings.blocks + settings.spare
        self.pool = Pool(device, blocks, layers, heads, settings.chunk, settings.format)
        self.host = HostStore(device, self.pool.block_bytes)
        self.resident = DeviceTable(device, blocks, settings.chunk)  # what attention reads
        self.table = self.empty_table()
        self.event_counts: Counter[str] = Counter()
        self._grows = settings.pool is None and device.free_memory() is None  # a full cache in the host's own memory
        self._most_resident = 0  # the most blocks ever in use; a growing cache has memory for only those
        self.listener = Listener()

    def plan(self, decide: Callable[[PageTable], list[Event]]) -> tuple[PageTable, list[Event]]:
        table = self.table.copy()
        events = decide(table)
        if self._grows:
            self.check_room(table.length)
        self.host.reserve(1 + max((event.chunk for event in events if event.kind == "page_out"), default=-1))
        return table, events

    def carry_out(self, cause: str, table: PageTable, events: list[Event], **details: Any) -> None:
        with uninterrupted(), self.listener.change(cause, events, **details):
            for kind, chunk, block in events:
                if kind == "page_out":
                    self.page_out(chunk, block)
                elif kind == "page_in":
                    self.device.copy_in(self.pool.memory[block], self.host[chunk])
            self.event_counts.update(event.kind for event in events)
            self.adopt(table)

    def page_out(self, chunk: int, block: int) -> None:
        """Copy a chunk to the host, unless it is there already: a complete chunk never changes."""
        if chunk not in self.host.held:
            self.device.copy_out(self.host[chunk], self.pool.memory[block])
            self.host.held.add(chunk)

    def adopt(self, table: PageTable) -> None:
        self.device.await_copies()  # no block is read, or written again, while a copy is still on it
        self.resident.show(table.block_of)
        self.table, self._most_resident = table, max(self._most_resident, len(table.block_of))

    def append(self, count: int) -> None:
        if self.table.opens_chunk(count):
            self.carry_out("append", *self.plan(lambda table: table.append(count)))
        else:
            self.table.append(count)  # nothing moves, and nothing can fail

    def reselect(self, scores: list[float], lookahead: bool) -> None:
        self.carry_out("reselect", *self.plan(lambda table: table.reselect(scores)), scores=scores, lookahead=lookahead)

    def pin(self, start: int, stop: int) -> None:
        self.carry_out("pin", *self.plan(lambda table: table.pin(start, stop)), start=start, stop=stop)

    def unpin(self, start: int, stop: int) -> None:
        with uninterrupted():
            self.table.unpin(start, stop)
            self.listener.restored()

    def rewind(self, length: int, resident: list[int], scores: dict[int, float]) -> None:
        with uninterrupted():
            self.carry_out("rewind", *self.plan(lambda table: table.rewind(length, resident, scores)))
            self.host.held &= set(range(self.table.newest))  # the later chunks can change again

    def give_up_text(self) -> HostStore:
        """Copy every chunk to the host store, hand that over, and start a new one. Call `reset` next."""
        self.host.reserve(self.table.chunks)
        for chunk, block in self.table.block_of.items():
            self.page_out(chunk, block)
        self.device.synchronize()
        whole, self.host = self.host, HostStore(self.device, self.pool.block_bytes)
        return whole

    def reset(self) -> None:
        self.table = self.empty_table()
        self.host.held.clear()
        self.event_counts.clear()
        self.listener.restored()

    def check_room(self, length: int) -> None:
        """Refuse, before any work, a text whose chunks the host could not hold."""
        check_host_memory(*self.host_need(length))

    def host_need(self, length: int) -> tuple[int, int]:
        """The bytes of the host's memory that a text of this length takes, and how many of them are taken already."""
        chunks, size = self.settings.chunks_in(length), self.pool.block_bytes
        if self._grows:
            return chunks * size, self._most_resident * size
        return chunks * size if chunks > self.settings.blocks else 0, self.host.reserved_bytes

    def empty_table(self) -> PageTable:
        s = self.settings
        return PageTable(s.blocks, s.chunk, s.sinks, s.tail, s.placement_seed, s.pool is not None, s.spare)
