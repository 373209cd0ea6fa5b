"""A GPU as a `refimpl.device.Device`, which says what each method promises.

Work goes to CuPy's current stream. Paging has a stream of its own, and events keep the two in order.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np
from numpy.typing import DTypeLike

from cuda_kernels import ops
from cuda_kernels.checks import require
from cuda_kernels.graph import Replay, Result
from cuda_kernels.random_weights import random_weights
from refimpl.device import GPU_DEFAULTS
from refimpl.ops.types import Array

SMALL_WRITE = 1 << 20  # bytes; up to here a write goes through pinned memory, so that the host need not wait
OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation


class GpuDevice:
    name = "cuda"
    defaults = GPU_DEFAULTS
    ops: Any = ops

    def __init__(self) -> None:
        self.description: str = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
        self.copy_stream = cupy.cuda.Stream(non_blocking=True)
        self._in_flight: deque[tuple[Any, object]] = deque()  # an event, and memory that must last until it

    def free_memory(self) -> int | None:
        free, _ = cupy.cuda.runtime.memGetInfo()
        return free + cupy.get_default_memory_pool().free_bytes()

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return cupy.zeros(shape, dtype)

    def view(self, memory: Array, offset: int, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        itemsize = np.dtype(dtype).itemsize
        stop = offset + math.prod(shape) * itemsize
        require(0 <= offset <= stop <= memory.shape[1], f"bytes {offset}..{stop} leave rows of {memory.shape[1]}")
        if stop == offset:
            return cupy.empty((len(memory), *shape), dtype)
        strides = [itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return cupy.ndarray((len(memory), *shape), dtype, memory.data + offset, (memory.strides[0], *strides))

    def upload(self, array: np.ndarray) -> Array:
        target = cupy.empty(array.shape, array.dtype)
        self.write(target, array)
        return target

    def upload_stack(self, matrices: Sequence[np.ndarray]) -> Array:
        stack = cupy.empty((len(matrices), *matrices[0].shape), matrices[0].dtype)
        for target, matrix in zip(stack, matrices, strict=True):
            self.write(target, matrix)
        return stack

    def random(self, shape: tuple[int, ...], deviation: float, seed: int) -> Array:
        return random_weights(shape, deviation, seed)

    def download(self, array: Array, out: np.ndarray | None = None) -> np.ndarray:
        out = np.empty(array.shape, array.dtype) if out is None else out  # given none, CuPy would pin a new array
        return array.get(out=out)

    def write(self, target: Array, source: np.ndarray) -> None:
        require(target.flags.c_contiguous, "only a contiguous device array can be written")
        require(source.shape == target.shape, f"cannot write shape {list(source.shape)} over {list(target.shape)}")
        source = np.ascontiguousarray(source, target.dtype)  # copies nothing if it is so already, aligned or not
        stream = cupy.cuda.get_current_stream()
        if source.nbytes > SMALL_WRITE:
            target.data.copy_from_host_async(source.ctypes.data, source.nbytes, stream)
            stream.synchronize()
        elif source.nbytes:
            staged = _pinned(cupy.cuda.alloc_pinned_memory, source.nbytes)
            staged[:] = source.reshape(-1).view(np.uint8)
            target.data.copy_from_host_async(staged.ctypes.data, staged.nbytes, stream)
            self._keep_until_done(stream, staged)

    def host_memory(self, size: int) -> np.ndarray:
        # Not from CuPy's pool of pinned memory, which rounds each size up to a power of two.
        return _pinned(lambda size: cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(size), 0), size)

    def copy_out(self, target: np.ndarray, source: Array) -> None:
        self._start_copy(target, source, cupy.cuda.runtime.memcpyDeviceToHost)

    def copy_in(self, target: Array, source: np.ndarray) -> None:
        self._start_copy(target, source, cupy.cuda.runtime.memcpyHostToDevice)

    def await_copies(self) -> None:
        cupy.cuda.get_current_stream().wait_event(_mark(self.copy_stream))

    def synchronize(self) -> None:
        cupy.cuda.runtime.deviceSynchronize()
        self._in_flight.clear()

    def replayable(self, work: Callable[[], Result]) -> Callable[[], Result]:
        return Replay(work)

    def _start_copy(self, target: Array, source: Array, direction: int) -> None:
        require(target.shape == source.shape, f"a copy's ends have shapes {target.shape} and {source.shape}")
        rows, width = (1, *target.shape)[-2:]
        ends = *_address_and_pitch(target), *_address_and_pitch(source)
        self.copy_stream.wait_event(_mark(cupy.cuda.get_current_stream()))
        cupy.cuda.runtime.memcpy2DAsync(*ends, width, rows, direction, self.copy_stream.ptr)
        self._keep_until_done(self.copy_stream, (target, source))

    def _keep_until_done(self, stream: Any, memory: object) -> None:
        """Otherwise a pool could hand the memory out again while `stream` is still copying it."""
        while self._in_flight and self._in_flight[0][0].done:
            self._in_flight.popleft()
        self._in_flight.append((_mark(stream), memory))


def _address_and_pitch(array: Array) -> tuple[int, int]:
    """Of [bytes] or [rows, bytes], on either side. The pitch is the distance from one row to the next."""
    require(array.ndim <= 2 and array.itemsize == array.strides[-1] == 1, "a copy takes contiguous rows of bytes")
    address = array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr
    return address, max(array.strides[0], array.shape[-1])


def _mark(stream: Any) -> Any:
    """An event that happens once all that `stream` holds now is done."""
    return stream.record(cupy.cuda.Event(disable_timing=True))


def _pinned(allocate: Callable[[int], Any], size: int) -> np.ndarray:
    """uint8 [size] that the system may not move, so that the GPU can copy it without the CPU's help."""
    try:
        return np.frombuffer(allocate(size), np.uint8, size)
    except cupy.cuda.runtime.CUDARuntimeError as error:
        if error.status == OUT_OF_MEMORY:
            raise MemoryError(f"could not pin {size:,} bytes of host memory") from error
        raise
