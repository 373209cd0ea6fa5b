"""How a model asks for its weights, and the three things that can answer.

A model names each tensor and its shape once, in its constructor. A `Survey` only takes notes, which is how
a model is checked and sized without being loaded. `FromCheckpoint` reads a checkpoint, and `Random` makes weights up.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
import xxhash

from refimpl.checkpoints.checkpoint import Listing, Tensors
from refimpl.checkpoints.stored_types import FLOATS, Shape, stored_bytes
from refimpl.device import Device
from refimpl.ops import Ops
from refimpl.ops.experts import ExpertStore, Stacks
from refimpl.ops.formats.weights import Matrix, QuantisedMatrix, widened
from refimpl.ops.types import Array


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


Keeper = Callable[[Stacks], ExpertStore]  # is given each layer's experts in turn, as they are loaded


@dataclass(frozen=True)
class Holding:
    """How matrices are held in memory. One that is not widened keeps its stored type."""

    widen_floats: bool = False  # to float32
    widen_quantised: bool = False
    round_activations: bool = True  # whether a product with a quantised matrix may, for speed

    def widens(self, stored: str) -> bool:
        return self.widen_floats if stored in FLOATS else self.widen_quantised


class Source(Protocol):
    listing: Listing

    def matrix(self, name: str, shape: Shape) -> Array:
        """A large tensor, on the device, perhaps still in 16 bits or quantised."""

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

    def __init__(self, source: Source, device: Device, prefix: str = "", keep: Keeper = lambda stacks: stacks) -> None:
        self.source, self.device, self.prefix, self._keep = source, device, prefix, keep
        grid = source.listing.column_grid(prefix + "weight")
        self.ops = device.ops if grid is None else cast(Ops, ReorderingInputs(device.ops, grid))

    def under(self, name: str) -> "Weights":
        return Weights(self.source, self.device, f"{self.prefix}{name}.", self._keep)

    def has(self, name: str) -> bool:
        return self.prefix + name in self.source.listing

    def matrix(self, name: str, *shape: int) -> Array:
        return self.source.matrix(self.prefix + name, shape)

    def table(self, name: str, *shape: int) -> Array:
        return self.source.table(self.prefix + name, shape)

    def vector(self, name: str, *shape: int, plus: float = 0.0) -> Array:
        return self.device.upload(self.source.vector(self.prefix + name, shape) + np.float32(plus))

    def experts(self, shape: ExpertShape) -> ExpertStore:
        return self._keep(Stacks(*self.source.experts(self.prefix, shape)))


class ReorderingInputs(NamedTuple):
    """The ops for a matrix whose columns are stored out of order. Its input is put in the same order."""

    ops: Ops
    grid: tuple[int, int]

    def linear(self, x: Array, weight: Array) -> Array:
        return self.ops.linear(x.reshape(len(x), *self.grid, -1).swapaxes(1, 2).copy().reshape(x.shape), weight)


def read_experts(read: Callable[[str, Shape], Any], listing: Listing, prefix: str, shape: ExpertShape) -> list[Any]:
    """Gate and up [X][F, E] and down [X][E, F], from any of the three ways in which files store them."""

    def has_either(pattern: str) -> bool:  # so that a missing one is reported under its own name
        return any(prefix + pattern.format(name) in listing for name in ("gate_proj", "up_proj"))

    if has_either("0.{}.weight"):
        return [
            [read(f"{prefix}{expert}.{name}.weight", size) for expert in range(shape.number)]
            for name, size in shape.projections.items()
        ]
    if has_either("{}"):
        return [read(prefix + name, (shape.number, *size)) for name, size in shape.projections.items()]
    gate_up = read(f"{prefix}gate_up_proj", (shape.number, 2 * shape.inner, shape.width))
    down = read(f"{prefix}down_proj", (shape.number, shape.width, shape.inner))
    return [gate_up[:, : shape.inner], gate_up[:, shape.inner :], down]


class Request(NamedTuple):
    shape: Shape
    type: str  # in memory, unless it is widened
    is_matrix: bool  # only those are widened, and read whole for each token

    def size(self, holding: Holding) -> int:
        return stored_bytes("f32" if self.is_matrix and holding.widens(self.type) else self.type, self.shape)


AS_STORED = Holding()


class Survey:
    """A source that only notes what a model asks for. A listing of real files checks that each tensor is there."""

    def __init__(self, listing: Listing) -> None:
        self.listing = listing
        self.requests: dict[str, Request] = {}
        self.expert_layers: list[ExpertShape] = []
        self._expert_requests: list[list[Request]] = []  # of each of those layers

    @property
    def parameters(self) -> int:
        return sum(math.prod(request.shape) for request in self.requests.values())

    @property
    def quantised(self) -> bool:
        return any(request.type not in FLOATS for request in self.requests.values())

    def loaded_bytes(self, holding: Holding = AS_STORED) -> int:
        return sum(request.size(holding) for request in self.requests.values())

    def expert_bytes(self, holding: Holding = AS_STORED) -> list[int]:
        """Of each layer's experts together."""
        return [sum(request.size(holding) for request in layer) for layer in self._expert_requests]

    def bytes_per_token(self, tied: bool) -> int:
        """The matrices that decoding one token reads. The embedding is among them only if it is the head too."""
        sizes = {name: request.size(AS_STORED) for name, request in self.requests.items() if request.is_matrix}
        layers = zip(self.expert_layers, self.expert_bytes(), strict=True)
        idle = sum(size // layer.number * (layer.number - layer.top_k) for layer, size in layers)
        return sum(sizes.values()) - idle - (0 if tied else sizes["model.embed_tokens.weight"])

    def matrix(self, name: str, shape: Shape) -> Array:
        return self._note(name, Request(shape, self.listing.stored_type(name, shape), is_matrix=True))

    def table(self, name: str, shape: Shape) -> Array:
        return self._note(name, Request(shape, self.listing.stored_type(name, shape), is_matrix=False))

    def vector(self, name: str, shape: Shape) -> np.ndarray:
        self.listing.stored_type(name, shape)
        return self._note(name, Request(shape, "f32", is_matrix=False))

    def experts(self, prefix: str, shape: ExpertShape) -> list[Array]:
        earlier = len(self.requests)
        stacks = read_experts(self.matrix, self.listing, prefix, shape)
        self.expert_layers.append(shape)
        self._expert_requests.append(list(self.requests.values())[earlier:])
        return stacks

    def fingerprint(self) -> str:
        raise TypeError("a surveyed model has no weights")

    def _note(self, name: str, request: Request) -> np.ndarray:
        self.requests[name] = request
        return np.zeros([1] * len(request.shape), np.float32)  # a placeholder that can be sliced


class FromCheckpoint:
    """A checkpoint's tensors, put on a device."""

    def __init__(self, tensors: Tensors, device: Device, holding: Holding) -> None:
        self.tensors, self.device, self.holding = tensors, device, holding
        self.listing: Listing = tensors
        self._digests: dict[str, str] = {}
        self._still_mapped: dict[str, Matrix] = {}  # digested only on demand, as that reads all of them

    def matrix(self, name: str, shape: Shape) -> Array:
        return self._upload(self._read_matrix(name, shape))

    def table(self, name: str, shape: Shape) -> Array:
        return self._upload(self._read(name, shape, widen=False))

    def vector(self, name: str, shape: Shape) -> np.ndarray:
        return self._read(name, shape, widen=True)

    def experts(self, prefix: str, shape: ExpertShape) -> list[Array]:
        stacks = read_experts(self._read_matrix, self.listing, prefix, shape)
        floats = [stack for stack in stacks if not isinstance(stack, QuantisedMatrix)]
        mixed = len({matrix.dtype for stack in floats for matrix in stack}) > 1  # a device stacks only one type
        return [
            self._upload(stack)
            if isinstance(stack, QuantisedMatrix)
            else self.device.upload_stack([widened(matrix) for matrix in stack] if mixed else stack)
            for stack in stacks
        ]

    def fingerprint(self) -> str:
        digests = self._digests | {name: _digest(tensor) for name, tensor in self._still_mapped.items()}
        return xxhash.xxh3_128_hexdigest(repr(sorted(digests.items())).encode())

    def close(self) -> None:
        """Let go of the files. One stays mapped only while the model reads a tensor from it."""
        del self.tensors, self.listing

    def _upload(self, matrix: Matrix) -> Array:
        if isinstance(matrix, QuantisedMatrix):
            return self.device.upload_quantised(replace(matrix, unrounded=not self.holding.round_activations))
        return self.device.upload(matrix)

    def _read_matrix(self, name: str, shape: Shape) -> Matrix:
        return self._read(name, shape, self.holding.widens(self.tensors.stored_type(name, shape)))

    def _read(self, name: str, shape: Shape, widen: bool) -> Any:
        tensor = self.tensors.tensor(name, shape)
        if self.device.name == "cpu" and not widen:
            self._still_mapped[name] = tensor
        else:
            self._digests[name] = _digest(tensor)
        if not widen:
            return tensor
        return tensor.dequantise() if isinstance(tensor, QuantisedMatrix) else tensor.astype(np.float32)


def _digest(tensor: Matrix) -> str:
    kind, data = (tensor.format, tensor.blocks) if isinstance(tensor, QuantisedMatrix) else (tensor.dtype, tensor)
    return f"{kind} {xxhash.xxh3_128_hexdigest(data.reshape(-1).view(np.uint8).data)}"


class Random:
    """Weights that depend on their names alone and keep activations near 1. They show speed, never quality.

    They have the types that the listing gives, except that bfloat16 stands in for float16.
    """

    def __init__(self, listing: Listing, device: Device, holding: Holding) -> None:
        self.listing, self.device, self.holding = listing, device, holding
        self._quantised: dict[str, str] = {}

    def matrix(self, name: str, shape: Shape) -> Array:
        stored = self.listing.stored_type(name, shape)
        if self.holding.widens(stored) or stored == "f32":
            return self._floats(name, shape).astype(np.float32)
        return self.table(name, shape)

    def table(self, name: str, shape: Shape) -> Array:
        if (stored := self.listing.stored_type(name, shape)) in FLOATS:
            return self._floats(name, shape)
        self._quantised[name] = stored
        unrounded = not self.holding.round_activations
        return self.device.random_quantised(stored, shape, shape[-1] ** -0.5, _seed(name), unrounded)

    def vector(self, name: str, shape: Shape) -> np.ndarray:
        return np.random.default_rng(_seed(name)).uniform(0.5, 1, shape).astype(np.float32)

    def experts(self, prefix: str, shape: ExpertShape) -> list[Array]:
        return [self.matrix(prefix + name, (shape.number, *size)) for name, size in shape.projections.items()]

    def fingerprint(self) -> str:
        types = f" {xxhash.xxh3_128_hexdigest(repr(self._quantised).encode())}" if self._quantised else ""
        return f"random on {self.device.name}{types}"  # each device draws its own numbers

    def _floats(self, name: str, shape: Shape) -> Array:
        return self.device.random(shape, shape[-1] ** -0.5, _seed(name))


def _seed(name: str) -> int:
    return xxhash.xxh32_intdigest(name.encode())
