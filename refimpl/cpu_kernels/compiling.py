"""Compiling a kernel when it is first needed, and keeping the machine code on disk for the next start."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
import xxhash
from numba import types

THREADS: int = numba.config.NUMBA_NUM_THREADS  # no result depends on it
WORTH_THREADS = 100_000  # multiplications; fewer are done sooner than another thread is woken

# Numba notices a change only in a kernel's own file, so the name under which it is kept holds a digest of the others.
_HERE = Path(__file__).parent
_SOURCES = sorted([*_HERE.glob("*.py"), *(_HERE.parent / "ops/formats").glob("weight*.py")])
_DIGEST = xxhash.xxh32_hexdigest(b"".join(path.read_bytes() for path in _SOURCES))


def reads(dtype: Any, axes: int, layout: str = "C") -> Any:
    """An argument's type. A kernel that takes a read-only array takes a writable one too."""
    return types.Array(numba.from_dtype(np.dtype(dtype)), axes, layout, readonly=True)


def writes(dtype: Any, axes: int, layout: str = "C") -> Any:
    return types.Array(numba.from_dtype(np.dtype(dtype)), axes, layout)


def named(function: Any, variant: str = "") -> Any:
    """`variant` tells apart the kernels that are made from one function."""
    function.__qualname__ = f"{function.__name__}_{variant}_{_DIGEST}"
    return function


def kernel(*arguments: Any, variant: str = "", **options: Any) -> Callable[[Any], Any]:
    """`numba.njit`, for arguments of these types and no others."""
    compile_it = numba.njit(arguments, cache=True, nogil=True, error_model="numpy", **options)
    return lambda function: compile_it(named(function, variant))


def threaded(function: Any) -> Any:
    """For a `prange` over the threads that only calls a kernel: Numba takes seconds to compile a longer one."""
    return numba.njit(cache=True, nogil=True, parallel=True)(named(function))


def aligned(shape: tuple[int, ...], dtype: Any = np.float32, make: Any = np.empty) -> np.ndarray:
    """An array that starts on a cache line. A vector that straddles two lines takes twice as long to load."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = make(size + 63, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)
