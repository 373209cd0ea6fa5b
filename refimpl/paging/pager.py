"""The page table decides and the pager does it: chunks move between the pool and the host store."""

from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np

from refimpl.device import Device
from refimpl.errors import KVFlashError
from refimpl.interrupts import uninterrupted
from refimpl.layout import Heads
from refimpl.ops.types import Rows
from refimpl.paging.host_store import HostStore
from refimpl.paging.page_table import Event, PageTable
from refimpl.paging.pool import DeviceTable, Pool
from refimpl.paging.settings import Settings
from refimpl.paging.snapshot import expect
from refimpl.paging.tensor_file import ByteRows, Tensors

STAGING_CHUNKS = 16  # how many chunks' keys a policy sees at a time


class Pager:
    def __init__(self, device: Device, layers: int, heads: Heads, settings: Settings) -> None:
        self.device, self.settings = device, settings
        self.pool = Pool(device, settings.blocks, layers, heads, settings.chunk, settings.format)
        self.staging = Pool(device, STAGING_CHUNKS, layers, heads, settings.chunk, settings.format, keys_only=True)
        self.host = HostStore(device, self.pool.block_bytes)
        self.resident = DeviceTable(device, settings.blocks, settings.chunk)
        self.table = self._empty_table()
        self.event_counts: Counter[str] = Counter()

    def reset(self) -> None:
        for block in self.table.block_of.values():
            self.pool.memory[block].fill(0)  # or a later snapshot could carry rows of the forgotten text
        self.table = self._empty_table()
        self.host.held.clear()
        self.event_counts.clear()

    def check_room(self, length: int) -> None:
        """Refuse, before any work, a text whose evicted chunks the host could not hold."""
        if (chunks := self.settings.chunks_in(length)) > self.settings.blocks:
            self.host.check_room(chunks)

    def append(self, count: int) -> list[Event]:
        if self.settings.chunks_in(self.table.length + count) == self.table.chunks:
            return self.table.append(count)  # no chunk opens, so nothing moves and nothing can fail
        return self.change(lambda table: table.append(count))

    def rewind(self, length: int, resident: list[int], scores: dict[int, float]) -> None:
        with uninterrupted():
            self.change(lambda table: table.rewind(length, resident, scores))
            head = self.table.head
            self.host.held = {chunk for chunk in self.host.held if chunk < head}  # the others can change again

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

    def _restored_table(self, state: Tensors, length: int) -> PageTable:
        resident, pinned, scored = (expect(state, name, np.int32).tolist() for name in ("resident", "pinned", "scored"))
        table = self._empty_table()
        table.check_room(len(pinned))
        table.length, table.pinned = length, frozenset(pinned)
        table.scores = dict(zip(scored, expect(state, "scores", np.float64, (len(scored),)).tolist(), strict=True))
        written = set(range(table.chunks))
        possible = written - set(table.unprotected()) <= set(resident) <= written
        if not possible or len(set(resident)) != min(table.chunks, table.blocks):
            raise KVFlashError("its list of resident chunks breaks the paging rules")
        table.make_resident(resident)
        return table

    def _empty_table(self) -> PageTable:
        s = self.settings
        return PageTable(s.blocks, s.chunk, s.sinks, s.tail, s.placement_seed, evicts=s.pool is not None)

    def _carry_out(self, event: Event) -> None:
        kind, chunk, block = event
        self.event_counts[kind] += 1
        if kind == "page_out" and chunk not in self.host.held:  # it cannot change any more, so once is enough
            self.device.copy_out(self.host[chunk], self.pool.memory[block])
            self.host.held.add(chunk)
        elif kind == "page_in":
            self.device.copy_in(self.pool.memory[block], self.host[chunk])
