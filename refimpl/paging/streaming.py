"""Exact mode: attention to the chunks that are not in the pool, streamed from the host a piece at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from refimpl.cache_spec import Heads
from refimpl.ops.types import Array, Attended, BlockTable, Rows
from refimpl.paging.page_table import PageTable
from refimpl.paging.pager import Pager
from refimpl.paging.pool import Pool
from refimpl.paging.settings import Settings
from refimpl.paging.staging import NARROW_COPY_BYTES

PIECE_BYTES = 64 << 20  # copying this much to a GPU lasts as long as the layers between two attentions

Watch = Callable[[Array, Rows, int], None]  # is shown the queries, a piece's keys, and how many chunks came before it


class Piece(NamedTuple):
    """A streamed piece: as many absent chunks as fit one half of the double buffer."""

    chunks: int
    gather_in: Callable[[Array, int], None]  # copies them in: for each chunk a row of keys, then a row of values


def piece_chunks(layers: int, heads: Heads, settings: Settings) -> int:
    """How many chunks of one layer a streamed piece holds. It never takes more room than the pool."""
    room = NARROW_COPY_BYTES if settings.batch == 1 else PIECE_BYTES
    each = 2 * heads.kv_heads * settings.chunk * settings.format.row_bytes(heads.size)
    return max(1, min(room // each, layers * settings.blocks))


class Streamer:
    """A double buffer on the device: while attention reads one piece, the next is on its way to the other half.

    `order[turn]` is the paged layer that a forward pass's attention number `turn` reads. So the next piece can be
    prefetched even across layers and passes, and the copies never stop.
    """

    def __init__(self, pager: Pager, heads: Heads, order: list[int], watch: Watch) -> None:
        self._pager, self._device, self._order, self._scale = pager, pager.device, order, heads.scale
        settings, self._layers = pager.settings, len(pager.pool.keys)
        self._size = piece_chunks(self._layers, heads, settings)
        self.halves = [Pool(self._device, self._size, 1, heads, settings.chunk, settings.format) for _ in range(2)]
        # An absent chunk lies before every query, and its keys have RoPE already. So any early position will do.
        blocks = np.arange(self._size, dtype=np.int32)
        self._blocks, self._starts = self._device.upload(blocks), self._device.upload(blocks * settings.chunk)
        self._watch = watch
        self._cut_for: PageTable | None = None
        self._pieces: list[Piece] = []
        self._coming: tuple[int, int] | None = None  # the (turn, piece) that is on its way to `halves[0]`

    def attend(self, turn: int, q: Array, positions: Array) -> Attended:
        """Attend to the absent chunks alone, for the pass's attention number `turn`. q [T, H, D], positions [T]."""
        so_far = Attended(np.zeros_like(q, order="C"), np.full_like(q[:, :, 0], -np.inf, order="C"))
        self._device.unrecorded(partial(self._stream, so_far, turn, q, positions))
        return so_far

    def _stream(self, so_far: Attended, turn: int, q: Array, positions: Array) -> None:
        if self._cut_for is not self._pager.table:  # every change of residency makes a new table
            self._coming, self._pieces, self._cut_for = None, list(self._cut()), self._pager.table
        for piece, (count, _) in enumerate(self._pieces):
            if self._coming != (turn, piece):
                self._send(turn, piece)
            self._device.await_copies()
            arrived, last = self.halves[0], piece + 1 == len(self._pieces)
            self._coming, self.halves = None, self.halves[::-1]
            self._send(*((turn + 1) % len(self._order), 0) if last else (turn, piece + 1))
            table = BlockTable(self._blocks[:count], self._starts[:count])
            self._device.ops.attend_more(so_far, q, arrived.keys[0], arrived.values[0], table, positions, self._scale)
            self._watch(q, arrived.keys[0].of_blocks(slice(count)), piece * self._size)

    def _cut(self) -> Iterator[Piece]:
        table, host, key_bytes = self._pager.table, self._pager.host, self._pager.pool.key_bytes
        absent = [chunk for chunk in range(table.chunks) if chunk not in table.block_of]
        for first in range(0, len(absent), self._size):
            chunks = absent[first : first + self._size]
            yield Piece(len(chunks), self._device.gatherer([run.reshape(-1, key_bytes) for run in host.runs(chunks)]))

    def _send(self, turn: int, piece: int) -> None:
        """Start copying one layer of a piece to `halves[0]`: its codes, and then any scales."""
        half, (chunks, gather_in), layer = self.halves[0], self._pieces[piece], self._order[turn]
        rows, self._coming = half.memory.reshape(-1, half.key_bytes)[: 2 * chunks], None
        for start, size in [(0, half.code_bytes), (half.code_bytes, half.key_bytes - half.code_bytes)]:
            if size:
                gather_in(rows[:, start : start + size], self._layers * start + layer * size)  # as `Pool` lays them out
        self._coming = turn, piece
