"""Paging for a batch of many chunks, as a GPU's prefill has. A first reading can skip this file."""

from itertools import pairwise

from refimpl.paging.pager import Pager


class WideBatch:
    """The paging of one wide batch: `Pager.append`, with the forward pass between its two steps.

    The batch may evict chunks that its own earlier queries must still read. So its new chunks go to the pool's spare
    blocks, and the evicted ones stay where they are until `finish`.
    """

    def __init__(self, pager: Pager, count: int) -> None:
        self._pager = pager
        self._table, self._events = pager.plan(lambda table: table.append(count))
        self._leaving = {chunk: block for kind, chunk, block in self._events if kind == "page_out"}
        self.block_of = self._table.block_of | self._leaving  # of every chunk that the batch reads or writes

    def begin(self) -> None:
        pager, size = self._pager, self._table.chunk
        # Each eviction makes room for the chunk that opens next, and hides its victim from there on.
        until = {left.chunk: opened.chunk * size for left, opened in pairwise(self._events) if left.kind == "page_out"}
        if pager.settings.exact:  # nothing is hidden: an evicted chunk is read from its block until the batch ends
            until = {}
        shown = {chunk: block for chunk, block in self.block_of.items() if until.get(chunk) != pager.table.length}
        pager.resident.show(shown, {chunk: until[chunk] for chunk in shown.keys() & until})
        for chunk, block in self._leaving.items():
            if chunk < pager.table.length // size:  # it is complete, so its copy can run beside the forward pass
                pager.page_out(chunk, block)

    def finish(self) -> None:
        self._pager.carry_out("append", self._table, self._events)

    def abandon(self) -> None:
        self._pager.adopt(self._pager.table)
