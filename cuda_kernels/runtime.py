"""The host side of every op: making arrays and launching kernels, on a GPU or in the simulator."""

import math
from contextvars import ContextVar
from functools import cache
from typing import Any, Protocol

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from cuda_kernels.dialect import SIMULATED, WARP, Kernel, block_index, cuda, device_function, thread_index
from cuda_kernels.recorder import recorder
from refimpl.ops.types import Array
from refimpl.support.errors import KVFlashError

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
EACH = 4  # elements for a thread under `launch_per_few`

array_type: ContextVar[type | None] = ContextVar("array_type", default=None)  # a recorded step has its own


class Backend(Protocol):
    arrays: Any  # the module that makes them: CuPy or NumPy
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # the most that a thread block can have

    def address(self, array: Array) -> int: ...

    def read(self, array: Array) -> np.ndarray:
        """On the host, once the work that writes it is done."""

    def run(self, kernel: Kernel, grid: tuple[int, ...], threads: int, shared_bytes: int, arguments: tuple) -> None: ...

    def matmul(self, x: Array, weight: Array, onto: Array | None = None) -> Array:
        """Contiguous x [T, in] and weight [out, in] of one type -> float32 [T, out], added in place to any `onto`."""


@cache
def default_backend() -> Backend:
    if SIMULATED:
        from cuda_kernels.backends.simulator import Simulator

        return Simulator()
    from cuda_kernels.backends.gpu import Gpu

    return Gpu()


def backend() -> Backend:
    return default_backend()


def empty(*shape: int, dtype: DTypeLike = np.float32) -> Array:
    return (array_type.get() or backend().arrays.ndarray)(shape, dtype)


def launch(
    kernel: Kernel, grid: tuple[int, ...], threads: int, *arguments: Any, shared_bytes: int = 0, replaces: bool = False
) -> None:
    """`kernel[grid, threads](*arguments)` on the current stream.

    An argument is an array, an int, a float (the kernel gets a float32), None, or a tuple of these.
    A launch that `replaces` the last one does its work too; see `recorder.py`.
    """
    if shared_bytes > (most := backend().shared_bytes):
        name = kernel.py_func.__name__
        raise KVFlashError(f"{name} needs {shared_bytes:,} bytes of shared memory here, and the card has {most:,}")
    if math.prod(grid):
        if current := recorder.get():
            current.before_launch(replaces)
        backend().run(kernel, grid, threads, shared_bytes, arguments)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def threads_for(count: int, most: int = 256) -> int:
    """The size of a thread block that is to share out `count` items: whole warps, and no more than are needed."""
    return min(most, max(1, ceil_div(count, WARP)) * WARP)


def launch_per_element(kernel: Kernel, rows: int, columns: int, *arguments: Any) -> None:
    """A thread for each element of a [rows, columns] array. It finds its own with `element()`."""
    threads = threads_for(columns)
    launch(kernel, (rows, ceil_div(columns, threads)), threads, *arguments)


@device_function
def element() -> tuple[int, int]:
    """This thread's row and column under `launch_per_element`. The column may lie past the end."""
    row, part, _ = block_index()
    return row, part * cuda.blockDim.x + thread_index()


def launch_per_few(kernel: Kernel, rows: int, columns: int, *arguments: Any) -> None:
    """A thread for EACH elements of a row. With one load each, too few bytes are on their way to keep memory busy."""
    threads = threads_for(ceil_div(columns, EACH))
    launch(kernel, (rows, ceil_div(columns, EACH * threads)), threads, *arguments)


@device_function
def own_column(turn: int) -> int:
    """Of this thread's element number `turn` under `launch_per_few`. It may lie past the end."""
    return (block_index()[1] * EACH + turn) * (cuda.blockDim.x & 2047) + thread_index()


@device_function
def load_own(x: Array, values: Array) -> None:
    for turn in range(EACH):
        values[turn] = x[block_index()[0], min(own_column(turn), x.shape[1] - 1)]


def allows_wide_loads(array: Array) -> bool:
    """Does every row start at a multiple of 16 bytes, and is it contiguous?"""
    steps = [stride for stride, length in zip(array.strides[:-1], array.shape, strict=False) if length > 1]
    offsets = [backend().address(array), array.shape[-1] * array.itemsize, *steps]
    return array.strides[-1] == array.itemsize and all(offset % 16 == 0 for offset in offsets)


def wide_loadable(x: Array) -> Array:
    """x itself if it is contiguous and starts at a multiple of 16 bytes, as most are; otherwise a copy that is."""
    return x if x.flags.c_contiguous and backend().address(x) % 16 == 0 else x.copy()
