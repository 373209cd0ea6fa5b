"""Ring buffers of the latest tokens' activations: queries for a policy, and layer outputs for DFlash."""

import math
from typing import NamedTuple

import numpy as np

from refimpl.device import Device
from refimpl.ops.types import Array, Rows
from refimpl.paging.settings import Settings


class Taps(NamedTuple):
    """A request to keep the outputs of some layers, for the last `positions` tokens."""

    layers: tuple[int, ...]
    width: int
    positions: int

    @property
    def row_shape(self) -> tuple[int, int]:
        """An output's shape as (heads, head size). It is split, as a GPU's `set_rows` takes heads of 512 at most."""
        head_size = math.gcd(self.width, 512)
        return self.width // head_size, head_size


NO_TAPS = Taps(layers=(), width=1, positions=0)


def recent_rows(wanted: int, settings: Settings) -> int:
    """A ring's size: the `wanted` positions, and room for a chunk or a probe that may yet be rewound."""
    return wanted + max(settings.chunk, settings.recent)


def stale_rows(size: int, length: int, wanted: int) -> np.ndarray:
    """bool [size]: the rows of a ring buffer that hold none of a text's last `wanted` positions."""
    return ~np.isin(np.arange(size), np.arange(max(length - wanted, 0), length) % size)


class Recent:
    """A float32 ring for each of several layers: position `p` is in row `p % size`.

    Each row is a block of its own, so that `set_rows` can write it.
    """

    def __init__(self, device: Device, layers: int, row_shape: tuple[int, int], size: int) -> None:
        self._device, self.size, self._row_shape = device, size, row_shape
        self.buffer = device.zeros((layers, size, row_shape[0], 1, row_shape[1]), np.float32)
        no_scales = device.zeros((size, row_shape[0], 1, 0), np.float16)
        self._rows = [Rows("f32", self.buffer[layer], no_scales) for layer in range(layers)]

    def slots(self, positions: np.ndarray) -> np.ndarray:
        """[T] -> [T]."""
        return positions % self.size

    def write(self, layer: int, x: Array, slots: Array) -> None:
        """A batch's rows [T, ...] at its slots. Of a batch that is longer than the ring, only the end is kept."""
        kept = slice(max(len(x) - self.size, 0), len(x))
        self._device.ops.set_rows(self._rows[layer], x[kept].reshape(-1, *self._row_shape), slots[kept], trusted=True)

    def read(self, positions: np.ndarray) -> Array:
        """A copy of the rows at positions [W], on the device: [layers, W, *row shape]."""
        return self.buffer[:, :, :, 0].take(self._device.upload(self.slots(positions)), axis=1)
