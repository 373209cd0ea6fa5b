"""Writing down what a context's pager does, as a trace."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, BinaryIO

import xxhash

from refimpl.conformance.pagers.trace_format import FORMAT, VERSION, written_score
from refimpl.context import Context
from refimpl.paging.listener import Listener
from refimpl.paging.page_table import Event
from refimpl.policies.drafter.bridge import chunk_texts
from refimpl.support.errors import FilePath, KVFlashError
from refimpl.support.output_files import Kind, replacing, writing

TRACE = Kind("a trace", rb'\s*\{[^\n]*"format": ?"%s"' % FORMAT.encode())


@contextmanager
def tracing(context: Context, path: FilePath, *, digests: bool = False, text: bool = True) -> Iterator[None]:
    """Trace whatever the block does to the context. The trace is whole however the block ends.

    `digests` hashes each chunk as it moves, for which a GPU has to wait. `text` adds each chunk's text at the end,
    if the model has a tokenizer.
    """
    tokenizer = context.model.tokenizer
    if isinstance(context.listener, TraceWriter):
        raise KVFlashError("this context is being traced already")
    TRACE.refuse_others(path)
    with writing(path):
        output = ExitStack()  # the trace is kept if the block fails, but not if writing it does
        file = output.enter_context(replacing(path))
    context.listen(writer := TraceWriter(context, file, digests))
    try:
        yield
    finally:
        context.listen(Listener())
        with writing(path), output:
            if text and tokenizer:
                for chunk, words in enumerate(chunk_texts(context.tokens, tokenizer, context.settings.chunk)):
                    writer.write(event="text", chunk=chunk, text=words)
            if writer.failure:
                raise writer.failure


class TraceWriter(Listener):
    def __init__(self, context: Context, file: BinaryIO, digests: bool) -> None:
        self._pager, self._file, self._digests = context.sequence.pager, file, digests
        self._settled_at = -1  # the position of the last reselect, pin or restore, which a `rewind` cannot undo
        self.failure: OSError | None = None  # kept for the end, as a listener must not raise
        s = context.settings
        sizes = {"blocks": s.blocks, "chunk": s.chunk, "sinks": s.sinks, "tail": s.tail, "spare": s.spare}
        title = f"{context.model.name}, policy {context.policy_name}, {s.kv}"
        self.write(format=FORMAT, version=VERSION, **sizes, full_cache=s.pool is None, tau=s.tau, title=title)
        if len(context) or self._pager.table.pinned:
            self.restored()

    def write(self, **line: Any) -> None:
        try:
            self._file.write(json.dumps(line).encode() + b"\n")
        except OSError as error:
            self.failure = self.failure or error

    @contextmanager
    def change(self, cause: str, events: list[Event], **details: Any) -> Iterator[None]:
        leaving = {event: self._digest(event) for event in events if event.kind == "page_out"}
        yield
        position = self._pager.table.length
        if cause == "rewind" and position <= self._settled_at:
            self.restored()
            return
        if cause == "reselect":
            details["scores"] = [written_score(score) for score in details["scores"]]
        if cause in ("reselect", "pin"):
            self._settled_at = position
        if cause != "append":
            self.write(event=cause, position=position, **details)
        starts = (event.chunk * self._pager.settings.chunk for event in events if event.kind == "open")
        at = next(starts, position)
        for event in events:
            if event.kind != "close":  # a rewind implies it
                self._write_move(event, at, leaving[event] if event in leaving else self._digest(event))
            if event.kind == "open":
                at = next(starts, position)

    def restored(self) -> None:
        table = self._pager.table
        self._settled_at, scores = table.length, [written_score(score) for score in table.scores.values()]
        self.write(
            event="restore", position=table.length, pinned=sorted(table.pinned), scored=[*table.scores], scores=scores
        )
        for chunk in table.resident():
            event = Event("page_in", chunk, table.block_of[chunk])
            self._write_move(event, table.length, self._digest(event))

    def countdown(self, tokens: int) -> None:
        self.write(event="countdown", position=self._pager.table.length, tokens=tokens)

    def generated(self) -> None:
        self.write(event="generate", position=self._pager.table.length)

    def _write_move(self, event: Event, position: int, digest: dict[str, str]) -> None:
        self.write(event=event.kind, position=position, chunk=event.chunk, block=event.block, **digest)

    def _digest(self, event: Event) -> dict[str, str]:
        """Of the block in the pool, at both ends of the trip, so that it covers both copies."""
        if not self._digests or event.kind == "open":
            return {}
        stored = self._pager.device.download(self._pager.pool.memory[event.block])
        return {"digest": xxhash.xxh3_64_hexdigest(stored.data)}
