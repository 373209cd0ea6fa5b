"""The state of DeltaNet layers. It cannot be masked as keys can, so a batch never writes it in place."""

import math
from typing import NamedTuple

import numpy as np

from refimpl.cache_spec import Recurrent
from refimpl.device import Device
from refimpl.ops.types import Array


class LayerState(NamedTuple):
    history: Array  # the convolution's last inputs: [conv_size - 1, channels]
    memory: Array  # [H, Dk, Dv]


def state_shapes(layer: Recurrent) -> list[tuple[int, ...]]:
    return [(layer.conv_size - 1, layer.channels), (layer.value_heads, layer.key_size, layer.value_size)]


def state_size(layer: Recurrent) -> int:
    """One layer's state, counted in float32 elements."""
    return sum(math.prod(shape) for shape in state_shapes(layer))


class RecurrentState:
    """Every DeltaNet layer's state, twice: a batch reads `now` and writes `next`, which `commit` copies to `now`."""

    def __init__(self, device: Device, layers: dict[int, Recurrent]) -> None:
        size = sum(state_size(layer) for layer in layers.values())
        self.buffer, self._next_buffer = device.zeros((size,), np.float32), device.zeros((size,), np.float32)
        self.now, self.next = _cut(self.buffer, layers), _cut(self._next_buffer, layers)

    def commit(self) -> None:
        if self.now:
            self.buffer[...] = self._next_buffer


def _cut(buffer: Array, layers: dict[int, Recurrent]) -> dict[int, LayerState]:
    """Each layer's views of one flat buffer, which lets the whole state be copied or saved at once."""
    states, start = {}, 0
    for index, layer in layers.items():
        views = []
        for shape in state_shapes(layer):
            views.append(buffer[start : start + math.prod(shape)].reshape(shape))
            start += math.prod(shape)
        states[index] = LayerState(*views)
    return states
