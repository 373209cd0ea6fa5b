"""Running kernels without a GPU, on NumPy arrays. Set NUMBA_ENABLE_CUDASIM=1 before Numba is imported.

Numba's simulator gives each CUDA thread a Python thread. It has no warps and no addresses, so they are added here.
"""

import threading
from typing import Any
from unittest.mock import patch

import ml_dtypes
import numpy as np

from cuda_kernels.dialect import WARP, Kernel, cuda

PATIENCE = 60  # seconds that a lane waits for its warp


class SimulatedAddress:
    """Unlike a real address, it knows its array, and so catches a load that is out of bounds or misaligned."""

    def __init__(self, array: np.ndarray, offset: int = 0) -> None:
        if not array.flags.c_contiguous:
            raise ValueError("only a contiguous array has an address")
        self.array, self.offset = array, offset

    def __add__(self, step: int) -> "SimulatedAddress":
        return SimulatedAddress(self.array, self.offset + int(step))

    def read(self, size: int) -> np.ndarray:
        """uint8 [size]."""
        if not 0 <= self.offset <= self.array.nbytes - size:
            raise IndexError(f"a load of {size} bytes at {self.offset} leaves an array of {self.array.nbytes}")
        if (self.array.ctypes.data + self.offset) % size:
            raise ValueError(f"a load of {size} bytes is misaligned")
        return self.array.reshape(-1).view(np.uint8)[self.offset : self.offset + size]


class _Warp:
    def __init__(self) -> None:
        self.values: list[Any] = [None] * WARP
        self.gathered: list[Any] = []
        self.barrier = threading.Barrier(WARP, action=self._gather, timeout=PATIENCE)

    def _gather(self) -> None:
        self.gathered = self.values.copy()  # as a fast lane may bring its next value before a slow one has read


_warps: list[_Warp] = []  # of the running thread block; the simulator runs one at a time


def meet_warp(value: Any) -> tuple[list[Any], int]:
    """Wait for the rest of the warp. Return the value that each lane brought, and this lane's number."""
    index, lane = divmod(cuda.threadIdx.x, WARP)
    warp = _warps[index]
    warp.values[lane] = value
    warp.barrier.wait()
    return warp.gathered, lane


def _as_on_a_gpu(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return getattr(argument, "_make", tuple)(map(_as_on_a_gpu, argument))
    if isinstance(argument, np.ndarray) and argument.dtype == ml_dtypes.bfloat16:
        return argument.view(np.uint16)
    return np.float32(argument) if isinstance(argument, float) else argument


def _is_alive_after_a_moment(thread: Any) -> bool:
    """The simulator asks this in a busy loop, which would keep the interpreter from the threads that it waits for."""
    if not thread.syncthreads_blocked:
        thread.join(0.001)
    return threading.Thread.is_alive(thread)


class Simulator:
    arrays: Any = np
    capability = (9, 0)
    multiprocessors = 4  # enough for work to be split, and few enough to be quick
    shared_bytes = 227 << 10

    def read(self, array: np.ndarray) -> np.ndarray:
        return array

    def address(self, array: np.ndarray) -> int:
        return array.ctypes.data

    def run(self, kernel: Kernel, grid: tuple[int, ...], threads: int, shared_bytes: int, arguments: tuple) -> None:
        values = [_as_on_a_gpu(argument) for argument in arguments]
        _warps[:] = [_Warp() for _ in range(threads // WARP)]

        @cuda.jit
        def thread() -> None:  # takes no arguments, since the simulator would copy them, and refuse strided ones
            with np.errstate(all="ignore"):  # a GPU gives infinity or NaN in silence
                kernel.py_func(*values)

        try:
            with patch("numba.cuda.simulator.kernel.BlockThread.is_alive", _is_alive_after_a_moment):
                thread[grid, threads, 0, shared_bytes]()
        finally:
            for warp in _warps:
                warp.barrier.abort()  # frees lanes that wait for one that raised

    def matmul(self, x: np.ndarray, weight: np.ndarray, onto: np.ndarray | None = None) -> np.ndarray:
        product = x.astype(np.float32) @ weight.astype(np.float32).T
        return product if onto is None else np.add(onto, product, out=onto)
