"""A solution to the exercise of kernel lesson 8."""

import os

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"  # before Numba is imported

from numba import cuda, float32

from refimpl.course.quantised_exercises import check_q4_1_kernel


@cuda.jit
def q4_1_kernel(qs, d, m, x, x_sums, out):
    row, block = cuda.blockIdx.x, cuda.threadIdx.x
    dot = float32(0)
    for i in range(16):
        byte = qs[row, block, i]
        dot += float32(byte & 15) * x[block, i] + float32(byte >> 4) * x[block, i + 16]
    total = d[row, block] * dot + m[row, block] * x_sums[block]
    for offset in (16, 8, 4, 2, 1):
        total += cuda.shfl_xor_sync(0xFFFFFFFF, total, offset)
    if block == 0:
        out[row] = total


print(check_q4_1_kernel(q4_1_kernel))
