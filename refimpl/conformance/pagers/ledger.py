"""What a trace has said so far: who is where, and who should leave next.

It shares no code with `PageTable`, so that each is a check on the other. That one decides; this one only judges.
"""

import heapq
import math

from refimpl.conformance.pagers.trace_format import Header

Rank = tuple[int, float]  # the lower leaves first, and equal ranks may leave in any order
UNSCORABLE, SCORED, UNSCORED = range(3)


class Ledger:
    def __init__(self, header: Header) -> None:
        self.header = header
        self.position = 0
        self.chunks = 0  # how many have been opened
        self.block_of: dict[int, int] = {}
        self.chunk_in: dict[int, int] = {}
        self.pinned: set[int] = set()
        self.scores: dict[int, float] = {}
        self.chunks_at_reselect: int | None = None  # a restore does not say
        self.digests: dict[int, tuple[str, int]] = {}  # with the line that gave each
        self._queue: list[tuple[Rank, int]] = []  # a heap of those that may leave. Stale entries go when they surface

    @property
    def is_full(self) -> bool:
        return len(self.block_of) >= self.header.blocks

    def chunks_in(self, length: int) -> int:
        return -(-length // self.header.chunk)

    def protection(self, chunk: int) -> str | None:
        """Why a chunk may not leave, if it may not."""
        newest = self.chunks - 1
        if chunk < self.header.sinks:
            return "a sink"
        if chunk >= newest - self.header.tail:
            return "the newest" if chunk == newest else "in the tail"
        return "pinned" if chunk in self.pinned else None

    def rank(self, chunk: int) -> Rank:
        if chunk not in self.scores:
            return UNSCORED, chunk
        return (UNSCORABLE, 0) if math.isnan(self.scores[chunk]) else (SCORED, self.scores[chunk])

    def described(self, chunk: int) -> str:
        if chunk in self.scores:
            return f"chunk {chunk} (score {self.scores[chunk]!r})"
        if self.chunks_at_reselect is None:
            return f"chunk {chunk} (no score)" if self.scores else f"chunk {chunk}"
        why = "was protected at" if chunk < self.chunks_at_reselect else "opened after"
        return f"chunk {chunk} (no score: it {why} the last reselect)"

    def next_to_leave(self) -> int:
        """The pool is full and of a legal size, so there is one."""
        while (chunk := self._queue[0][1]) not in self.block_of or self.protection(chunk):
            heapq.heappop(self._queue)
        return chunk

    def advance_head(self) -> None:
        """The next chunk becomes the newest, before it has a block, and the oldest of the tail loses its protection."""
        self.chunks += 1
        self._enqueue(self.chunks - 2 - self.header.tail)

    def rescore(self, scores: dict[int, float]) -> None:
        self.scores = scores
        self._queue = sorted((self.rank(chunk), chunk) for chunk in self.block_of)

    def place(self, chunk: int, block: int) -> None:
        self.block_of[chunk], self.chunk_in[block] = block, chunk
        if not self.protection(chunk):
            self._enqueue(chunk)

    def vacate(self, chunk: int) -> None:
        del self.chunk_in[self.block_of.pop(chunk)]

    def _enqueue(self, chunk: int) -> None:
        if chunk in self.block_of:
            heapq.heappush(self._queue, (self.rank(chunk), chunk))
