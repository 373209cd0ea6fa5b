"""How a one-token product is shared out from rung 3 on: a thread block takes a few rows, and its threads the pieces."""

import math
from functools import cache
from typing import NamedTuple

from cuda_kernels.dialect import WARP, ZERO, DeviceFunction, cuda, device_function, float32, thread_index
from cuda_kernels.ops.quantised.formats import PIECE
from cuda_kernels.ops.quantised.packing import PackedMatrix
from cuda_kernels.reductions import warp_sum
from cuda_kernels.runtime import ceil_div, threads_for
from refimpl.ops.types import Array

MOST_THREADS = 96


class Share(NamedTuple):
    format: str
    pieces: int  # in a row
    rows: int  # for a thread block
    threads: int


def share_out(weights: list[PackedMatrix], most_rows: int) -> Share:
    """For matrices of one format and width. `rows` divides the length of each, so no thread block runs off an end."""
    pieces, rows = weights[0].shape[-1] // PIECE, math.gcd(most_rows, *(weight.shape[-2] for weight in weights))
    turns = ceil_div(pieces, MOST_THREADS)
    return Share(weights[0].format, pieces, rows, threads_for(ceil_div(pieces, turns), MOST_THREADS))


@cache
def make_add_up(rows: int, threads: int) -> DeviceFunction:
    """(totals [rows], out): the sums over a thread block of its threads' totals go to the start of `out`."""
    warps = threads // WARP

    @device_function
    def add_up(totals: Array, out: Array) -> None:
        of_warp = cuda.shared.array((warps, rows), float32)
        for row in range(rows):
            total = warp_sum(totals[row])
            if thread_index() % WARP == 0:
                of_warp[thread_index() // WARP, row] = total
        cuda.syncthreads()
        if thread_index() < rows:
            total = ZERO
            for warp in range(warps):
                total += of_warp[warp, thread_index()]
            out[thread_index()] = total

    return add_up
