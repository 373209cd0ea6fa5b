"""Undoing quantisation, rotation and RoPE on cached keys and queries. The work stays on the device."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np

from refimpl.device import Device
from refimpl.ops.formats.kv import FORMATS
from refimpl.ops.types import Array, Rows


def decoded(device: Device, keys: Rows) -> Array:
    """The stored keys of N chunks as float32, with their format's rotation undone -> [N * C, G, D]."""
    k = device.ops.get_rows(keys, device.upload(np.arange(len(keys.codes), dtype=np.int32)))
    return device.ops.rotate(k, FORMATS[keys.format].key_rotation, inverse=True)


def alike_layers(frequencies: np.ndarray, heads: int) -> Iterator[tuple[slice, np.ndarray]]:
    """For the layers' `heads` side by side: each run of them that shares its RoPE frequencies [L, P], and those [P]."""
    done = 0
    for _, layers in groupby(frequencies, np.ndarray.tobytes):
        run = list(layers)
        yield slice(done * heads, (done := done + len(run)) * heads), run[0]


def turned(device: Device, frequencies: np.ndarray, x: Array, by: np.ndarray) -> Array:
    """Move keys or queries [T, L * heads, D] on `by` [T] positions, under each layer's frequencies [L, P]."""
    by, runs = device.upload(by.astype(np.int32)), alike_layers(frequencies, x.shape[1] // len(frequencies))
    parts = [device.ops.rope(x[:, heads], by, device.upload(own)) for heads, own in runs]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)


def positions_in(chunks: list[int], chunk: int) -> np.ndarray:
    """Every position of N chunks of this size -> [N * C]."""
    return (np.array(chunks)[:, None] * chunk + np.arange(chunk)).ravel()
