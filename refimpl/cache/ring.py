"""The cache of sliding-window layers: a small pool that needs no page table, as nothing old is ever wanted."""

import numpy as np

from refimpl.cache_spec import Sliding
from refimpl.device import Device
from refimpl.ops.formats.kv import FORMATS, KVFormat
from refimpl.paging.pool import DeviceTable, Pool
from refimpl.paging.settings import Settings


def ring_format(settings: Settings) -> KVFormat:
    """Rings are small and fixed, so quantising them would cost precision and save little."""
    return FORMATS["f32" if settings.kv == "f32" else "f16"]


def ring_blocks(window: int, settings: Settings) -> int:
    """A ring's size: the window before a batch's first position, the batch, and the chunks that a rewind may undo.

    With less, a batch or a probe would overwrite rows that an earlier query still needs.
    """
    return settings.chunks_in(window - 1) + settings.batch + settings.chunks_in(settings.recent)


class Ring:
    """A ring buffer of chunks: chunk `c` lives in block `c % blocks`. The causal mask hides rewound rows."""

    def __init__(self, device: Device, layers: int, memory: Sliding, settings: Settings) -> None:
        self.window, self.chunk_size = memory.window, settings.chunk
        self.blocks = ring_blocks(memory.window, settings)
        self.pool = Pool(device, self.blocks, layers, memory.heads, settings.chunk, ring_format(settings))
        self.in_window = DeviceTable(device, self.blocks, settings.chunk)
        self._shown = range(0)

    def slots(self, positions: np.ndarray) -> np.ndarray:
        """[T] -> [T]."""
        return positions % (self.blocks * self.chunk_size)

    def slide_to(self, first: int, last: int) -> None:
        """List the chunks that a batch from position `first` to `last` can see."""
        chunks = range(max(first - self.window + 1, 0) // self.chunk_size, last // self.chunk_size + 1)
        if chunks != self._shown:
            self._shown = range(0)  # so that an interruption here cannot leave `_shown` wrong
            self.in_window.show({chunk: chunk % self.blocks for chunk in chunks})
            self._shown = chunks
