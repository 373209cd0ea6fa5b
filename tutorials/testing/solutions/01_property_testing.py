"""A solution to the exercise of testing lesson 1."""

import math

from refimpl.course.exercises import check_my_pager


class MyPager:
    def __init__(self, blocks, chunk, sinks, tail):
        self.blocks, self.chunk, self.sinks, self.tail = blocks, chunk, sinks, tail
        self.length = self.chunks = 0  # tokens written, and chunks opened
        self.block_of, self.free, self.pinned, self.scores = {}, list(range(blocks)), set(), {}

    def is_protected(self, chunk):
        return chunk < self.sinks or chunk >= self.chunks - 1 - self.tail or chunk in self.pinned

    def worth(self, chunk):
        """A key to sort by: the least leaves first."""
        if chunk not in self.scores:
            return 2, chunk
        return (0, 0) if math.isnan(self.scores[chunk]) else (1, self.scores[chunk])

    def append(self, count):
        """Open the chunks that `count` more tokens need, and return the list of moves."""
        self.length, moves = self.length + count, []
        while self.chunks * self.chunk < self.length:
            self.chunks += 1
            moves += [*self.make_room(), self.place("open", self.chunks - 1)]
        return moves

    def reselect(self, scores):
        """Given one score for each chunk, return the list of moves."""
        if len(self.block_of) == self.chunks:
            return []
        self.scores = {chunk: score for chunk, score in enumerate(scores) if not self.is_protected(chunk)}
        room = self.blocks - (self.chunks - len(self.scores))
        best = sorted(self.scores, key=self.worth)[-room:]
        moves = [self.page_out(chunk) for chunk in self.scores if chunk in self.block_of and chunk not in best]
        return moves + [self.place("page_in", chunk) for chunk in best if chunk not in self.block_of]

    def pin(self, start, stop):
        pinned = self.pinned | {position // self.chunk for position in range(start, stop)}
        if self.sinks + self.tail + 2 + len(pinned) > self.blocks:
            raise ValueError("that would leave nothing to evict")
        self.pinned, moves = pinned, []
        for chunk in sorted(pinned):
            if chunk < self.chunks and chunk not in self.block_of:
                moves += [*self.make_room(), self.place("page_in", chunk)]
        return moves

    def make_room(self):
        unprotected = [chunk for chunk in self.block_of if not self.is_protected(chunk)]
        return [] if self.free else [self.page_out(min(unprotected, key=self.worth))]

    def place(self, kind, chunk):
        """`kind` is "open" or "page_in"."""
        self.block_of[chunk] = self.free.pop()
        return kind, chunk, self.block_of[chunk]

    def page_out(self, chunk):
        self.free.append(self.block_of.pop(chunk))
        return "page_out", chunk, self.free[-1]


print(check_my_pager(MyPager))
