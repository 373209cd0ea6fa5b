"""The fast Walsh-Hadamard transform: a thread block for each head, in log2(D) rounds of sums and differences."""

from cuda_kernels.checks import MAX_HEAD_SIZE, expect, expect_head_size
from cuda_kernels.dialect import cuda, float32
from cuda_kernels.ops.activations import as_matrix
from cuda_kernels.runtime import empty, launch, threads_for
from refimpl.ops.types import Array


@cuda.jit
def hadamard_kernel(x: Array, piece: int, gain: float, out: Array) -> None:
    head = cuda.shared.array(MAX_HEAD_SIZE, float32)
    row, dim, size = cuda.blockIdx.x, cuda.threadIdx.x, x.shape[1]
    value = x[row, dim] if dim < size else float32(0)
    distance = 1
    while distance < piece:
        head[dim] = value
        cuda.syncthreads()
        if dim < size:
            partner = head[dim ^ distance]
            value = partner - value if dim & distance else partner + value
        cuda.syncthreads()
        distance *= 2
    if dim < size:
        out[row, dim] = value * gain


def hadamard(x: Array) -> Array:
    """[..., D] -> [..., D]."""
    *_, size = shape = expect("x", x, None)
    expect_head_size(size)
    piece = size & -size
    x = as_matrix(x)
    out = empty(*x.shape)
    launch(hadamard_kernel, (len(x),), threads_for(size, most=MAX_HEAD_SIZE), x, piece, piece**-0.5, out)
    return out.reshape(shape)
