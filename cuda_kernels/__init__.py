"""KVFlash on an NVIDIA GPU. `cuda_kernels.ops` has a Numba twin of each op in `refimpl.ops`.

This file imports neither Numba nor CuPy, so asking for a GPU is safe on any install.
"""

import ctypes
import os
import sys
import warnings
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from cuda_kernels.backends.toolchain import compiler_build, driver_release, linker_release, mismatch
from refimpl.support.errors import KVFlashError

if TYPE_CHECKING:
    from cuda_kernels.device import GpuDevice

OLDEST_CARD = (7, 5)  # the lowest compute capability that numba-cuda compiles for
INSTALL = "install kvflash[cu13], or kvflash[cu12] for a CUDA 12 driver"


def open_gpu(precise: bool = True) -> "GpuDevice":
    """The current GPU, or a KVFlashError that says why there is none to use."""
    if obstacle := _missing_piece() or _missing_library() or _unusable_card():
        raise KVFlashError(f"no usable GPU: {obstacle}")
    from cuda_kernels.device import GpuDevice

    return GpuDevice(precise)


def _missing_piece() -> str | None:
    """The checks that take no time, as they import nothing."""
    if os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0"):
        return "Numba's simulator is switched on; unset NUMBA_ENABLE_CUDASIM"
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return "no NVIDIA driver is installed"
    for module, package in [("cupy", "CuPy"), ("numba_cuda", "numba-cuda")]:
        if find_spec(module) is None:
            return f"{package} is not installed; {INSTALL}"
    return None


def _missing_library() -> str | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            import_module("cupy")
    except ImportError:
        return f"CuPy is installed but does not load; {INSTALL}"

    from cuda import pathfinder

    for library in ["nvvm", "nvrtc", "nvJitLink", "cublas"]:
        try:
            pathfinder.load_nvidia_dynamic_lib(library)
        except pathfinder.DynamicLibNotFoundError:
            return f"NVIDIA's {library} library is not installed; {INSTALL}"
    return None


def _unusable_card() -> str | None:
    import cupy

    try:  # the releases come first, as CUDA will not describe a card through too old a driver
        if obstacle := mismatch(driver_release(), compiler_build()[:2], linker_release()):
            return obstacle
        capability = divmod(int(cupy.cuda.Device().compute_capability), 10)
    except cupy.cuda.runtime.CUDARuntimeError as error:
        return f"CUDA reports {error}"
    if capability < OLDEST_CARD:
        return "the card has compute capability {}.{}, and the kernels need {}.{}".format(*capability, *OLDEST_CARD)
    return None
