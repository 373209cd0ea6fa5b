"""Running kernels on a GPU, on CuPy arrays.

Numba compiles a kernel and the driver launches it. Numba's own launcher takes over 100 microseconds a call on CuPy
arrays, cannot give a kernel more than 48 KiB of shared memory, and cannot let it start early.
"""

import struct
from collections.abc import Iterable
from functools import cache, cached_property, lru_cache
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver

from cuda_kernels.backends.blas import Blas
from cuda_kernels.backends.compiler import Variant, kind_of, machine_code, may_start_early
from cuda_kernels.backends.rehearsal import understudy
from cuda_kernels.backends.toolchain import driver_release
from cuda_kernels.cards import Card, acting_as
from cuda_kernels.dialect import Kernel
from cuda_kernels.recorder import recorder
from refimpl.ops.types import Array
from refimpl.support.errors import KVFlashError


def _checked(returned: tuple) -> Any:
    """The driver returns a status, and then its result if it has one."""
    status, *results = returned
    if status != driver.CUresult.CUDA_SUCCESS:
        out_of_memory = status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        raise (MemoryError if out_of_memory else RuntimeError)(f"the CUDA driver reports {status.name}")
    return results[0] if results else None


@cache
def _load(variant: Variant, card: tuple[int, int], shared_bytes: int) -> Any:
    cubin = machine_code(variant, card)  # not its path, which on Windows the driver may read in another encoding
    module = _checked(driver.cuModuleLoadData(cubin))
    function = _checked(driver.cuModuleGetFunction(module, variant.kernel.py_func.__name__.encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(driver.cuFuncSetAttribute(function, limit, shared_bytes))
    return function


def _flatten(arguments: Iterable[Any]) -> list[int]:
    """The arguments as a Numba kernel takes them: one parameter for each number."""
    parameters: list[int] = []
    for argument in arguments:
        if isinstance(argument, cupy.ndarray):  # the zeros stand for its owner, which only the CPU has use for
            parameters += (0, 0, argument.size, argument.itemsize, argument.data.ptr)
            parameters += argument.shape + argument.strides
        elif isinstance(argument, tuple):
            parameters += _flatten(argument)
        elif isinstance(argument, float):
            parameters += struct.unpack("I", np.float32(argument).tobytes())
        else:
            parameters.append(0 if argument is None else argument)
    return parameters


@lru_cache(maxsize=1024)
def _configuration(grid: tuple[int, ...], threads: int, shared_bytes: int, stream: int, early: bool) -> Any:
    config, attribute = driver.CUlaunchConfig(), driver.CUlaunchAttribute()
    config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1, 1)[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, driver.CUstream(stream)
    if early:
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    return config


def last_nodes(stream: int) -> tuple[int, ...]:
    """Of the graph that a stream is recording: those that its next launch would wait for."""
    status, _, _, _, nodes, *_ = driver.cuStreamGetCaptureInfo(driver.CUstream(stream))
    _checked((status,))
    return tuple(map(int, nodes))


def _overwrite(node: int, config: Any, function: Any, parameters: int) -> None:
    """Give a launch that has been recorded another kernel. It keeps its place in the graph."""
    launch = driver.CUDA_KERNEL_NODE_PARAMS()
    for name in ["gridDimX", "gridDimY", "gridDimZ", "blockDimX", "blockDimY", "blockDimZ", "sharedMemBytes"]:
        setattr(launch, name, getattr(config, name))
    launch.func, launch.kernelParams = function, parameters
    _checked(driver.cuGraphKernelNodeSetParams(driver.CUgraphNode(node), launch))


class Gpu:
    arrays: Any = cupy

    def __init__(self) -> None:
        card = cupy.cuda.Device()
        self._real = Card(divmod(int(card.compute_capability), 10), card.attributes["MaxSharedMemoryPerBlockOptin"])
        self.capability, self.shared_bytes = acting_as(self._real)
        self.multiprocessors: int = card.attributes["MultiProcessorCount"]
        self.starts_early = may_start_early(self.capability, driver_release())
        _checked(driver.cuInit(0))
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(card.id))))

    def address(self, array: Array) -> int:
        return array.data.ptr

    def read(self, array: Array) -> np.ndarray:
        if cupy.cuda.get_current_stream().is_capturing():
            raise KVFlashError("a CUDA graph cannot stop to check slots; check them first, and say `trusted`")
        return array.get()

    def run(self, kernel: Kernel, grid: tuple[int, ...], threads: int, shared_bytes: int, arguments: tuple) -> None:
        _checked(driver.cuCtxSetCurrent(self._context))  # a new thread has none
        variant = Variant(kernel, tuple(map(kind_of, arguments)), threads, self.capability)
        if hand_over := understudy.get():
            hand_over(variant)
            return
        function = _load(variant, self._real.capability, shared_bytes)
        stream = cupy.cuda.get_current_stream()
        early = self.starts_early and stream.is_capturing()  # otherwise Python's launches come too slowly to gain
        config = _configuration(grid, threads, shared_bytes, stream.ptr, early)
        parameters = np.array(_flatten(arguments), np.int64)
        addresses = parameters.ctypes.data + 8 * np.arange(len(parameters))
        if (current := recorder.get()) and current.replaced:
            _overwrite(current.replaced, config, function, addresses.ctypes.data)
        else:
            _checked(driver.cuLaunchKernelEx(config, function, addresses.ctypes.data, 0))

    @cached_property
    def _blas(self) -> Blas:
        return Blas()

    def matmul(self, x: Array, weight: Array, onto: Array | None = None) -> Array:
        if self.capability < (8, 0) and weight.dtype.name == "bfloat16":
            raise KVFlashError("cuBLAS multiplies bfloat16 only on sm_80 and later")
        return self._blas.matmul(x, weight, onto)
