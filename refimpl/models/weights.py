"""How a model asks for its weights, and the three things that can answer.

A model names each tensor and its shape once, in its constructor. A `Survey` only takes notes, which is how
a model is checked and sized without being loaded. `Stored` reads a checkpoint, and `Random` makes weights up.
"""

import math
from typing import Any, NamedTuple, Protocol

import numpy as np
import xxhash

from refimpl.device import Device
from refimpl.models.checkpoint import Checkpoint
from refimpl.ops.types import Array

Shape = tuple[int, ...]


class Source(Protocol):
    def matrix(self, name: str, shape: Shape) -> Array:
        """A large tensor, on the device, perhaps still in 16 bits."""

    def vector(self, name: str, shape: Shape) -> np.ndarray:
        """A small tensor, on the host, in float32."""

    def fingerprint(self) -> str:
        """A digest of the tensors handed out, the same on every device."""


class Weights:
    """The tensors under one prefix, such as `model.layers.3.mlp.`."""

    def __init__(self, source: Source, device: Device, prefix: str = "") -> None:
        self.source, self.device, self.prefix = source, device, prefix
        self.ops: Any = device.ops

    def under(self, name: str) -> "Weights":
        return Weights(self.source, self.device, f"{self.prefix}{name}.")

    def matrix(self, name: str, *shape: int) -> Array:
        return self.source.matrix(self.prefix + name, shape)

    def vector(self, name: str, *shape: int, plus: float = 0.0) -> Array:
        return self.device.upload(self.source.vector(self.prefix + name, shape) + np.float32(plus))


class Request(NamedTuple):
    shape: Shape
    stored_bytes: int


class Survey:
    """Notes what a model asks for. Given a checkpoint, it also checks that each tensor is there."""

    def __init__(self, checkpoint: Checkpoint | None = None, itemsize: int = 2) -> None:
        self.checkpoint, self.itemsize = checkpoint, itemsize
        self.requests: dict[str, Request] = {}

    @property
    def parameters(self) -> int:
        return sum(math.prod(request.shape) for request in self.requests.values())

    def matrix(self, name: str, shape: Shape) -> Array:
        itemsize = self.checkpoint.tensor(name, shape).itemsize if self.checkpoint else self.itemsize
        self.requests[name] = Request(shape, math.prod(shape) * itemsize)
        return np.broadcast_to(np.float32(0), shape)  # takes no memory

    vector = matrix

    def fingerprint(self) -> str:
        raise TypeError("a surveyed model has no weights")


class Stored:
    """A checkpoint's tensors. With `widen`, matrices become float32 now; without, they keep their stored type."""

    def __init__(self, checkpoint: Checkpoint, device: Device, widen: bool) -> None:
        self.checkpoint, self.device, self.widen = checkpoint, device, widen
        self._undigested: list[np.ndarray] = []
        self._digest = xxhash.xxh3_128()

    def matrix(self, name: str, shape: Shape) -> Array:
        tensor = self._read(name, shape)
        return self.device.upload(tensor.astype(np.float32) if self.widen else tensor)

    def vector(self, name: str, shape: Shape) -> np.ndarray:
        return self._read(name, shape).astype(np.float32)

    def fingerprint(self) -> str:
        while self._undigested:
            self._digest.update(self._undigested.pop().reshape(-1).view(np.uint8).data)
        return self._digest.hexdigest()

    def release_files(self) -> None:
        """For a model that has its own copy of every tensor: unmap the files, which may then change."""
        self.fingerprint()
        del self.checkpoint

    def _read(self, name: str, shape: Shape) -> np.ndarray:
        self._undigested.append(self.checkpoint.tensor(name, shape))
        return self._undigested[-1]


class Random:
    """Weights that depend on their names alone and keep activations near 1. They show speed, never quality."""

    def __init__(self, device: Device, widen: bool) -> None:
        self.device, self.widen = device, widen

    def matrix(self, name: str, shape: Shape) -> Array:
        weights = self.device.random(shape, shape[-1] ** -0.5, xxhash.xxh32_intdigest(name.encode()))
        return weights.astype(np.float32) if self.widen else weights

    def vector(self, name: str, shape: Shape) -> np.ndarray:
        return np.random.default_rng(xxhash.xxh32_intdigest(name.encode())).uniform(0.5, 1, shape).astype(np.float32)

    def fingerprint(self) -> str:
        return f"random on {self.device.name}"  # each device draws its own numbers
