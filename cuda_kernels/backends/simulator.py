"""Running kernels without a GPU, on NumPy arrays. Set NUMBA_ENABLE_CUDASIM=1 before Numba is imported.

Numba's simulator has no addresses, so they are added here, and no warps, which `simulated_threads.py` adds.
"""

import threading
from typing import Any

import ml_dtypes
import numpy as np

from cuda_kernels.dialect import SIMULATED, Kernel

if SIMULATED:
    from cuda_kernels.backends.simulated_threads import simulate


class SimulatedAddress:
    """An address that knows its array, and so catches a load that is out of bounds or misaligned."""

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


def meet_warp(value: Any) -> tuple[list[Any], int]:
    """Wait for the rest of the warp. Return the value that each lane brought, and this lane's number."""
    thread: Any = threading.current_thread()
    return thread.meet_warp(value)


def _as_on_a_gpu(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return getattr(argument, "_make", tuple)(map(_as_on_a_gpu, argument))
    if isinstance(argument, np.ndarray) and argument.dtype == ml_dtypes.bfloat16:
        return argument.view(np.uint16)
    return np.float32(argument) if isinstance(argument, float) else argument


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
        simulate(kernel.py_func, grid, threads, shared_bytes, tuple(map(_as_on_a_gpu, arguments)))

    def matmul(self, x: np.ndarray, weight: np.ndarray, onto: np.ndarray | None = None) -> np.ndarray:
        product = x.astype(np.float32) @ weight.astype(np.float32).T
        return product if onto is None else np.add(onto, product, out=onto)
