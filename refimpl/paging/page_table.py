"""Which chunk is in which block, and which one leaves next. Plain integers: no model, no arrays.

A method that changes residency returns the events that it decided on. `Pager` moves the bytes to match.
"""

import copy
import math
import random
from collections import deque
from collections.abc import Iterable, Sequence
from heapq import nlargest
from typing import Literal, NamedTuple

from refimpl.support.errors import KVFlashError


class Event(NamedTuple):
    kind: Literal["open", "page_out", "page_in", "close"]  # "close" takes an "open" back, in a rewind
    chunk: int
    block: int


def smallest_pool(sinks: int, tail: int, pinned: int = 0) -> int:
    """The fewest blocks that work: one for each protected chunk, and one more whose chunk can be evicted."""
    return sinks + tail + 1 + pinned + 1


class PageTable:
    """The map from chunks of the text to blocks of the pool, with the rules for changing it."""

    def __init__(
        self,
        blocks: int,
        chunk: int = 64,
        sinks: int = 1,
        tail: int = 4,
        placement_seed: int | None = None,
        evicts: bool = True,
        spare: int = 0,
    ) -> None:
        """A table that never `evicts` is a full cache: its owner must stop before the blocks run out.

        `chunk` is the chunk size. `spare` blocks do not let more chunks be resident: they lengthen the queue of free
        blocks, so that an evicted chunk's block is not overwritten until that many others have been handed out.
        """
        self.blocks, self.chunk, self.sinks, self.tail, self.evicts = blocks, chunk, sinks, tail, evicts
        self.check_room(pinned=0)
        self.length = 0  # positions written so far
        self.block_of: dict[int, int] = {}  # of each resident chunk
        self.pinned: frozenset[int] = frozenset()
        self.scores: dict[int, float] = {}  # of the chunks that competed in the last reselect
        order = list(range(blocks + spare))
        if placement_seed is not None:
            random.Random(placement_seed).shuffle(order)
        self.free = deque(order)

    @property
    def chunks(self) -> int:
        """How many chunks the text has so far, resident or not."""
        return -(-self.length // self.chunk)

    @property
    def newest(self) -> int:
        return self.chunks - 1

    @property
    def all_resident(self) -> bool:
        return len(self.block_of) == self.chunks

    def resident(self) -> list[int]:
        return sorted(self.block_of)

    def is_protected(self, chunk: int) -> bool:
        return chunk < self.sinks or chunk >= self.newest - self.tail or chunk in self.pinned

    def unprotected(self) -> list[int]:
        """The chunks that compete for blocks, resident or not. All of them are complete."""
        return [chunk for chunk in range(self.sinks, self.newest - self.tail) if chunk not in self.pinned]

    def opens_chunk(self, count: int) -> bool:
        """Would `count` more positions reach into a new chunk? Only then can they evict one."""
        return self.length + count > self.chunks * self.chunk

    def slot(self, position: int) -> int:
        chunk, row = divmod(position, self.chunk)
        if chunk not in self.block_of:
            raise KVFlashError(f"position {position} has no slot: chunk {chunk} is not resident")
        return self.block_of[chunk] * self.chunk + row

    def append(self, count: int) -> list[Event]:
        """Make room for `count` more positions. A chunk opens when its first one is written."""
        events, end = [], self.length + count
        for start in range(self.chunks * self.chunk, end, self.chunk):
            self.length = start + 1  # the new chunk is the newest now, and the tail has moved up behind it
            events += self._make_room()
            events.append(self._place("open", self.newest))
        self.length = end
        return events

    def reselect(self, scores: Sequence[float]) -> list[Event]:
        """Given a score for every chunk, keep the protected ones and fill the other blocks with the best."""
        if len(scores) != self.chunks:
            raise KVFlashError(f"a reselect needs one score for each of {self.chunks} chunks, not {len(scores)}")
        if self.all_resident:
            return []
        self.scores = {chunk: float(scores[chunk]) for chunk in self.unprotected()}
        protected = [chunk for chunk in self.block_of if self.is_protected(chunk)]
        return self.make_resident(protected + nlargest(self.blocks - len(protected), self.scores, key=self._worth))

    def pin(self, start: int, stop: int) -> list[Event]:
        """Protect the chunks that hold positions start to stop - 1, now or once they are written."""
        pinned = self.pinned | set(range(start // self.chunk, -(-stop // self.chunk)))
        self.check_room(len(pinned))
        self.pinned = pinned
        return self._recall_pinned()

    def unpin(self, start: int, stop: int) -> None:
        """Let the chunks that hold any of these positions compete again. Nothing moves until the next eviction."""
        self.pinned -= set(range(start // self.chunk, -(-stop // self.chunk)))

    def rewind(self, length: int, resident: Iterable[int], scores: dict[int, float]) -> list[Event]:
        """Go back to an earlier length, with the resident chunks and scores of that time. Later pins still hold."""
        self.length, self.scores = length, scores
        events = [self._vacate("close", chunk) for chunk in self.resident() if chunk >= self.chunks]
        self.free.rotate(len(events))  # their blocks are used next, so a full cache touches no more than its text needs
        return events + self.make_resident(resident) + self._recall_pinned()

    def make_resident(self, chunks: Iterable[int]) -> list[Event]:
        """Make these chunks resident, and no others. Page-outs go first, to free the blocks."""
        wanted = set(chunks)
        events = [self._vacate("page_out", chunk) for chunk in self.resident() if chunk not in wanted]
        return events + [self._place("page_in", chunk) for chunk in sorted(wanted - self.block_of.keys())]

    def check_room(self, pinned: int) -> None:
        needed = smallest_pool(self.sinks, self.tail, pinned)
        if self.evicts and self.blocks < needed:
            pins = f", {pinned} pinned" if pinned else ""
            raise KVFlashError(
                f"a pool of {self.blocks * self.chunk} slots is too small: the sinks, the tail, the newest chunk{pins} "
                f"and one to evict need at least {needed * self.chunk}"
            )

    def copy(self) -> "PageTable":
        twin = copy.copy(self)  # pins and scores are replaced, never edited, so they can be shared
        twin.block_of, twin.free = dict(self.block_of), deque(self.free)
        return twin

    def __repr__(self) -> str:
        holder = {block: chunk for chunk, block in self.block_of.items()}
        blocks = " ".join(str(holder.get(block, "-")) for block in range(len(holder) + len(self.free)))
        return f"<PageTable: {self.length} positions, blocks hold chunks [{blocks}]>"

    def _worth(self, chunk: int) -> tuple[int, float, int]:
        """The sort key for eviction and recall: the lowest leaves first, and the highest comes back first."""
        if chunk not in self.scores:
            return 2, 0.0, chunk  # it has not competed yet. With no scores at all, this is `lru`
        if math.isnan(self.scores[chunk]):
            return 0, 0.0, chunk  # the policy could not score it
        return 1, self.scores[chunk], chunk

    def _make_room(self) -> list[Event]:
        if len(self.block_of) < self.blocks:
            return []
        victim = min((chunk for chunk in self.block_of if not self.is_protected(chunk)), key=self._worth)
        return [self._vacate("page_out", victim)]

    def _recall_pinned(self) -> list[Event]:
        events = []
        for chunk in sorted(self.pinned):
            if chunk < self.chunks and chunk not in self.block_of:
                events += self._make_room()
                events.append(self._place("page_in", chunk))
        return events

    def _place(self, kind: Literal["open", "page_in"], chunk: int) -> Event:
        self.block_of[chunk] = self.free.popleft()
        return Event(kind, chunk, self.block_of[chunk])

    def _vacate(self, kind: Literal["page_out", "close"], chunk: int) -> Event:
        self.free.append(self.block_of.pop(chunk))
        return Event(kind, chunk, self.free[-1])
