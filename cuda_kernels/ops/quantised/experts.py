"""One projection of the chosen experts, with nothing rounded. Each choice of an expert by a token is a *pick*."""

from cuda_kernels.dialect import ZERO, Kernel, block_index, cuda, float32, specialised, thread_index, uint32
from cuda_kernels.ops.quantised import rung3_several_rows
from cuda_kernels.ops.quantised.activations import transposed
from cuda_kernels.ops.quantised.formats import PIECE
from cuda_kernels.ops.quantised.packing import PackedMatrix
from cuda_kernels.ops.quantised.pieces import MOST_WORDS, make_decode, make_load
from cuda_kernels.ops.quantised.shares import Share, make_add_up, share_out
from cuda_kernels.runtime import empty, launch
from refimpl.ops.types import Array


@specialised
def make_pick_kernel(share: Share, sharing: int) -> Kernel:
    """Rung 3, for each pick. `sharing` picks in a row have the same input."""
    format, pieces, rows, threads = share
    load, decode, add_up = make_load(format, pieces), make_decode(format), make_add_up(rows, threads)

    @cuda.jit
    def quantised_pick_kernel(x: Array, chosen: Array, planes: tuple, experts: int, out: Array) -> None:
        words, totals = cuda.local.array((rows, MOST_WORDS), uint32), cuda.local.array(rows, float32)
        weights = cuda.local.array(PIECE, float32)
        pick, part, _ = block_index()
        expert = min(max(chosen[pick], 0), experts - 1)  # the sum over the picks turns a bad one into NaN
        first = expert * out.shape[1] + part * rows
        for row in range(rows):
            totals[row] = ZERO
        for start in range(0, pieces, threads):
            piece = start + thread_index()
            if piece < pieces:
                for row in range(rows):
                    load(planes, first + row, piece, words[row])
                for row in range(rows):
                    decode(planes, piece, words[row], weights)
                    for index in range(PIECE):
                        totals[row] += weights[index] * x[pick // sharing, index * pieces + piece]
        add_up(totals, out[pick, part * rows :])

    return quantised_pick_kernel


def pick_by_pick(x: Array, chosen: Array, weights: PackedMatrix) -> Array:
    """x [T or T * K, in], chosen [T, K], weights [X, out, in] -> [T * K, out]. Nothing is rounded."""
    out, share = empty(chosen.size, weights.shape[1]), share_out([weights], rung3_several_rows.ROWS)
    kernel, grid = make_pick_kernel(share, chosen.size // max(len(x), 1)), (len(out), out.shape[1] // share.rows)
    launch(kernel, grid, share.threads, transposed(x), chosen.ravel(), weights.planes, len(weights), out)
    return out
