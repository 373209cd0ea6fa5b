"""Where arrays live. Everything that differs between the CPU and a GPU, apart from the ops, is in a `Device`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from refimpl import ops
from refimpl.errors import KVFlashError
from refimpl.ops.types import Array

Result = TypeVar("Result")


class Defaults(NamedTuple):
    kv: str
    batch_positions: int

    def batch(self, chunk: int) -> int:
        """In chunks."""
        return max(self.batch_positions // chunk, 1)


CPU_DEFAULTS = Defaults("f32", batch_positions=1)
GPU_DEFAULTS = Defaults("f16", batch_positions=1024)  # with fewer, the tensor cores wait for weights and launches


class Device(Protocol):
    """Running out of memory raises MemoryError on either device."""

    name: str  # "cpu" or "cuda"
    description: str  # for banners and benchmarks
    defaults: Defaults
    ops: Any  # `refimpl.ops`, or its twin

    def free_memory(self) -> int | None:
        """Bytes of the device's own memory that are free; None if it has none of its own."""

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array: ...

    def view(self, memory: Array, offset: int, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Read part of each row of uint8 `memory` [B, bytes], from `offset` on, as an array: [B, *shape]."""

    def upload(self, array: np.ndarray) -> Array:
        """A host array on the device, in the same type (bfloat16 included). It may share the host's memory."""

    def upload_stack(self, matrices: Sequence[np.ndarray]) -> Array:
        """Matrices of one shape and type, as `mix_experts` takes them."""

    def random(self, shape: tuple[int, ...], deviation: float, seed: int) -> Array:
        """Random bfloat16 weights around 0, made on the device."""

    def download(self, array: Array, out: np.ndarray | None = None) -> np.ndarray:
        """A host copy, new or in a contiguous `out`, made once the work that writes `array` is done."""

    def write(self, target: Array, source: np.ndarray) -> None:
        """Overwrite a contiguous device array from the host. The caller may reuse `source` at once."""

    def host_memory(self, size: int) -> np.ndarray:
        """uint8 [size] on the host, of the kind that copies to and from the device are fast with."""

    def copy_out(self, target: np.ndarray, source: Array) -> None:
        """Start copying device bytes to `host_memory`, after all the work and copies asked for so far."""

    def copy_in(self, target: Array, source: np.ndarray) -> None:
        """Start copying `host_memory` to device bytes, after all the work and copies asked for so far.

        Both are [bytes] or [rows, bytes], and the source may have gaps between its rows.
        """

    def await_copies(self) -> None:
        """Make later device work wait for the copies started so far. The host does not wait."""

    def synchronize(self) -> None:
        """Make the host wait for all work and copies."""

    def replayable(self, work: Callable[[], Result]) -> Callable[[], Result]:
        """`work`, made cheap to repeat: on a GPU, one CUDA graph.

        It must launch the same ops on the same buffers each time. A result holds until the next call.
        """


class CpuDevice:
    """The host, playing the device too: its "device" arrays are those that a GPU would hold."""

    name = "cpu"
    description = "CPU (NumPy)"
    defaults = CPU_DEFAULTS
    ops: Any = ops

    def free_memory(self) -> int | None:
        return None

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return np.zeros(shape, dtype)

    def view(self, memory: Array, offset: int, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        return memory[:, offset : offset + size].view(dtype).reshape(len(memory), *shape)

    def upload(self, array: np.ndarray) -> Array:
        return array

    def upload_stack(self, matrices: Sequence[np.ndarray]) -> Array:
        return list(matrices)  # stacking would pull memory-mapped experts into memory

    def random(self, shape: tuple[int, ...], deviation: float, seed: int) -> Array:
        rng, weights = np.random.default_rng(seed), np.empty(shape, ml_dtypes.bfloat16)
        for piece in np.array_split(weights.reshape(-1), 1 + weights.size // 2**22):  # no float32 copy of the whole
            piece[:] = rng.standard_normal(piece.size, np.float32) * np.float32(deviation)
        return weights

    def download(self, array: Array, out: np.ndarray | None = None) -> np.ndarray:
        out = np.empty(array.shape, array.dtype) if out is None else out
        out[...] = array
        return out

    def write(self, target: Array, source: np.ndarray) -> None:
        target[...] = source

    def host_memory(self, size: int) -> np.ndarray:
        return np.empty(size, np.uint8)

    def copy_out(self, target: np.ndarray, source: Array) -> None:
        target[...] = source

    def copy_in(self, target: Array, source: np.ndarray) -> None:
        target[...] = source

    def await_copies(self) -> None:
        """The CPU's copies are done when they return."""

    def synchronize(self) -> None:
        """The CPU's work is done when it returns."""

    def replayable(self, work: Callable[[], Result]) -> Callable[[], Result]:
        return work


def open_device(name: str) -> Device:
    """The only place where `refimpl` reaches for `cuda_kernels`, and only when it is asked to."""
    if name == "cpu":
        return CpuDevice()
    if name != "cuda":
        raise KVFlashError(f"unknown device {name!r}; choose cpu or cuda")
    from cuda_kernels import open_gpu

    return open_gpu()
