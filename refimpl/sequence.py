"""One model with its caches, reading one text: feed, and rewind."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from refimpl.errors import KVFlashError, token_ids
from refimpl.interrupts import uninterrupted
from refimpl.memory import format_bytes, total_host_memory
from refimpl.models.model import Model, checked_model
from refimpl.ops.types import Array
from refimpl.paging.cache import ModelCache, Watcher
from refimpl.paging.page_table import PageTable
from refimpl.paging.recent import NO_TAPS, Recent, Taps
from refimpl.paging.settings import Settings
from refimpl.paging.sizing import footprint
from refimpl.paging.snapshot import expect
from refimpl.paging.tensor_file import Tensors
from refimpl.token_tree import TokenTree
from refimpl.verifier import Verifier


def settings_for(
    model: Model, pool: int | None, kv: str | None, max_ctx: int | None, batch: int | None = None, **others: Any
) -> Settings:
    """Settings that suit this model. None for `kv`, `max_ctx` or `batch` takes the device's or the model's own."""
    checked_model(model)
    kv = model.device.defaults.kv if kv is None else kv
    settings = Settings(pool, kv, model.max_ctx if max_ctx is None else max_ctx, **others)
    settings = replace(settings, batch=model.device.defaults.batch(settings.chunk) if batch is None else batch)
    if settings.max_ctx > model.max_ctx:
        raise KVFlashError(f"max_ctx {settings.max_ctx:,} is beyond this model's limit of {model.max_ctx:,} tokens")
    return settings


def check_length(length: int, settings: Settings, model: Model) -> None:
    if length > settings.max_ctx:
        cure = "shorten it or raise max_ctx (--max-ctx)" if settings.max_ctx < model.max_ctx else "shorten it"
        raise KVFlashError(f"the text would be {length:,} tokens long, and max_ctx is {settings.max_ctx:,}; {cure}")


def _allocate(model: Model, settings: Settings, watcher: Watcher | None, taps: Taps) -> ModelCache:
    cost, free = footprint(model.layout, settings), model.device.free_memory()
    size = settings.blocks * settings.chunk * cost.per_token + cost.fixed
    if size <= (total_host_memory() if free is None else free):
        with suppress(MemoryError):
            return ModelCache(model.device, model.layout, settings, watcher, taps)
    raise KVFlashError(
        f"a cache of {format_bytes(size)} does not fit on the {model.device.description}; "
        f"lower {'max_ctx' if settings.pool is None else 'the pool'} or the batch, or use a smaller KV format"
    )


def _forward(model: Model, cache: ModelCache) -> tuple[Array, Array]:
    """The batch that the cache has been readied for -> its hidden states [T, E], and its last token's logits [V]."""
    hidden = model.forward(cache.ids, cache)
    return hidden, model.logits(hidden[-1:])[0]


class Mark(NamedTuple):
    length: int
    resident: list[int]
    scores: dict[int, float]
    logits: np.ndarray | None
    buffers: dict[str, np.ndarray]


START = Mark(0, [], {}, None, {"recurrent": np.zeros((), np.float32)})  # of every sequence


class Sequence:
    """It knows nothing of policies or sampling, and takes its ids on trust. `Context` is the checked way in."""

    def __init__(
        self,
        model: Model,
        settings: Settings,
        watcher: Watcher | None = None,
        taps: Taps = NO_TAPS,
        tree_nodes: int = 1,
    ) -> None:
        self.model, self.settings, self.device = model, settings, model.device
        self.cache = _allocate(model, settings, watcher, taps)
        self.pager = self.cache.pager
        self._decode = model.device.replayable(partial(_forward, model, self.cache))
        self._verifier = Verifier(model, self.cache, tree_nodes)
        self.tokens: list[int] = []
        self.logits: Array | None = None  # for the next token, on the device, where it is sampled: [V]

    @property
    def table(self) -> PageTable:
        return self.pager.table

    def reset(self) -> None:
        with uninterrupted():
            self.cache.reset()
            self._verifier.forget()
            self.tokens, self.logits = [], None

    def next_logits(self) -> Array:
        if self.logits is None:
            raise KVFlashError("there is nothing to continue; feed a prompt first")
        return self.logits

    def check_room(self, length: int) -> None:
        """Refuse, before any work, a text that would be too long for `max_ctx` or for the host's memory."""
        check_length(length, self.settings, self.model)
        self.pager.check_room(length)

    def latest_queries(self, count: int) -> Array:
        """Of the last `count` tokens, or of all if there are fewer: [L, W, H, D]. W is `lookahead` at most."""
        return self._latest(self.cache.queries, count)

    def latest_features(self) -> Array:
        """The tapped layers' outputs, side by side, oldest first: [positions, layers * E]."""
        by_layer = self._latest(self.cache.features, self.cache.taps.positions)
        return by_layer.swapaxes(0, 1).reshape(by_layer.shape[1], -1)

    def feed(self, ids: list[int], rows: list[np.ndarray] | None = None) -> Iterator[int]:
        """Run the ids batch by batch, yielding the text's length after each. `rows` is as in `run`.

        Batches end at fixed positions, so the same calls give the same bits whatever the pool.
        """
        done = 0
        while done < len(ids):
            room = self.settings.width - len(self.tokens) % self.settings.width
            self.run(ids[done : done + room], rows)
            done += room
            yield len(self.tokens)

    def run(self, ids: list[int], rows: list[np.ndarray] | None = None) -> None:
        """One batch. If it fails, it has not happened. `rows` is given the logits after each token, on the host."""
        with self._whole_or_not_at_all(len(ids)):
            self.cache.begin_batch(ids)
            hidden, last = self._decode() if len(ids) == 1 else _forward(self.model, self.cache)
            logits = last.copy()  # a graph writes the same place next time
            if rows is not None:
                rows += [*self._logits_of(hidden[:-1]), self.device.download(logits)]
            with uninterrupted():
                self.pager.end_batch()
                self.cache.recurrent.commit()
                self.tokens += ids
                self.logits = logits

    def verify(self, tree: TokenTree) -> None:
        """Run a token and guesses after it in one pass, but keep only that token. `accept` may add more.

        The deepest guess must lie in the token's chunk, so that a wrong guess can never cause an eviction.
        """
        with self._whole_or_not_at_all(1):
            self.pager.append(1)
            self._verifier.run(len(self.tokens), tree)
            self._keep(0, tree.tokens[0])

    def accept(self, token: int) -> bool:
        """If the last `verify` guessed this token, add it with no further pass. If not, drop the other guesses."""
        node = self._verifier.node_for(token)
        if node is None:
            self.drop_guesses()
        else:
            self._keep(node, token)
        return node is not None

    def drop_guesses(self) -> None:
        self._settle()
        self._verifier.forget()

    def mark(self, far: bool = True) -> Mark:
        """A point to rewind to. No chunk is copied: rows before the mark never change, and later ones get hidden.

        Rings and recent queries have room for `settings.lookahead` tokens that are taken back, so only a mark
        that must reach further than that, a `far` one, needs a copy of them.
        """
        self._settle()
        buffers = self.cache.fixed_buffers()
        copies = {name: self.device.download(buffers[name]) for name in (buffers if far else ["recurrent"])}
        logits = None if self.logits is None else self.device.download(self.logits)
        return Mark(len(self.tokens), self.table.resident(), self.table.scores, logits, copies)

    def rewind(self, mark: Mark) -> None:
        """Take back everything since the mark. Marks made after it are void."""
        with uninterrupted():
            self.pager.rewind(mark.length, mark.resident, mark.scores)
            self._write_buffers(mark.buffers)
            del self.tokens[mark.length :]
            self._verifier.forget()
            self.logits = None if mark.logits is None else self.device.upload(mark.logits)

    @contextmanager
    def tentatively(self) -> Iterator[None]:
        """Whatever is fed inside the block, `settings.lookahead` tokens at most, is taken back after it."""
        mark = self.mark(far=False)
        try:
            yield
        finally:
            self.rewind(mark)

    def state(self) -> Tensors:
        """All that a snapshot needs. The chunks are fetched as they are written, so write it at once."""
        self._settle()
        buffers = {name: self.device.download(buffer) for name, buffer in self.cache.fixed_buffers().items()}
        logits = np.empty(0, np.float32) if self.logits is None else self.device.download(self.logits)
        return {"tokens": np.array(self.tokens, np.int32), "logits": logits, **buffers, **self.pager.state()}

    def restore(self, state: Tensors) -> None:
        """Fill an empty sequence from what `state` gave. If that fails, it is still empty."""
        tokens = token_ids(expect(state, "tokens", np.int32).tolist(), self.model.vocab_size)
        self.check_room(len(tokens))
        logits = self.device.upload(expect(state, "logits", np.float32, (self.model.vocab_size,))) if tokens else None
        buffers = {name: expect(state, name, own.dtype, own.shape) for name, own in self.cache.fixed_buffers().items()}
        with uninterrupted():
            self.pager.restore(state, len(tokens))
            self._write_buffers(buffers)
            self.tokens, self.logits = tokens, logits

    @contextmanager
    def _whole_or_not_at_all(self, count: int) -> Iterator[None]:
        """Around a batch of `count` tokens. If they do not get added, the caches go back to where they were."""
        self.drop_guesses()
        length, kept = len(self.tokens), []
        opens_chunk = self.settings.chunks_in(length + count) > self.table.chunks
        resident = self.table.resident() if opens_chunk else None  # only then can it change
        try:
            if count > self.settings.chunk:  # these rings have no room for more that might be taken back
                kept = [(ring.buffer, ring.buffer.copy()) for ring in (self.cache.queries, self.cache.features)]
            yield
        except MemoryError as error:
            cure = "the pool or the batch" if self.settings.batch > 1 else "the pool"
            raise KVFlashError(f"the {self.device.description} ran out of memory; lower {cure}") from error
        finally:
            if self.table.length > len(self.tokens):
                with uninterrupted():
                    self.pager.end_batch()
                    resident = self.table.resident() if resident is None else resident
                    self.pager.rewind(length, resident, self.table.scores)
                    for buffer, copy in kept:
                        buffer[...] = copy

    def _logits_of(self, hidden: Array) -> Iterator[np.ndarray]:
        """[T, E] -> each token's [V]. A chunk at a time, as a wide batch's logits could fill the device."""
        for first in range(0, len(hidden), self.settings.chunk):
            yield from self.device.download(self.model.logits(hidden[first : first + self.settings.chunk]))

    def _keep(self, node: int, token: int) -> None:
        logits = self._verifier.logits_after(node)
        with uninterrupted():
            self._verifier.accept(node)
            self.tokens.append(token)
            self.pager.append(len(self.tokens) - self.table.length)  # the root has its place already
            self.logits = logits

    def _latest(self, ring: Recent, count: int) -> Array:
        self._settle()
        return ring.read(np.arange(max(len(self.tokens) - count, 0), len(self.tokens)))

    def _settle(self) -> None:
        """Accepted guesses reach the cache late, so whatever reads the cache calls this first."""
        with uninterrupted():
            self._verifier.settle()

    def _write_buffers(self, copies: dict[str, np.ndarray]) -> None:
        for name, copy in copies.items():
            if (buffer := self.cache.fixed_buffers()[name]).size:
                self.device.write(buffer, np.broadcast_to(copy, buffer.shape))
