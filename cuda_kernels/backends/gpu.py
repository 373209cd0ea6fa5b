"""Running kernels on a GPU, on CuPy arrays.

Numba compiles a kernel and CuPy launches it. Numba's own launcher takes over 100 microseconds a call on CuPy
arrays, and cannot give a kernel more than 48 KiB of shared memory.
"""

from collections.abc import Iterable
from functools import cache, cached_property
from typing import Any

import cupy
import numpy as np

from cuda_kernels.backends.blas import Blas
from cuda_kernels.backends.compiler import Variant, cubin_path, kind_of
from cuda_kernels.dialect import Kernel
from refimpl.ops.types import Array


@cache
def _load(variant: Variant, shared_bytes: int) -> cupy.RawKernel:
    function = cupy.RawModule(path=str(cubin_path(variant))).get_function(variant.kernel.py_func.__name__)
    if shared_bytes:
        function.max_dynamic_shared_size_bytes = max(shared_bytes, function.max_dynamic_shared_size_bytes)
    return function


def _flatten(arguments: Iterable[Any]) -> list[Any]:
    """The arguments as a Numba kernel takes them: one parameter for each number."""
    parameters: list[Any] = []
    for argument in arguments:
        if isinstance(argument, cupy.ndarray):  # the zeros stand for its owner, which only the CPU has use for
            parameters += (0, 0, argument.size, argument.itemsize, argument.data.ptr)
            parameters += argument.shape + argument.strides
        elif isinstance(argument, tuple):
            parameters += _flatten(argument)
        elif isinstance(argument, float):
            parameters.append(np.float32(argument))
        else:
            parameters.append(0 if argument is None else argument)
    return parameters


class Gpu:
    arrays: Any = cupy

    def __init__(self) -> None:
        card = cupy.cuda.Device()
        self.capability = divmod(int(card.compute_capability), 10)
        self.multiprocessors: int = card.attributes["MultiProcessorCount"]

    def address(self, array: Array) -> int:
        return array.data.ptr

    def run(self, kernel: Kernel, grid: tuple[int, ...], threads: int, shared_bytes: int, arguments: tuple) -> None:
        variant = Variant(kernel, tuple(map(kind_of, arguments)), threads, self.capability)
        _load(variant, shared_bytes)(grid, (threads,), tuple(_flatten(arguments)), shared_mem=shared_bytes)

    @cached_property
    def _blas(self) -> Blas:
        return Blas()

    def matmul(self, x: Array, weight: Array) -> Array:
        return self._blas.matmul(x, weight)
