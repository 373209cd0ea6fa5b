"""RMS normalisation. A row stays in registers between the sum and the division.

A long row has a thread block, and a short one, such as a head, has a warp.
"""

import math

from cuda_kernels.checks import expect
from cuda_kernels.dialect import ONE, WARP, ZERO, Kernel, block_index, cuda, float32, specialised, thread_index
from cuda_kernels.ops.activations import as_matrix
from cuda_kernels.reductions import block_sum, warp_sum
from cuda_kernels.runtime import EACH, ceil_div, empty, launch, threads_for
from refimpl.ops.types import Array

SHORT_ROW, SHORT_ROWS = 256, 8  # elements, and such rows in a thread block


@specialised
def make_rms_norm_kernel(threads: int, each: int, rows: int) -> Kernel:
    """`threads` share each of a thread block's `rows`."""
    add_up = warp_sum if threads == WARP else block_sum

    @cuda.jit
    def rms_norm_kernel(x: Array, weight: Array | None, eps: float, out: Array) -> None:
        values, weights = cuda.local.array(each, float32), cuda.local.array(each, float32)
        own_row, thread = divmod(thread_index(), threads)
        row, width, squares = block_index()[0] * rows + own_row, x.shape[1], ZERO
        if row >= len(x):
            return
        for turn in range(each):
            column = turn * threads + thread
            values[turn] = weights[turn] = ZERO
            if column < width:
                values[turn], weights[turn] = x[row, column], ONE if weight is None else weight[column]
        for turn in range(each):
            squares += values[turn] * values[turn]
        gain = ONE / math.sqrt(add_up(squares) / float32(width) + eps)
        for turn in range(each):
            column = turn * threads + thread
            if column < width:
                out[row, column] = values[turn] * gain * weights[turn]

    return rms_norm_kernel


def rms_norm(x: Array, weight: Array | None, eps: float) -> Array:
    """[..., E], float32 [E] or None -> [..., E]."""
    *_, width = shape = expect("x", x, None)
    if weight is not None:
        expect("weight", weight, (width,))
    x = as_matrix(x)
    threads, rows = (WARP, SHORT_ROWS) if width <= SHORT_ROW else (threads_for(ceil_div(width, EACH), most=512), 1)
    kernel, out = make_rms_norm_kernel(threads, ceil_div(width, threads), rows), empty(*x.shape)
    launch(kernel, (ceil_div(len(x), rows),), threads * rows, x, weight, float(eps), out)
    return out.reshape(shape)
