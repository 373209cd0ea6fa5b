"""Staging: bringing a policy the keys of any chunks, resident or not, through a device buffer of fixed size."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from refimpl.cache_spec import Heads
from refimpl.ops.types import Array, Rows
from refimpl.paging.pager import Pager
from refimpl.paging.pool import Pool
from refimpl.paging.settings import Settings

GROUP_BYTES = 32 << 20  # large enough that on a GPU the copy outlasts the kernel launches
NARROW_COPY_BYTES = 4 << 20  # with one-chunk batches, as on the CPU, there are no launches to hide
GROUP_CHUNKS = 32  # at most, so that a tiny model takes little


class Staged(NamedTuple):
    chunks: list[int]
    starts: Array  # their first positions, on the device: int32 [N]
    keys: Rows  # as they are stored, with the layers' heads side by side: [N, L * G, C, ...]


def group_chunks(key_bytes: int, settings: Settings) -> int:
    """How many chunks, with keys of this size each, a policy sees at a time."""
    room = NARROW_COPY_BYTES if settings.batch == 1 else GROUP_BYTES
    return max(1, min(GROUP_CHUNKS, room // key_bytes))


class Staging:
    """A double buffer on the device: while one half is being read, the next group is on its way to the other."""

    def __init__(self, pager: Pager, heads: Heads) -> None:
        self._pager, self._device, settings = pager, pager.device, pager.settings
        self._size, layers = group_chunks(pager.pool.key_bytes, settings), len(pager.pool.keys)
        self.halves = [
            Pool(self._device, self._size, layers, heads, settings.chunk, settings.format, keys_only=True)
            for _ in range(2)
        ]

    def keys_of(self, chunks: list[int]) -> Iterator[Staged]:
        """The chunks' keys, a group at a time. Each group's buffer is reused once the next is asked for."""
        groups = [chunks[first : first + self._size] for first in range(0, len(chunks), self._size)]
        fetches = (self._fetch(group, self.halves[number % 2]) for number, group in enumerate(groups))
        self._device.await_copies()  # an earlier caller may have stopped with a copy in flight
        following = next(fetches, None)
        while (current := following) is not None:
            self._device.await_copies()
            following = next(fetches, None)
            yield current

    def _fetch(self, chunks: list[int], half: Pool) -> Staged:
        pager, key_bytes = self._pager, half.block_bytes
        starts = self._device.upload(np.array(chunks, np.int32) * pager.settings.chunk)  # before the long copies
        place = 0
        for on_host, alike in groupby(chunks, pager.host.held.__contains__):
            if on_host:
                for run in pager.host.runs(list(alike)):
                    self._device.copy_in(half.memory[place : place + len(run)], run[:, :key_bytes])
                    place += len(run)
            else:
                for chunk in alike:
                    half.memory[place] = pager.pool.memory[pager.table.block_of[chunk], :key_bytes]
                    place += 1
        return Staged(chunks, starts, half.all_keys.of_blocks(slice(place)))
