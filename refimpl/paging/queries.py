"""The latest queries of each paged layer, which tell a policy what the text is looking for."""

import numpy as np

from refimpl.device import Device
from refimpl.layout import Heads
from refimpl.ops.types import Array, Rows
from refimpl.paging.settings import Settings


def query_rows(settings: Settings) -> int:
    """The queries that a policy may ask for, and beyond them a batch or a probe that may yet be taken back."""
    return settings.lookahead + max(settings.chunk, settings.lookahead)


class RecentQueries:
    """A ring: position `p` is in row `p % size`. Each row is a block of its own, so `set_rows` can write it."""

    def __init__(self, device: Device, layers: int, heads: Heads, settings: Settings) -> None:
        self._device, self._size = device, query_rows(settings)
        self.buffer = device.zeros((layers, self._size, heads.query_heads, 1, heads.size), np.float32)
        no_scales = device.zeros((self._size, heads.query_heads, 1, 0), np.float16)
        self.rows = [Rows("f32", self.buffer[layer], no_scales) for layer in range(layers)]

    def slots(self, positions: np.ndarray) -> np.ndarray:
        """[T] -> [T]."""
        return positions % self._size

    def read(self, positions: np.ndarray) -> Array:
        """A copy of the queries at positions [W], after RoPE: [L, W, H, D], on the device."""
        return self.buffer[:, :, :, 0].take(self._device.upload(self.slots(positions)), axis=1)
