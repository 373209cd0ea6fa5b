"""Rung 5: keep the memory busy between products. The engine runs it on rows too long for rung 6.

A product now takes so little time that starting and ending it matter. So matrices that share an input share a launch.
And on sm_90, where a kernel of a graph may start before the last one has ended, it asks for its weights first and
only then waits for x: no kernel writes to weights.
"""

from itertools import accumulate, pairwise

from cuda_kernels.dialect import ZERO, Kernel, block_index, cuda, float32, specialised, thread_index, uint32
from cuda_kernels.ops.quantised.activations import INTEGER_WORDS, Integers, as_integers, load_integers
from cuda_kernels.ops.quantised.packing import PackedMatrix
from cuda_kernels.ops.quantised.pieces import MOST_WORDS, make_load
from cuda_kernels.ops.quantised.rung4_integer_dots import ROWS, make_dot
from cuda_kernels.ops.quantised.shares import Share, make_add_up, share_out
from cuda_kernels.primitives import await_earlier_kernels
from cuda_kernels.runtime import backend, empty, launch
from refimpl.ops.types import Array


@specialised
def make_kernel(share: Share, starts_early: bool) -> Kernel:
    format, pieces, rows, threads = share
    load, dot, add_up = make_load(format, pieces), make_dot(format), make_add_up(rows, threads)

    @cuda.jit
    def head_start_kernel(x: Integers, matrices: tuple, starts: tuple, out: Array) -> None:
        words, totals = cuda.local.array((rows, MOST_WORDS), uint32), cuda.local.array(rows, float32)
        own_x = cuda.local.array(INTEGER_WORDS, uint32)
        first = block_index()[0] * rows
        planes, before = matrices[0], 0
        for index in range(1, len(matrices)):
            if first >= starts[index]:
                planes, before = matrices[index], starts[index]
        for row in range(rows):
            totals[row] = ZERO
        for start in range(0, pieces, threads):
            piece = start + thread_index()
            if piece < pieces:
                for row in range(rows):
                    load(planes, first - before + row, piece, words[row])
                if starts_early and start == 0:
                    await_earlier_kernels()
                step, sums = load_integers(x, piece, pieces, own_x)
                for row in range(rows):
                    totals[row] += step * dot(planes, piece, words[row], own_x, sums)
        add_up(totals, out[first:])

    return head_start_kernel


def run_together(x: Integers, weights: list[PackedMatrix]) -> list[Array]:
    """Matrices of one format -> each one's [out]."""
    starts, share = (0, *accumulate(map(len, weights))), share_out(weights, ROWS)
    out, matrices = empty(starts[-1]), tuple(weight.planes for weight in weights)
    kernel = make_kernel(share, backend().capability >= (9, 0))
    launch(kernel, (len(out) // share.rows,), share.threads, x, matrices, starts, out)
    return [out[start:stop] for start, stop in pairwise(starts)]


def run(x: Array, weight: PackedMatrix) -> Array:
    """x [in] -> [out]."""
    return run_together(as_integers(x), [weight])[0]
