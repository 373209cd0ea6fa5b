"""The names that kernels are written with. Only this file imports Numba's `cuda` for them.

Two habits keep a kernel fast. Python's float literals are float64, so constants are wrapped in `float32`. And a
local array stays in registers only if every index is known once loops are unrolled, so such sizes are
arguments of a `@specialised` factory, and not of the kernel.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeAlias

import numpy as np

import cuda_kernels.workarounds  # noqa: F401

# isort: split
from numba import config
from numba import cuda as numba_cuda

Kernel: TypeAlias = Any  # a `@cuda.jit` function
DeviceFunction: TypeAlias = Any
Address: TypeAlias = Any  # of a byte in global memory; adding an int moves it by that many bytes
Word: TypeAlias = Any  # 32 bits, which often hold two float16 values

float16: Any = np.float16
float32: Any = np.float32
int32: Any = np.int32
uint32: Any = np.uint32
uint64: Any = np.uint64
# The types of shared memory that is sized at launch. The simulator needs this spelling.
FLOATS, WORDS = np.dtype(np.float32), np.dtype(np.uint32)

SIMULATED = bool(config.ENABLE_CUDASIM)
WARP = 32  # threads, called lanes, that run in step and can read each other's registers
ZERO, ONE = float32(0), float32(1)
INFINITY, NAN = float32("inf"), float32("nan")
LOWEST = float32(-1e30)  # starts a running maximum; with -infinity, an empty softmax would give inf - inf


class _SimulatedCuda:
    """`cuda`, as the kernel that is now being simulated sees it.

    Numba's simulator would swap a module's `cuda` at each call of a device function, which is slow and, in some
    versions, a race between threads. With this in its place, device functions are plain Python.
    """

    def __getattr__(self, name: str) -> Any:
        from numba.cuda.simulator.kernel import _get_kernel_context

        return getattr(_get_kernel_context() or numba_cuda, name)


cuda: Any = _SimulatedCuda() if SIMULATED else numba_cuda


def device_function(function: Callable[..., Any]) -> DeviceFunction:
    """A function that kernels call. It is always inlined, so local arrays passed to it stay in registers."""
    if SIMULATED:
        vars(function)["is_device_function"] = True  # for the course, which compiles a learner's in another process
        return function
    return cuda.jit(function, device=True, forceinline=True)


@device_function
def do_nothing(*arguments: object) -> None:
    """For a step that some variant of a kernel leaves out."""


# Numba takes an index for a signed 64-bit number, and guards each `//`, `%` and `[]` against its being negative.
# These masks change no value. They show the compiler that it may drop the guards, which can halve a kernel.


@device_function
def thread_index() -> int:
    return cuda.threadIdx.x & 1023


@device_function
def block_index() -> tuple[int, int, int]:
    return cuda.blockIdx.x & 0x7FFFFFFF, cuda.blockIdx.y & 0xFFFF, cuda.blockIdx.z & 0xFFFF


def specialised(factory: Callable[..., Kernel]) -> Callable[..., Kernel]:
    """For a function that makes a kernel from plain values, which the compiler then sees as constants."""

    @cache
    @wraps(factory)
    def make(*constants: int | str | bool | tuple) -> Kernel:
        kernel = factory(*constants)
        kernel.recipe = factory.__module__, factory.__name__, constants  # tells its variants apart in the compile cache
        return kernel

    return make
