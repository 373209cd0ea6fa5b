"""Rung 1: a thread for each output. It walks along its row of weights, decoding 32 at a time into registers.

The weights are never written out as floats, so Q4_K reads 4.5 bits for each where bfloat16 reads 16. But the lanes of
a warp read 32 different rows, far apart, and a few thousand threads leave most of the card idle.
"""

from cuda_kernels.dialect import ZERO, Kernel, cuda, float32, specialised, uint32
from cuda_kernels.ops.quantised.formats import PIECE
from cuda_kernels.ops.quantised.packing import PackedMatrix
from cuda_kernels.ops.quantised.pieces import MOST_WORDS, make_decode, make_load
from cuda_kernels.runtime import element, empty, launch_per_element
from refimpl.ops.types import Array


@specialised
def make_kernel(format: str, pieces: int) -> Kernel:
    load, decode = make_load(format, pieces), make_decode(format)

    @cuda.jit
    def thread_per_row_kernel(x: Array, planes: tuple, out: Array) -> None:
        words, weights = cuda.local.array(MOST_WORDS, uint32), cuda.local.array(PIECE, float32)
        _, row = element()
        if row < len(out):
            total = ZERO
            for piece in range(pieces):
                load(planes, row, piece, words)
                decode(planes, piece, words, weights)
                for index in range(PIECE):
                    total += weights[index] * x[piece * PIECE + index]
            out[row] = total

    return thread_per_row_kernel


def run(x: Array, weight: PackedMatrix) -> Array:
    """x [in] -> [out]."""
    out = empty(len(weight))
    launch_per_element(make_kernel(weight.format, len(x) // PIECE), 1, len(out), x, weight.planes, out)
    return out
