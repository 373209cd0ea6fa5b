"""Where arrays live. Everything that differs between the CPU and a GPU, apart from the ops, is in a `Device`."""

import mmap
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike

from refimpl import ops
from refimpl.ops import Ops
from refimpl.ops.formats.stack_bytes import Apart, take_apart
from refimpl.ops.formats.weights import QuantisedMatrix, random_matrix
from refimpl.ops.types import CPU_DEFAULTS, Array, Defaults
from refimpl.support.errors import KVFlashError
from refimpl.support.memory import lazy_zeros

Result = TypeVar("Result")


class Device(Protocol):
    """The CPU or a GPU: its memory, its copies and its ops. Running out of memory raises MemoryError on either."""

    name: str  # "cpu" or "cuda"
    description: str  # for banners and benchmarks
    defaults: Defaults
    ops: Ops

    def free_memory(self) -> int | None:
        """Bytes of the device's own memory that are free; None if it has none of its own."""

    def release_idle_memory(self) -> None:
        """Give the driver back the memory of arrays that are gone, which is otherwise kept for new ones."""

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array: ...

    def view(self, memory: Array, offset: int, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Read part of each row of uint8 `memory` [B, bytes], from `offset` on, as an array: [B, *shape]."""

    def upload(self, array: np.ndarray) -> Array:
        """A host array on the device, in the same type (bfloat16 included). It may share the host's memory."""

    def upload_stack(self, matrices: Sequence[np.ndarray]) -> Array:
        """Matrices of one shape and type, as `mix_experts` takes them."""

    def random(self, shape: tuple[int, ...], deviation: float, seed: int) -> Array:
        """Random bfloat16 weights around 0, made on the device."""

    def upload_quantised(self, matrix: QuantisedMatrix) -> Array:
        """A matrix, or a stack of experts, still quantised. A GPU reorders its bytes, so slice it first."""

    def random_quantised(
        self, format: str, shape: tuple[int, ...], deviation: float, seed: int, unrounded: bool = False
    ) -> Array:
        """Random weights around 0, as `upload_quantised` would return them."""

    def take_apart(self, stack: Array) -> Apart:
        """A stack of experts on the device, as rows of bytes there."""

    def mapped(self, rows: np.ndarray) -> Array:
        """uint8 [rows, bytes] that stay in the host's memory, as an array that ops can read."""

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

        Both are [bytes] or [rows, bytes], and may have gaps between their rows.
        """

    def gatherer(self, runs: Sequence[np.ndarray]) -> Callable[[Array, int], None]:
        """For runs [rows, bytes] of `host_memory`, a function (target, start) that is a `copy_in` of all their rows,
        one below another, from byte `start` on.
        """

    def await_copies(self) -> None:
        """Make later device work wait for the copies started so far. The host does not wait."""

    def synchronize(self) -> None:
        """Make the host wait for all work and copies."""

    def replayable(self, work: Callable[[], Result], warm: bool = False) -> Callable[[], Result]:
        """`work`, made cheap to repeat: on a GPU, one CUDA graph.

        It must launch the same ops on the same buffers each time. A result holds until the next call.
        The first call also runs it plainly, to load its kernels, unless it is `warm`: the caller has done that.
        """

    def unrecorded(self, work: Callable[[], None]) -> None:
        """Call `work` now or, inside a `replayable`, at this point of every replay. It may launch what it likes."""

    def compile_ahead(self, occasion: str, rehearse: Callable[[], None]) -> None:
        """Compile in parallel the kernels that `rehearse` would launch, without running them; once per `occasion`."""


class CpuDevice:
    """The CPU as a device. Its "device" arrays are ordinary ones: those that a GPU would hold."""

    name = "cpu"
    description = "CPU (NumPy)"
    defaults = CPU_DEFAULTS
    ops = cast(Ops, ops)

    def free_memory(self) -> int | None:
        return None

    def release_idle_memory(self) -> None:
        """NumPy keeps none to speak of."""

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return lazy_zeros(shape, dtype)

    def view(self, memory: Array, offset: int, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        return memory[:, offset : offset + size].view(dtype).reshape(len(memory), *shape)

    def upload(self, array: np.ndarray) -> Array:
        return array

    def upload_stack(self, matrices: Sequence[np.ndarray]) -> Array:
        return list(matrices)  # stacking would pull memory-mapped experts into memory

    def random(self, shape: tuple[int, ...], deviation: float, seed: int) -> Array:
        import ml_dtypes  # slow to import

        rng, weights = np.random.default_rng(seed), np.empty(shape, ml_dtypes.bfloat16)
        for piece in np.array_split(weights.reshape(-1), 1 + weights.size // 2**22):  # no float32 copy of the whole
            piece[:] = rng.standard_normal(piece.size, np.float32) * np.float32(deviation)
        return weights

    def upload_quantised(self, matrix: QuantisedMatrix) -> Array:
        return matrix

    def random_quantised(
        self, format: str, shape: tuple[int, ...], deviation: float, seed: int, unrounded: bool = False
    ) -> Array:
        return replace(random_matrix(format, shape, deviation, seed), unrounded=unrounded)

    def take_apart(self, stack: Array) -> Apart:
        return take_apart(stack)

    def mapped(self, rows: np.ndarray) -> Array:
        return rows

    def download(self, array: Array, out: np.ndarray | None = None) -> np.ndarray:
        out = np.empty(array.shape, array.dtype) if out is None else out
        out[...] = array
        return out

    def write(self, target: Array, source: np.ndarray) -> None:
        target[...] = source

    def host_memory(self, size: int) -> np.ndarray:
        """A private mapping, which goes back to the system when dropped. The heap would keep the pages it touched."""
        try:
            return np.ndarray(size, np.uint8, mmap.mmap(-1, max(size, 1), access=mmap.ACCESS_COPY))
        except OSError as error:
            raise MemoryError(str(error)) from error

    copy_out = copy_in = write  # with one memory, every copy is the same

    def gatherer(self, runs: Sequence[np.ndarray]) -> Callable[[Array, int], None]:
        def gather_in(target: Array, start: int) -> None:
            np.concatenate([run[:, start : start + target.shape[1]] for run in runs], out=target)

        return gather_in

    def await_copies(self) -> None:
        """The CPU's copies are done when they return."""

    def synchronize(self) -> None:
        """The CPU's work is done when it returns."""

    def replayable(self, work: Callable[[], Result], warm: bool = False) -> Callable[[], Result]:
        return work

    def unrecorded(self, work: Callable[[], None]) -> None:
        work()

    def compile_ahead(self, occasion: str, rehearse: Callable[[], None]) -> None:
        """NumPy has no kernels to compile."""


class CompiledCpuDevice(CpuDevice):
    """The CPU with Numba's twins of the busiest ops, for quantised weights, which NumPy is slow to decode."""

    description = "CPU (Numba)"

    def __init__(self) -> None:
        from refimpl.cpu_kernels import CompiledOps, compiling  # Numba is slow to import

        self.ops, self._aligned = CompiledOps(), compiling.aligned

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return self._aligned(shape, dtype, lazy_zeros)


def open_device(name: str, precise: bool = True) -> Device:
    """The only place where `refimpl` reaches for `cuda_kernels`, and only when it is asked to."""
    if name == "cpu":
        return CpuDevice()
    if name != "cuda":
        raise KVFlashError(f"unknown device {name!r}; choose cpu or cuda")
    from cuda_kernels import open_gpu

    return open_gpu(precise)
