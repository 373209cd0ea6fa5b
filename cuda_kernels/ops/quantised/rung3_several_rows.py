"""Rung 3: a thread takes the same piece of several rows. The engine runs it for `unrounded` weights.

An activation is 32 bits and a Q4_K weight 4.5, so most of what rung 2 loaded was x. Four rows now share each of those
loads. The weights of all four are asked for together, too, so their waits overlap.
"""

from cuda_kernels.dialect import ZERO, Kernel, block_index, cuda, float32, specialised, thread_index, uint32
from cuda_kernels.ops.quantised.activations import transposed
from cuda_kernels.ops.quantised.formats import PIECE
from cuda_kernels.ops.quantised.packing import PackedMatrix
from cuda_kernels.ops.quantised.pieces import MOST_WORDS, make_decode, make_load
from cuda_kernels.ops.quantised.shares import Share, make_add_up, share_out
from cuda_kernels.runtime import empty, launch
from refimpl.ops.types import Array

ROWS = 4


@specialised
def make_kernel(share: Share) -> Kernel:
    format, pieces, rows, threads = share
    load, decode, add_up = make_load(format, pieces), make_decode(format), make_add_up(rows, threads)

    @cuda.jit
    def several_rows_kernel(x: Array, planes: tuple, out: Array) -> None:
        words, totals = cuda.local.array((rows, MOST_WORDS), uint32), cuda.local.array(rows, float32)
        own_x, weights = cuda.local.array(PIECE, float32), cuda.local.array(PIECE, float32)
        first = block_index()[0] * rows
        for row in range(rows):
            totals[row] = ZERO
        for start in range(0, pieces, threads):
            piece = start + thread_index()
            if piece < pieces:
                for row in range(rows):
                    load(planes, first + row, piece, words[row])
                for index in range(PIECE):
                    own_x[index] = x[index * pieces + piece]
                for row in range(rows):
                    decode(planes, piece, words[row], weights)
                    for index in range(PIECE):
                        totals[row] += weights[index] * own_x[index]
        add_up(totals, out[first:])

    return several_rows_kernel


def run(x: Array, weight: PackedMatrix) -> Array:
    """x [in] -> [out]."""
    out, share = empty(len(weight)), share_out([weight], ROWS)
    launch(make_kernel(share), (len(out) // share.rows,), share.threads, transposed(x[None])[0], weight.planes, out)
    return out
