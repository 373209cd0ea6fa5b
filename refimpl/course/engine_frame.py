"""The frame of the capstone's engine. The learner adds the pager, the exact answer and the scoring."""

import copy
from collections.abc import Iterable, Iterator

import numpy as np

from refimpl.cache_spec import Paged
from refimpl.course import plain_cache
from refimpl.models.model import Model

Pieces = Iterable[tuple[np.ndarray, np.ndarray]]  # each chunk's keys and values, both [rows, G, D]


class Frame(plain_cache.PlainCache):
    """`minimal.py` for any family. Full attention has a pool, and the other layers keep their lists and states."""

    def __init__(self, model: Model, blocks: int, chunk: int = 16, exact: bool = False) -> None:
        super().__init__(model)
        self.paged = [layer for layer, memory in enumerate(self.layout) if isinstance(memory, Paged)]
        self.heads, self.chunk, self.exact = self.layout[self.paged[0]].heads, chunk, exact
        self.pool = np.zeros((blocks, len(self.paged), 2, chunk, self.heads.kv_heads, self.heads.size), np.float32)
        self.block_of: dict[int, int] = {}  # the page table
        self.host: dict[int, np.ndarray] = {}  # a copy of each absent chunk's block
        self.queries: dict[int, np.ndarray] = {}  # the last token's, by layer: [H, D]
        self.scores: dict[int, float] = {}  # from the last question

    # The four methods to replace.

    def page_out(self, chunk: int) -> None:
        del self.block_of[chunk]

    def page_in(self, chunk: int) -> None:
        raise NotImplementedError("write page_in")

    def attend_to(self, q: np.ndarray, pieces: Pieces, scale: float) -> np.ndarray:
        keys, values = zip(*pieces, strict=True)
        return plain_cache.attention(q, np.concatenate(keys), np.concatenate(values), scale)

    def score(self, q: np.ndarray, pieces: Pieces, scale: float) -> np.ndarray:
        raise NotImplementedError("write score")

    # The pool.

    def free_block(self) -> int:
        """If the pool is full, the chunk of least score leaves. One with no score is safest, and then the newest."""
        if len(self.block_of) == len(self.pool):
            free_to_go = [chunk for chunk in self.block_of if chunk in self.unprotected()]
            self.page_out(min(free_to_go, key=lambda chunk: (self.scores.get(chunk, np.inf), chunk)))
        return min(set(range(len(self.pool))) - set(self.block_of.values()))

    def unprotected(self) -> range:
        """All chunks but the first, the one that is being written, and the one before that."""
        return range(1, self.position // self.chunk - 1)

    def pieces(self, layer: int, chunks: Iterable[int], length: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """As on a GPU, absent chunks come through one buffer, so each is gone when the next arrives."""
        buffer, index = np.empty_like(self.pool[0, 0]), self.paged.index(layer)
        for chunk in chunks:
            if chunk not in self.block_of:
                buffer[:] = self.host[chunk][index]
            rows = self.pool[self.block_of[chunk], index] if chunk in self.block_of else buffer
            yield rows[0, : length - chunk * self.chunk], rows[1, : length - chunk * self.chunk]

    # What the model calls.

    def store(self, layer: int, k: np.ndarray, v: np.ndarray) -> None:
        if layer not in self.paged:
            return super().store(layer, k, v)
        chunk, row = divmod(self.position, self.chunk)
        if chunk not in self.block_of:
            self.block_of[chunk] = self.free_block()
        self.pool[self.block_of[chunk], self.paged.index(layer), :, row] = k[0], v[0]

    def attend(self, layer: int, q: np.ndarray) -> np.ndarray:
        if layer not in self.paged:
            return super().attend(layer, q)
        self.queries[layer] = q[0]
        chunks = range(self.position // self.chunk + 1) if self.exact else sorted(self.block_of)
        mixed = self.attend_to(q[0], self.pieces(layer, chunks, self.position + 1), self.heads.scale)
        return np.asarray(mixed, np.float32)[None]

    # What you call.

    def feed(self, text: str) -> None:
        assert self.model.tokenizer
        for token in self.model.tokenizer.encode(text):
            self.logits = self.run(token)

    def recall_for(self, question: str) -> None:
        """Read the question on a copy, for its last query, and give the pool to the chunks that score best."""
        trial = copy.deepcopy(self, {id(self.model): self.model})
        trial.feed(question)
        chunks = self.unprotected()
        by_layer = [
            self.score(q, self.pieces(layer, chunks, self.position), self.heads.scale)
            for layer, q in trial.queries.items()
        ]
        self.scores = dict(zip(chunks, np.mean(by_layer, axis=0).tolist(), strict=True))
        best = sorted(chunks, key=self.scores.__getitem__, reverse=True)[: len(self.pool) - 3]
        for chunk in [each for each in self.block_of if each in chunks and each not in best]:
            self.page_out(chunk)
        for chunk in [each for each in best if each not in self.block_of]:
            self.page_in(chunk)

    def write(self, count: int) -> str:
        assert self.model.tokenizer
        tokens = []
        for _ in range(count):
            tokens.append(int(self.logits.argmax()))
            self.logits = self.run(tokens[-1])
        return self.model.tokenizer.decode(tokens)
