"""Undoing quantisation, rotation and RoPE on cached keys and queries. The work stays on the device."""

import numpy as np

from refimpl.cache_spec import Paged
from refimpl.device import Device
from refimpl.ops.formats.kv import FORMATS
from refimpl.ops.types import Array, Rows


def decoded(device: Device, keys: Rows) -> Array:
    """The stored keys of N chunks as float32, with their format's rotation undone -> [N * C, G, D]."""
    k = device.ops.get_rows(keys, device.upload(np.arange(len(keys.codes), dtype=np.int32)))
    return device.ops.rotate(k, FORMATS[keys.format].key_rotation, inverse=True)


def without_rope(device: Device, paged: Paged, x: Array, positions: np.ndarray) -> Array:
    """Turn keys or queries [T, heads, D] back from their positions [T] to position 0."""
    frequencies = device.upload(np.array(paged.frequencies, np.float32))
    return device.ops.rope(x, device.upload(-positions.astype(np.int32)), frequencies)


def positions_in(chunks: list[int], chunk: int) -> np.ndarray:
    """Every position of N chunks of this size -> [N * C]."""
    return (np.array(chunks)[:, None] * chunk + np.arange(chunk)).ravel()
