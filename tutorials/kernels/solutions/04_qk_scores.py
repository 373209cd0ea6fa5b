"""A solution to the exercise of kernel lesson 4."""

import os

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"  # before Numba is imported

import math

from numba import cuda, float32

from refimpl.course.kernel_exercises import check_cosines_kernel


@cuda.jit
def cosines_kernel(query, summaries, out):
    chunk, dim = cuda.blockIdx.x, cuda.threadIdx.x
    sums = cuda.shared.array((3, 32), float32)
    q, k = query[dim], summaries[chunk, dim]
    sums[0, dim], sums[1, dim], sums[2, dim] = q * k, q * q, k * k
    for half in (16, 8, 4, 2, 1):
        cuda.syncthreads()  # outside the `if`, as every thread must reach it
        if dim < half:
            for which in range(3):
                sums[which, dim] += sums[which, dim + half]
    if dim == 0:  # it reads only what it wrote itself, so it needs no further barrier
        out[chunk] = sums[0, 0] / math.sqrt(sums[1, 0] * sums[2, 0])


print(check_cosines_kernel(cosines_kernel))
