"""RMS normalisation: a thread block for each row."""

import math

from cuda_kernels.checks import expect
from cuda_kernels.dialect import ZERO, cuda, float32
from cuda_kernels.ops.activations import as_matrix
from cuda_kernels.reductions import block_sum
from cuda_kernels.runtime import empty, launch, threads_for
from refimpl.ops.types import Array


@cuda.jit
def rms_norm_kernel(x: Array, weight: Array | None, eps: float, out: Array) -> None:
    row, width = cuda.blockIdx.x, x.shape[1]
    squares = ZERO
    for column in range(cuda.threadIdx.x, width, cuda.blockDim.x):
        squares += x[row, column] * x[row, column]
    root = math.sqrt(block_sum(squares) / float32(width) + eps)
    for column in range(cuda.threadIdx.x, width, cuda.blockDim.x):
        normed = x[row, column] / root
        out[row, column] = normed if weight is None else normed * weight[column]


def rms_norm(x: Array, weight: Array | None, eps: float) -> Array:
    """[..., E], float32 [E] or None -> [..., E]."""
    shape = expect("x", x, None)
    if weight is not None:
        expect("weight", weight, shape[-1:])
    x = as_matrix(x)
    out = empty(*x.shape)
    launch(rms_norm_kernel, (len(x),), threads_for(shape[-1], most=1024), x, weight, float(eps), out)
    return out.reshape(shape)
