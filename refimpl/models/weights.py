"""How a model asks for its weights, and the three things that can answer.

A model names each tensor and its shape once, in its constructor. A `Survey` only takes notes, which is how
a model is checked and sized without being loaded. `Stored` reads a checkpoint, and `Random` makes weights up.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import xxhash

from refimpl.device import Device
from refimpl.models.checkpoint import Checkpoint
from refimpl.ops.types import Array

Shape = tuple[int, ...]


class ExpertShape(NamedTuple):
    """One layer's routed experts."""

    number: int
    top_k: int
    width: int
    inner: int

    @property
    def projections(self) -> dict[str, Shape]:
        widening = (self.inner, self.width)
        return {"gate_proj": widening, "up_proj": widening, "down_proj": (self.width, self.inner)}


class Source(Protocol):
    def has(self, name: str) -> bool:
        """Whether the files hold this tensor. Without files, they do not."""

    def matrix(self, name: str, shape: Shape) -> Array:
        """A large tensor, on the device, perhaps still in 16 bits."""

    def table(self, name: str, shape: Shape) -> Array:
        """A matrix of which each token reads one row. It is never widened."""

    def vector(self, name: str, shape: Shape) -> np.ndarray:
        """A small tensor, on the host, in float32."""

    def experts(self, prefix: str, shape: ExpertShape) -> list[Array]:
        """The gate, up and down projections, as `ops.mix_experts` takes them."""

    def fingerprint(self) -> str:
        """A digest of the tensors handed out, the same on every device."""


class Weights:
    """The tensors under one prefix, such as `model.layers.3.mlp.`."""

    def __init__(self, source: Source, device: Device, prefix: str = "") -> None:
        self.source, self.device, self.prefix = source, device, prefix
        self.ops: Any = device.ops

    def under(self, name: str) -> "Weights":
        return Weights(self.source, self.device, f"{self.prefix}{name}.")

    def has(self, name: str) -> bool:
        return self.source.has(self.prefix + name)

    def matrix(self, name: str, *shape: int) -> Array:
        return self.source.matrix(self.prefix + name, shape)

    def table(self, name: str, *shape: int) -> Array:
        return self.source.table(self.prefix + name, shape)

    def vector(self, name: str, *shape: int, plus: float = 0.0) -> Array:
        return self.device.upload(self.source.vector(self.prefix + name, shape) + np.float32(plus))

    def experts(self, shape: ExpertShape) -> list[Array]:
        return self.source.experts(self.prefix, shape)


def read_experts(read: Callable[[str, Shape], Any], prefix: str, shape: ExpertShape, separate: bool) -> list[Any]:
    """Gate and up [X][F, E] and down [X][E, F], from either of the two ways in which files store them."""
    if separate:
        return [
            [read(f"{prefix}{expert}.{name}.weight", size) for expert in range(shape.number)]
            for name, size in shape.projections.items()
        ]
    gate_up = read(f"{prefix}gate_up_proj", (shape.number, 2 * shape.inner, shape.width))
    down = read(f"{prefix}down_proj", (shape.number, shape.width, shape.inner))
    return [gate_up[:, : shape.inner], gate_up[:, shape.inner :], down]


def _separate(source: Source, prefix: str) -> bool:
    """Either of two tensors will do, so that a missing one is reported under its own name."""
    return source.has(f"{prefix}0.gate_proj.weight") or source.has(f"{prefix}0.up_proj.weight")


class Request(NamedTuple):
    shape: Shape
    itemsize: int  # in memory, unless it is widened
    widens: bool


class Survey:
    """Notes what a model asks for. Given a checkpoint, it also checks that each tensor is there."""

    def __init__(self, checkpoint: Checkpoint | None = None, itemsize: int = 2) -> None:
        self.checkpoint, self.itemsize = checkpoint, itemsize
        self.requests: dict[str, Request] = {}
        self.expert_layers: list[ExpertShape] = []
        self.expert_bytes = 0

    @property
    def parameters(self) -> int:
        return sum(math.prod(request.shape) for request in self.requests.values())

    def loaded_bytes(self, widen: bool = False) -> int:
        return sum(math.prod(r.shape) * (4 if widen and r.widens else r.itemsize) for r in self.requests.values())

    def bytes_per_token(self, tied: bool) -> int:
        """The matrices that decoding one token reads. The embedding is among them only if it is the head too."""
        sizes = {name: math.prod(r.shape) * r.itemsize for name, r in self.requests.items() if r.widens}
        idle = sum((layer.number - layer.top_k) * 3 * layer.width * layer.inner for layer in self.expert_layers)
        return sum(sizes.values()) - idle * self.itemsize - (0 if tied else sizes["model.embed_tokens.weight"])

    def has(self, name: str) -> bool:
        return self.checkpoint is not None and name in self.checkpoint

    def matrix(self, name: str, shape: Shape) -> Array:
        return self._note(name, Request(shape, self._stored_itemsize(name, shape), widens=True))

    def table(self, name: str, shape: Shape) -> Array:
        return self._note(name, Request(shape, self._stored_itemsize(name, shape), widens=False))

    def vector(self, name: str, shape: Shape) -> np.ndarray:
        self._stored_itemsize(name, shape)
        return self._note(name, Request(shape, 4, widens=False))

    def experts(self, prefix: str, shape: ExpertShape) -> list[Array]:
        self.expert_layers.append(shape)
        self.expert_bytes += shape.number * sum(map(math.prod, shape.projections.values())) * self.itemsize
        return read_experts(self.matrix, prefix, shape, _separate(self, prefix))

    def fingerprint(self) -> str:
        raise TypeError("a surveyed model has no weights")

    def _stored_itemsize(self, name: str, shape: Shape) -> int:
        return self.checkpoint.tensor(name, shape).itemsize if self.checkpoint else self.itemsize

    def _note(self, name: str, request: Request) -> np.ndarray:
        self.requests[name] = request
        return np.zeros([1] * len(request.shape), np.float32)  # a placeholder that can be sliced


class Stored:
    """A checkpoint's tensors. With `widen`, matrices become float32 now; without, they keep their stored type."""

    def __init__(self, checkpoint: Checkpoint, device: Device, widen: bool) -> None:
        self.checkpoint, self.device, self.widen = checkpoint, device, widen
        self._digests: dict[str, str] = {}
        self._still_mapped: dict[str, np.ndarray] = {}  # digested only on demand, as that reads all of them

    def has(self, name: str) -> bool:
        return name in self.checkpoint

    def matrix(self, name: str, shape: Shape) -> Array:
        return self.device.upload(self._read(name, shape, self.widen))

    def table(self, name: str, shape: Shape) -> Array:
        return self.device.upload(self._read(name, shape, widen=False))

    def vector(self, name: str, shape: Shape) -> np.ndarray:
        return self._read(name, shape, widen=True)

    def experts(self, prefix: str, shape: ExpertShape) -> list[Array]:
        separate = _separate(self, prefix)
        stacks = read_experts(lambda name, size: self._read(name, size, self.widen), prefix, shape, separate)
        if len({matrix.dtype for matrices in stacks for matrix in matrices}) > 1:  # a device stacks only one type
            stacks = [[matrix.astype(np.float32) for matrix in matrices] for matrices in stacks]
        return [self.device.upload_stack(matrices) for matrices in stacks]

    def fingerprint(self) -> str:
        digests = self._digests | {name: _digest(tensor) for name, tensor in self._still_mapped.items()}
        return xxhash.xxh3_128_hexdigest(repr(sorted(digests.items())).encode())

    def close(self) -> None:
        """Let go of the files. One stays mapped only while the model reads a tensor from it."""
        del self.checkpoint

    def _read(self, name: str, shape: Shape, widen: bool) -> np.ndarray:
        tensor = self.checkpoint.tensor(name, shape)
        if self.device.name == "cpu" and not widen:
            self._still_mapped[name] = tensor
        else:
            self._digests[name] = _digest(tensor)
        return tensor.astype(np.float32) if widen else tensor


def _digest(tensor: np.ndarray) -> str:
    return f"{tensor.dtype} {xxhash.xxh3_128_hexdigest(tensor.reshape(-1).view(np.uint8).data)}"


class Random:
    """Weights that depend on their names alone and keep activations near 1. They show speed, never quality."""

    def __init__(self, device: Device, widen: bool) -> None:
        self.device, self.widen = device, widen

    def has(self, name: str) -> bool:
        return False

    def matrix(self, name: str, shape: Shape) -> Array:
        weights = self.table(name, shape)
        return weights.astype(np.float32) if self.widen else weights

    def table(self, name: str, shape: Shape) -> Array:
        return self.device.random(shape, shape[-1] ** -0.5, xxhash.xxh32_intdigest(name.encode()))

    def vector(self, name: str, shape: Shape) -> np.ndarray:
        return np.random.default_rng(xxhash.xxh32_intdigest(name.encode())).uniform(0.5, 1, shape).astype(np.float32)

    def experts(self, prefix: str, shape: ExpertShape) -> list[Array]:
        return [self.matrix(prefix + name, (shape.number, *size)) for name, size in shape.projections.items()]

    def fingerprint(self) -> str:
        return f"random on {self.device.name}"  # each device draws its own numbers
