"""cuBLAS through ctypes, because CuPy refuses to call it while a graph is being captured."""

from ctypes import CDLL, byref, c_float, c_size_t, c_void_p

import cupy
from cuda.pathfinder import load_nvidia_dynamic_lib

from refimpl.ops.types import Array

# From cublas_api.h and library_types.h.
AS_IS, TRANSPOSED = 0, 1
DATA_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14}
COMPUTE_FLOAT32 = 68  # true float32: TF32 has a code of its own
DEFAULT_ALGORITHM = -1
ALLOCATION_FAILED = 3

WORKSPACE_BYTES = 32 << 20  # what NVIDIA advises for Hopper


class Blas:
    """A cuBLAS handle. It has one workspace, so two streams must not multiply at the same time."""

    def __init__(self) -> None:
        self._library = CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
        self._handle = c_void_p()
        self._workspace = cupy.empty(WORKSPACE_BYTES, cupy.uint8)  # or cuBLAS would allocate inside a graph
        self._call("cublasCreate_v2", byref(self._handle))

    def matmul(self, x: Array, weight: Array, onto: Array | None) -> Array:
        (tokens, inputs), outputs = x.shape, len(weight)
        out = cupy.empty((tokens, outputs), cupy.float32) if onto is None else onto
        self._call("cublasSetStream_v2", self._handle, c_void_p(cupy.cuda.get_current_stream().ptr))
        self._call("cublasSetWorkspace_v2", self._handle, c_void_p(self._workspace.data.ptr), c_size_t(WORKSPACE_BYTES))

        # cuBLAS reads columns first, and so sees each matrix transposed. Ask it for out.T = weight @ x.T.
        problem = (TRANSPOSED, AS_IS, outputs, tokens, inputs)
        product = (byref(c_float(1)), *_matrix(weight), *_matrix(x))
        target = (byref(c_float(onto is not None)), *_matrix(out))
        self._call("cublasGemmEx", self._handle, *problem, *product, *target, COMPUTE_FLOAT32, DEFAULT_ALGORITHM)
        return out

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise (MemoryError if status == ALLOCATION_FAILED else RuntimeError)(f"{name} failed with status {status}")


def _matrix(array: Array) -> tuple[c_void_p, int, int]:
    return c_void_p(array.data.ptr), DATA_TYPES[array.dtype.name], array.shape[1]
