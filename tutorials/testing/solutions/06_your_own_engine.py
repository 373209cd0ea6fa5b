"""A solution to the exercise of testing lesson 6. `Engine` is the lesson's."""

import zlib

import numpy as np

from refimpl.course.engine_exercise import check_my_engine


class Engine:
    def __init__(self, blocks, chunk, sinks, tail):
        self.chunk, self.sinks, self.tail, self.length = chunk, sinks, tail, 0
        self.pool, self.host = np.zeros((blocks, 2, chunk, 8), np.float32), {}  # a block has keys, and then values
        self.block_of, self.free = {}, list(range(blocks))
        sizes = {"blocks": blocks, "chunk": chunk, "sinks": sinks, "tail": tail}
        self.trace = [{"format": "kvflash-trace", "version": 1, "victim": "any", **sizes}]

    def log(self, event, **details):
        self.trace.append({"event": event, "position": self.length, **details})

    def digest(self, block):
        return f"{zlib.crc32(self.pool[block]):08x}"

    def write(self, key, value):
        """Store the next token's key and value, each [8]."""
        chunk, row = divmod(self.length, self.chunk)
        if row == 0:
            if not self.free:
                self.page_out(min(each for each in self.block_of if each >= self.sinks))
            self.block_of[chunk] = self.free.pop()
            self.log("open", chunk=chunk, block=self.block_of[chunk])
        self.pool[self.block_of[chunk], :, row] = key, value
        self.length += 1

    def page_out(self, chunk):
        block = self.block_of.pop(chunk)
        self.host[chunk] = self.pool[block].copy()
        self.free.append(block)
        self.log("page_out", chunk=chunk, block=block, digest=self.digest(block))

    def page_in(self, chunk):
        block = self.block_of[chunk] = self.free.pop()
        self.pool[block] = self.host[chunk]
        self.log("page_in", chunk=chunk, block=block, digest=self.digest(block))


class MyEngine(Engine):
    def reselect(self, scores):
        self.log("reselect", scores=scores)
        competing = range(self.sinks, len(scores) - 1 - self.tail)
        room = len(self.pool) - (self.sinks + self.tail + 1)
        best = sorted(competing, key=lambda chunk: -scores[chunk])[:room]
        for chunk in competing:
            if chunk in self.block_of and chunk not in best:
                self.page_out(chunk)
        for chunk in best:
            if chunk not in self.block_of:
                self.page_in(chunk)

    @staticmethod
    def attend(q, keys, values, blocks, starts, positions, scale, window):
        (_, kv_heads, chunk, size), out = keys.shape, np.empty_like(q)
        k, v = (rows[blocks].swapaxes(0, 1).reshape(kv_heads, -1, size) for rows in (keys, values))
        held = (starts[:, None] + np.arange(chunk)).ravel()
        for token, position in enumerate(positions):
            seen = (held <= position) & (held > position - window if window else True)
            scores = scale * q[token].reshape(kv_heads, -1, size) @ k[:, seen].swapaxes(1, 2)
            weights = np.exp(scores - scores.max(axis=2, keepdims=True))
            out[token] = (weights @ v[:, seen] / weights.sum(axis=2, keepdims=True)).reshape(-1, size)
        return out


print(check_my_engine(MyEngine))
