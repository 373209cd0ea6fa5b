"""One model reading one text through its caches: running a batch, and rewinding."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np

from refimpl.batch_replay import BatchReplay
from refimpl.cache.footprint import cache_bytes
from refimpl.cache.model_cache import ModelCache, Watcher
from refimpl.cache.recent import NO_TAPS, Recent, Taps
from refimpl.cache.shares import NO_SHARES, faded
from refimpl.models.model import Model, checked_model
from refimpl.ops.types import Array
from refimpl.paging.host_store import HostStore
from refimpl.paging.page_table import PageTable
from refimpl.paging.pager_state import pager_state, restore_pager
from refimpl.paging.settings import Settings
from refimpl.support.errors import KVFlashError, token_ids
from refimpl.support.interrupts import uninterrupted
from refimpl.support.memory import format_bytes, total_host_memory
from refimpl.support.tensor_file import Tensors, expect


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
    size, free = cache_bytes(model.layout, settings), model.device.free_memory()
    if free is None:  # the CPU, where a full cache takes memory only as its text grows
        free = total_host_memory() if settings.pool else size
    if size <= free:
        with suppress(MemoryError):
            return ModelCache(model.device, model.layout, settings, watcher, taps)
    raise KVFlashError(
        f"a cache of {format_bytes(size)} does not fit on the {model.device.description}; "
        f"lower {'max_ctx' if settings.pool is None else 'the pool'} or the batch, or use a smaller KV format"
    )


def _forward(model: Model, cache: ModelCache) -> tuple[Array, Array]:
    """Run the batch given to `cache.begin_batch` -> its hidden states [T, E], and its last token's logits [V]."""
    hidden = model.forward(cache.ids, cache)
    return hidden, model.logits(hidden[-1:])[0]


@dataclass(frozen=True, eq=False)
class Mark:
    """A point in a text to rewind to. It needs no copy of K or V: earlier rows never change, later ones are masked."""

    length: int
    resident: list[int]
    scores: dict[int, float]
    logits: np.ndarray | None
    buffers: dict[str, Array]
    shares: np.ndarray = field(default_factory=NO_SHARES.copy)


START = Mark(0, [], {}, None, {"recurrent": np.zeros((), np.float32)})  # the empty text


class Parked(NamedTuple):
    """A text that has been set aside on the host, so that the pool can serve another."""

    host: HostStore
    tokens: list[int]
    end: Mark  # at the text's end; it holds the rings and the recurrent state
    chunk_size: int

    def up_to(self, mark: Mark) -> "Parked":
        """A copy of the text before one of its marks."""
        host = self.host.copy(-(-mark.length // self.chunk_size))
        return Parked(host, self.tokens[: mark.length], mark, self.chunk_size)


class Sequence:
    """One model reading one text. It does not check its ids, and knows nothing of policies or sampling."""

    def __init__(self, model: Model, settings: Settings, watcher: Watcher | None = None, taps: Taps = NO_TAPS) -> None:
        self.model, self.settings, self.device = model, settings, model.device
        self.cache = _allocate(model, settings, watcher, taps)
        self.pager = self.cache.pager
        # On a GPU a one-token step is a CUDA graph. Streaming adds work to a step, so it has a graph of its own.
        step = partial(_forward, model, self.cache)
        self._decode = {streams: model.device.replayable(step) for streams in (False, True)}
        self._prefill = BatchReplay(step, self.cache)
        self.marks: WeakSet[Mark] = WeakSet()  # those that can still be rewound to
        self.tokens: list[int] = []
        self.logits: Array | None = None  # for the next token, on the device, where it is sampled: [V]
        self.shares = NO_SHARES  # each chunk's, of recent attention, where that was measured: [up to N]

    @property
    def table(self) -> PageTable:
        return self.pager.table

    def reset(self) -> None:
        with uninterrupted():
            self.cache.reset()
            self.marks.clear()
            self.tokens, self.logits, self.shares = [], None, NO_SHARES

    def next_logits(self) -> Array:
        if self.logits is None:
            raise KVFlashError("there is nothing to continue; feed a prompt first")
        return self.logits

    def check_room(self, length: int) -> None:
        """Refuse, before any work, a text that would be too long for `max_ctx` or for the host's memory."""
        check_length(length, self.settings, self.model)
        self.pager.check_room(length)

    def latest_queries(self, count: int) -> Array:
        """The queries of the last `count` tokens, or of all if there are fewer: [L, W, H, D]."""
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
        with self._prefill.reading(len(ids)):
            while done < len(ids):
                room = self.settings.batch_positions - len(self.tokens) % self.settings.batch_positions
                self.run(ids[done : done + room], rows)
                done += room
                yield len(self.tokens)

    def run(self, ids: list[int], rows: list[np.ndarray] | None = None) -> None:
        """Run one batch; a failure changes nothing. Each token's logits [V] are appended to `rows`, if it is given."""
        with self.atomic_batch(len(ids)):
            self.cache.begin_batch(ids)
            hidden, last = self._decode[self.cache.streams]() if len(ids) == 1 else self._prefill.run()
            logits = last.copy()  # a CUDA graph overwrites its output at the next replay
            if rows is not None:
                rows += [*self._logits_of(hidden[:-1]), self.device.download(logits)]
            shares = self.measured_shares()
            with uninterrupted():
                self.cache.commit_batch()
                self.shares = self.shares if shares is None else faded(self.shares, shares)
                self.tokens += ids
                self.logits = logits

    def measured_shares(self) -> np.ndarray | None:
        """Of the pass that has just run, for the chunks that were complete before it: [T, chunks]."""
        return self.cache.meter.take(len(self.tokens) // self.settings.chunk) if self.cache.meter else None

    def mark(self, far: bool = True) -> Mark:
        """A point to rewind to. A `far` mark copies the rings and the recurrent state to the host. A near one allows
        a rewind of `settings.recent` tokens at most. The rings have room for those, so it copies only the state.
        """
        buffers = self.cache.fixed_buffers()
        if far:
            copies = {name: self.device.download(buffer) for name, buffer in buffers.items()}
        else:
            copies = {"recurrent": buffers["recurrent"].copy()}
        logits = None if self.logits is None else self.device.download(self.logits)
        self.marks.add(
            mark := Mark(len(self.tokens), self.table.resident(), self.table.scores, logits, copies, self.shares)
        )
        return mark

    def check_mark(self, mark: object) -> None:
        if mark is not START and not (isinstance(mark, Mark) and mark in self.marks):
            raise KVFlashError("that is no mark of this text, or a rewind or reset has passed it; take one with mark()")

    def rewind(self, mark: Mark) -> None:
        """Take back everything since the mark."""
        with uninterrupted():
            self.pager.rewind(mark.length, mark.resident, mark.scores)
            self._write_buffers(mark.buffers)
            del self.tokens[mark.length :]
            self.shares = mark.shares
            self.marks -= {later for later in self.marks if later.length > mark.length}
            self.logits = None if mark.logits is None else self.device.upload(mark.logits)

    def park(self) -> Parked:
        end = self.mark()
        return Parked(self.pager.give_up_text(), list(self.tokens), end, self.settings.chunk)

    def unpark(self, parked: Parked, marks: list[Mark]) -> None:
        """Give an empty sequence the text, with nothing resident. A rewind to `parked.end` then brings that back."""
        self.pager.host, self.table.length, self.tokens = parked.host, len(parked.tokens), parked.tokens
        self.marks |= {parked.end, *marks}

    @contextmanager
    def tentatively(self, count: int) -> Iterator[None]:
        """Rewind whatever is fed inside the `with`, which must be `count` tokens at most."""
        mark = self.mark(far=count > self.settings.recent)
        try:
            yield
        finally:
            self.rewind(mark)

    def probe(self, ids: list[int]) -> Array:
        """Run the ids for their queries alone, and take everything else back -> [L, len(ids), H, D]."""
        parts, kept = [], self.cache.queries.size
        with self.tentatively(len(ids)):
            for first in range(0, len(ids), kept):
                for _ in self.feed(part := ids[first : first + kept]):
                    pass
                parts.append(self.latest_queries(len(part)))
        return np.concatenate(parts, axis=1)

    def state(self) -> Tensors:
        """All that a snapshot needs. The chunks are fetched as they are written, so write it at once."""
        buffers = self.cache.saved_buffers() | ({"shares": self.shares} if self.shares.size else {})
        logits = np.empty(0, np.float32) if self.logits is None else self.device.download(self.logits)
        return {"tokens": np.array(self.tokens, np.int32), "logits": logits, **buffers, **pager_state(self.pager)}

    def restore(self, state: Tensors) -> None:
        """Fill an empty sequence from what `state` gave. If that fails, it is still empty."""
        tokens = token_ids(expect(state, "tokens", np.int32).tolist(), self.model.vocab_size)
        self.check_room(len(tokens))
        logits = self.device.upload(expect(state, "logits", np.float32, (self.model.vocab_size,))) if tokens else None
        buffers = {name: expect(state, name, own.dtype, own.shape) for name, own in self.cache.fixed_buffers().items()}
        shares = expect(state, "shares", np.float32) if "shares" in state else NO_SHARES
        if len(shares) > len(tokens) // self.settings.chunk:
            raise KVFlashError("it has shares of attention for chunks that it lacks")
        with uninterrupted():
            restore_pager(self.pager, state, len(tokens))
            self._write_buffers(buffers)
            self.tokens, self.logits, self.shares = tokens, logits, shares

    @contextmanager
    def atomic_batch(self, count: int) -> Iterator[None]:
        """Around a batch of `count` tokens: if it ends without adding them, the caches are rolled back."""
        length, kept = len(self.tokens), []
        before = self.table  # an eviction replaces the table with a copy, so this one keeps what was resident
        try:
            if count > self.settings.chunk:  # the batch could overwrite rows that a rollback needs
                kept = [(ring.buffer, ring.buffer.copy()) for ring in (self.cache.queries, self.cache.features)]
            yield
        except MemoryError as error:
            cure = "the pool or the batch" if self.settings.batch > 1 else "the pool"
            raise KVFlashError(f"the {self.device.description} ran out of memory; lower {cure}") from error
        finally:
            if len(self.tokens) == length:
                with uninterrupted():
                    self.cache.abandon_batch()
                    if self.table.length > length:
                        self.pager.rewind(length, before.resident(), before.scores)
                    for buffer, copy in kept:
                        buffer[...] = copy

    def _logits_of(self, hidden: Array) -> Iterator[np.ndarray]:
        """[T, E] -> each token's [V]. A chunk at a time, as a wide batch's logits could fill the device."""
        for first in range(0, len(hidden), self.settings.chunk):
            yield from self.device.download(self.model.logits(hidden[first : first + self.settings.chunk]))

    def _latest(self, ring: Recent, count: int) -> Array:
        return ring.read(np.arange(max(len(self.tokens) - count, 0), len(self.tokens)))

    def _write_buffers(self, copies: dict[str, Array]) -> None:
        for name, copy in copies.items():
            if not isinstance(copy, np.ndarray):  # it is on a GPU already
                self.cache.fixed_buffers()[name][...] = copy
            elif (buffer := self.cache.fixed_buffers()[name]).size:
                self.device.write(buffer, np.broadcast_to(copy, buffer.shape))
