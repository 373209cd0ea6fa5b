"""The page table decides and the pager does it: chunks move between the pool and the host store."""

from collections import ChainMap, Counter
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from refimpl.device import Device
from refimpl.errors import KVFlashError
from refimpl.interrupts import uninterrupted
from refimpl.layout import Heads
from refimpl.paging.host_store import HostStore
from refimpl.paging.listener import Listener
from refimpl.paging.page_table import Event, PageTable
from refimpl.paging.pool import DeviceTable, Pool
from refimpl.paging.settings import Settings
from refimpl.paging.snapshot import expect
from refimpl.paging.tensor_file import ByteRows, Tensors


class Pager:
    def __init__(self, device: Device, layers: int, heads: Heads, settings: Settings) -> None:
        self.device, self.settings = device, settings
        blocks = settings.blocks + settings.spare
        self.pool = Pool(device, blocks, layers, heads, settings.chunk, settings.format)
        self.host = HostStore(device, self.pool.block_bytes)
        self.resident = DeviceTable(device, blocks, settings.chunk)
        self.table = self._empty_table()
        self.event_counts: Counter[str] = Counter()
        self.listener = Listener()
        self._batch_events: list[Event] = []  # of a wide batch, while it runs

    def reset(self) -> None:
        spares = self.table.free if self.settings.spare else []
        for block in [*self.table.block_of.values(), *spares]:
            self.pool.memory[block].fill(0)  # or a later snapshot could carry rows of the forgotten text
        self.table = self._empty_table()
        self.host.held.clear()
        self.event_counts.clear()
        self.listener.restored()

    def check_room(self, length: int) -> None:
        """Refuse, before any work, a text whose evicted chunks the host could not hold."""
        if (chunks := self.settings.chunks_in(length)) > self.settings.blocks:
            self.host.check_room(chunks)

    def append(self, count: int) -> list[Event]:
        if self.settings.chunks_in(self.table.length + count) == self.table.chunks:
            return self.table.append(count)  # no chunk opens, so nothing moves and nothing can fail
        return self._change("append", lambda table: table.append(count))

    def begin_batch(self, count: int) -> None:
        """`append`, for a batch that may open several chunks, and so evict several.

        Each of those stays in its block until `end_batch`, for the queries from before it left to read. The
        spare blocks make room for that. Meanwhile it is copied to the host, beside the batch's own work.
        """
        start, chunk = self.table.length, self.settings.chunk
        if not self.settings.spare or self.settings.chunks_in(start + count) == self.table.chunks:
            self.append(count)
            return
        table, events = self._plan(lambda table: table.append(count))
        evictions = [(event, opened.chunk * chunk) for event, opened in pairwise(events) if event.kind == "page_out"]
        until = {event.chunk: position for event, position in evictions if position > start}
        with uninterrupted():
            self.table, self._batch_events = table, events
            leaving = self._leaving()
            self.event_counts.update(event.kind for event in events)
            self.resident.show(table.block_of | {number: leaving[number] for number in until}, until)
            for number, block in leaving.items():
                if number < start // chunk:  # the batch itself has yet to write the others
                    self._copy_out(number, block)

    def end_batch(self) -> None:
        if not self._batch_events:
            return
        leaving = self._leaving()
        with uninterrupted(), self.listener.change("append", self._batch_events):
            for chunk, block in leaving.items():
                self._copy_out(chunk, block)
            if leaving:
                self._take_effect(self.table)
            self._batch_events = []

    def slots(self, positions: np.ndarray) -> np.ndarray:
        """For consecutive positions [T] of the current batch -> [T]."""
        chunks, rows = np.divmod(positions, self.settings.chunk)
        block_of = ChainMap(self.table.block_of, self._leaving())
        blocks = np.array([block_of[chunk] for chunk in range(chunks[0], chunks[-1] + 1)])
        return blocks[chunks - chunks[0]] * self.settings.chunk + rows

    def reselect(self, scores: list[float], lookahead: bool) -> None:
        self._change("reselect", lambda table: table.reselect(scores), scores=scores, lookahead=lookahead)

    def pin(self, start: int, stop: int) -> None:
        self._change("pin", lambda table: table.pin(start, stop), start=start, stop=stop)

    def rewind(self, length: int, resident: list[int], scores: dict[int, float]) -> None:
        with uninterrupted():
            self._change("rewind", lambda table: table.rewind(length, resident, scores))
            head = self.table.head
            self.host.held = {chunk for chunk in self.host.held if chunk < head}  # the others can change again

    def chunk_bytes(self, chunk: int) -> np.ndarray:
        """A copy of a chunk as it is stored, wherever it is: uint8 [block bytes]."""
        if chunk in self.table.block_of:
            return self.device.download(self.pool.memory[self.table.block_of[chunk]])
        self.device.synchronize()
        return self.host[chunk].copy()

    def state(self) -> Tensors:
        """The ledger, and every chunk in logical order. Which block held a chunk is not worth keeping."""
        table = self.table
        return {
            "resident": np.array(table.resident(), np.int32),
            "pinned": np.array(sorted(table.pinned), np.int32),
            "scored": np.array(list(table.scores), np.int32),
            "scores": np.array(list(table.scores.values()), np.float64),
            "chunks": ByteRows(table.chunks, self.pool.block_bytes, self.chunk_bytes),
        }

    def restore(self, state: Tensors, length: int) -> None:
        """Fill an empty pager from `state`, one chunk at a time. Only resident chunks go to the device."""
        table, chunks = self._restored_table(state, length), state["chunks"]
        if (chunks.count, chunks.row_bytes) != (table.chunks, self.pool.block_bytes):
            raise KVFlashError("its chunks do not match its settings")
        absent = [chunk for chunk in range(table.chunks) if chunk not in table.block_of]
        self.host.reserve(1 + max(absent, default=-1))
        self.device.synchronize()
        for chunk in absent:
            self.host[chunk][:] = chunks.row(chunk)
        for chunk, block in table.block_of.items():
            self.device.write(self.pool.memory[block], chunks.row(chunk))
        with uninterrupted():
            self.resident.show(table.block_of)
            self.table, self.host.held = table, set(absent)
            self.listener.restored()

    def _restored_table(self, state: Tensors, length: int) -> PageTable:
        resident, pinned, scored = (expect(state, name, np.int32).tolist() for name in ("resident", "pinned", "scored"))
        table = self._empty_table()
        table.check_room(len(pinned))
        table.length, table.pinned = length, frozenset(pinned)
        table.scores = dict(zip(scored, expect(state, "scores", np.float64, (len(scored),)).tolist(), strict=True))
        written = set(range(table.chunks))
        possible = written - set(table.unprotected()) <= set(resident) <= written
        if min(pinned, default=0) < 0 or not set(scored) <= written:
            raise KVFlashError("it pins or scores a chunk that cannot exist")
        if not possible or len(set(resident)) != min(table.chunks, table.blocks):
            raise KVFlashError("its list of resident chunks breaks the paging rules")
        table.make_resident(resident)
        return table

    def _empty_table(self) -> PageTable:
        s = self.settings
        return PageTable(s.blocks, s.chunk, s.sinks, s.tail, s.placement_seed, s.pool is not None, s.spare)

    def _change(self, cause: str, decide: Callable[[PageTable], list[Event]], **details: Any) -> list[Event]:
        """Make a change to the table and move the bytes to match: all of it, or, on an error, none."""
        table, events = self._plan(decide)
        with uninterrupted(), self.listener.change(cause, events, **details):
            self.event_counts.update(event.kind for event in events)
            for kind, chunk, block in events:
                if kind == "page_out":
                    self._copy_out(chunk, block)
                elif kind == "page_in":
                    self.device.copy_in(self.pool.memory[block], self.host[chunk])
            self._take_effect(table)
        return events

    def _plan(self, decide: Callable[[PageTable], list[Event]]) -> tuple[PageTable, list[Event]]:
        """All that can fail comes first, and on a copy of the table."""
        table = self.table.copy()
        events = decide(table)
        self.host.reserve(1 + max((event.chunk for event in events if event.kind == "page_out"), default=-1))
        return table, events

    def _leaving(self) -> dict[int, int]:
        """The block of each chunk that the running batch evicts."""
        return {event.chunk: event.block for event in self._batch_events if event.kind == "page_out"}

    def _copy_out(self, chunk: int, block: int) -> None:
        if chunk not in self.host.held:  # it cannot change any more, so once is enough
            self.device.copy_out(self.host[chunk], self.pool.memory[block])
            self.host.held.add(chunk)

    def _take_effect(self, table: PageTable) -> None:
        self.device.await_copies()  # no block is read, or written again, while a copy is still on it
        self.resident.show(table.block_of)
        self.table = table
