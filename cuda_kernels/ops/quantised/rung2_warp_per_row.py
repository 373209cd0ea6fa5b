"""Rung 2: a warp for each output. Its lanes take neighbouring pieces of the row, so their loads are coalesced.

That gives the card 32 times as many threads. The lanes now need activations that lie 32 apart, so x is transposed
first, which puts those side by side too.
"""

from cuda_kernels.dialect import WARP, ZERO, Kernel, block_index, cuda, float32, specialised, thread_index, uint32
from cuda_kernels.ops.quantised.activations import transposed
from cuda_kernels.ops.quantised.formats import PIECE
from cuda_kernels.ops.quantised.packing import PackedMatrix
from cuda_kernels.ops.quantised.pieces import MOST_WORDS, make_decode, make_load
from cuda_kernels.reductions import warp_sum
from cuda_kernels.runtime import empty, launch
from refimpl.ops.types import Array


@specialised
def make_kernel(format: str, pieces: int) -> Kernel:
    load, decode = make_load(format, pieces), make_decode(format)

    @cuda.jit
    def warp_per_row_kernel(x: Array, planes: tuple, out: Array) -> None:
        words, weights = cuda.local.array(MOST_WORDS, uint32), cuda.local.array(PIECE, float32)
        row, lane = block_index()[0], thread_index()
        total = ZERO
        for start in range(0, pieces, WARP):
            piece = start + lane
            if piece < pieces:
                load(planes, row, piece, words)
                decode(planes, piece, words, weights)
                for index in range(PIECE):
                    total += weights[index] * x[index * pieces + piece]
        total = warp_sum(total)
        if lane == 0:
            out[row] = total

    return warp_per_row_kernel


def run(x: Array, weight: PackedMatrix) -> Array:
    """x [in] -> [out]."""
    out = empty(len(weight))
    launch(make_kernel(weight.format, len(x) // PIECE), out.shape, WARP, transposed(x[None])[0], weight.planes, out)
    return out
