"""Exact mode reads every chunk in every pass, so it can measure each chunk's true share of the attention."""

import numpy as np

from refimpl.cache_spec import Heads
from refimpl.ops.types import Array, Attended, Rows
from refimpl.paging.pager import Pager
from refimpl.paging.settings import Settings

MOST_QUERIES = 32  # in a pass that is measured: the end of a question, or a round of guesses
FADING = 0.5 ** (1 / 8)  # a query counts half as much 8 tokens later
NO_SHARES = np.zeros(0, np.float32)


def faded(shares: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """A running sum of shares [N], after those of more queries [T, at least N], the latest last."""
    weights = np.float32(FADING) ** np.arange(len(queries), -1, -1, dtype=np.float32)
    return weights @ np.vstack([np.pad(shares, (0, queries.shape[1] - len(shares))), queries])


def meter_floats(heads: Heads, settings: Settings) -> tuple[int, int]:
    """The sizes of a meter's two buffers. Each has a row for every block of the pool, and then every absent chunk."""
    rows = settings.spare + max(settings.chunks_in(settings.max_ctx), settings.blocks)
    return rows * MOST_QUERIES * heads.query_heads, rows * MOST_QUERIES


class ShareMeter:
    """Adds up shares over the layers of one pass. A share is known only at a layer's end, with the softmax's total."""

    def __init__(self, pager: Pager, heads: Heads, blocks_at_once: int) -> None:
        self._pager, self._ops, self._scale, self._step = pager, pager.device.ops, heads.scale, blocks_at_once
        self.buffers = [pager.device.zeros((size,), np.float32) for size in meter_floats(heads, pager.settings)]
        self.wanted = False  # by whoever starts the pass
        self._blocks, self._rows, self._layers = len(pager.pool.memory), 0, 0

    def see_absent(self, q: Array, keys: Rows, before: int) -> None:
        """A streamed piece, which has `before` absent chunks before it. q [T, H, D]."""
        if self.wanted and len(q) <= MOST_QUERIES:
            self._rows = self._weigh(q, keys, self._blocks + before)

    def end_layer(self, is_first: bool, q: Array, resident: Rows, attended: Attended) -> None:
        if not self._rows:
            return
        for first in range(0, self._blocks, self._step):
            self._weigh(q, resident.of_blocks(slice(first, first + self._step)), first)
        if is_first:
            self._layers, self._table = 0, self._pager.table
            self._shares = self.buffers[1][: self._rows * len(q)].reshape(self._rows, len(q))
            self._shares.fill(0)
        self._ops.add_shares(self._shares, self._log_mass(q, self._rows), attended.log_mass)
        self._rows, self._layers = 0, self._layers + 1

    def take(self, chunks: int) -> np.ndarray | None:
        """The last pass's shares of the first `chunks` chunks, [T, chunks], once. None if it was not measured."""
        if not self._layers:
            return None
        layers, self._layers = self._layers, 0
        rows = np.full(self._table.chunks, -1)
        rows[list(self._table.block_of)] = list(self._table.block_of.values())
        rows[rows < 0] = np.arange(self._blocks, len(self._shares))
        return self._pager.device.download(self._shares)[rows[:chunks]].T / np.float32(layers)

    def forget(self) -> None:
        """A pass may have failed half way."""
        self._rows = self._layers = 0

    def _weigh(self, q: Array, keys: Rows, first: int) -> int:
        stop = first + len(keys.codes)
        self._log_mass(q, stop)[first:] = self._ops.chunk_masses(q, keys, self._scale)
        return stop

    def _log_mass(self, q: Array, rows: int) -> Array:
        """[rows, T, H]."""
        return self.buffers[0][: rows * q.shape[0] * q.shape[1]].reshape(rows, *q.shape[:2])
