"""Blocks of keys and values on the device."""

import math
from collections.abc import Mapping

import numpy as np

from refimpl.cache_spec import Heads
from refimpl.device import Device
from refimpl.ops.formats.kv import KVFormat
from refimpl.ops.types import BlockTable, Rows

NEVER = 2**31 - 1  # a position that no text reaches


class Pool:
    """The device's KV memory, in blocks. A block is one run of bytes, so that a chunk moves in one copy:

        | keys: codes of each layer, scales of each layer | values: the same |

    Keys come first and together, so that a policy can fetch them without the values.
    """

    def __init__(
        self, device: Device, blocks: int, layers: int, heads: Heads, chunk: int, kv: KVFormat, keys_only: bool = False
    ) -> None:
        self.key_bytes = layers * heads.kv_heads * chunk * kv.row_bytes(heads.size)
        self.block_bytes = self.key_bytes if keys_only else 2 * self.key_bytes
        self.memory = device.zeros((blocks, self.block_bytes), np.uint8)

        codes_shape = (layers * heads.kv_heads, chunk, kv.codes_per_row(heads.size))
        scales_shape = (layers * heads.kv_heads, chunk, kv.scales_per_row(heads.size))
        self._heads, self._chunk_size = layers * heads.kv_heads, chunk
        self.code_bytes = math.prod(codes_shape) * np.dtype(kv.code_dtype).itemsize

        def rows_at(offset: int) -> Rows:
            codes = device.view(self.memory, offset, codes_shape, kv.code_dtype)
            return Rows(kv.name, codes, device.view(self.memory, offset + self.code_bytes, scales_shape, np.float16))

        self.all_keys = rows_at(0)  # the layers' heads side by side: [B, L * G, C, ...]
        self.keys = by_layer(self.all_keys, layers)
        self.values = [] if keys_only else by_layer(rows_at(self.key_bytes), layers)

    def blank(self, blocks: np.ndarray, slots: np.ndarray) -> None:
        """In a host copy of some blocks, uint8 [B, block bytes], zero the rows where `slots`, bool [B * C], is set."""
        block, row = np.divmod(np.flatnonzero(slots), self._chunk_size)
        edges = [self.code_bytes, self.key_bytes, self.key_bytes + self.code_bytes]
        for part in np.split(blocks, edges, axis=1):  # the keys' codes and scales, then the values'
            part.reshape(len(blocks), self._heads, self._chunk_size, -1)[block, :, row] = 0


def by_layer(rows: Rows, layers: int) -> list[Rows]:
    """[B, L * G, C, ...] -> a view [B, G, C, ...] for each layer."""
    kv_heads = rows.codes.shape[1] // layers
    return [rows.of_heads(slice(layer * kv_heads, (layer + 1) * kv_heads)) for layer in range(layers)]


class DeviceTable:
    """The *block table*: the page table as attention reads it, in a device buffer that a CUDA graph can reuse."""

    def __init__(self, device: Device, blocks: int, chunk: int) -> None:
        self._device, self._chunk_size = device, chunk
        self._buffer = device.zeros((3, blocks), np.int32)
        self.show({})

    def show(self, block_of: Mapping[int, int], until: Mapping[int, int] | None = None) -> None:
        """Write these chunks' blocks in the text's order. That order is why placement cannot change a single bit.

        `until` has the position at which a chunk leaves, for those that do so in the middle of the next batch.
        """
        chunks = sorted(block_of)
        entries = np.full(self._buffer.shape, -1, np.int32)
        entries[0, : len(chunks)] = [block_of[chunk] for chunk in chunks]
        entries[1, : len(chunks)] = [chunk * self._chunk_size for chunk in chunks]
        if until:
            entries[2, : len(chunks)] = [until.get(chunk, NEVER) for chunk in chunks]
        self._device.write(self._buffer, entries)
        self.table = BlockTable(self._buffer[0], self._buffer[1], self._buffer[2] if until else None)
